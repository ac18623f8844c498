"""An epilogue's operands on their way to registers.

Each starts loading before its tile's K loop, so that the latency is hidden.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import arithmetic, mosaic
from jaxgemm._backends.hopper.chunks import Chunk, Part
from jaxgemm._backends.hopper.geometry import CONSUMERS, Geometry
from jaxgemm._backends.hopper.instructions import wide_dtype
from jaxgemm._backends.hopper.mosaic import Ref, when
from jaxgemm._backends.hopper.panels import Panels, chunk_slots
from jaxgemm._backends.hopper.traits import SLAB
from jaxgemm._core.epilogue import Port

_WGMMA = plgpu.Layout.WGMMA


def input_for(geometry: Geometry, port: Port, *, masks_rows: bool, interpreted: bool) -> "Scalar":
    if port.is_matrix:
        return Matrix(geometry, port, interpreted, masks_rows=masks_rows)
    kind = StagedVector if geometry.is_staged(port) else Vector if port.has_m or port.has_n else Scalar
    return kind(geometry, port, interpreted)


@dataclasses.dataclass(frozen=True)
class Scalar:
    """One value per matrix, in an array `[stack, 1]`. The other kinds of operand follow its steps."""

    geometry: Geometry
    port: Port
    interpreted: bool
    array: Ref = None
    scratch: Any = None

    def scratch_types(self) -> Any:
        return []

    def bind(self, array: Ref, scratch: Any) -> "Scalar":
        return dataclasses.replace(self, array=array, scratch=scratch)

    def start(self, part: Part) -> Any:
        """Starts loading. What it returns stays in registers during the K loop."""
        return self.array[part.matrix(self.port), 0]

    def stage(self, part: Part, held: Any) -> None:
        """Puts that in shared memory, if it must change hands."""

    def read(self, part: Part, chunk: Chunk, held: Any) -> list[jax.Array]:
        return [self._broadcast(arithmetic.widen(held), ())]

    def refill(self, part: Part, chunk: Chunk) -> None:
        """Every thread has read `chunk`."""

    def _broadcast(self, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, self.geometry.chunk_shape, axes), _WGMMA)


class Vector(Scalar):
    """`[stack, length]` along the accumulator's rows, of which a thread has only two per slab."""

    def start(self, part: Part) -> jax.Array:
        return self._load(part, self.geometry.part_shape[0], _WGMMA.reduce(1))

    def read(self, part: Part, chunk: Chunk, held: jax.Array) -> list[jax.Array]:
        own, *others = (arithmetic.widen(held[a : a + SLAB]) for a in range(0, len(held), SLAB))
        for i, other in enumerate(others, 1):
            own = jnp.where(jnp.int32(chunk.a) == i * SLAB, other, own)
        return [self._broadcast(own, (0,))]

    def _load(self, part: Part, size: int, layout: Any) -> jax.Array:
        first, matrix = part.chunk(0), part.matrix(self.port)
        indices = plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout) + (
            first.row if self.port.has_m else first.col
        )
        return mosaic.gather(self.array.at[matrix], indices, layout, interpreted=self.interpreted)


class StagedVector(Vector):
    """The same along its columns. A thread needs too many of those to hold, so each fetches one or two for all."""

    def scratch_types(self) -> Any:
        return plgpu.SMEM((CONSUMERS, self.geometry.staged_length), wide_dtype(self.port.dtype))

    def start(self, part: Part) -> jax.Array:
        size = self.geometry.staged_length
        return self._load(part, size, plgpu.Layout.WG_STRIDED((size,), vec_size=1))

    def stage(self, part: Part, held: jax.Array) -> None:
        self.scratch[part.consumer] = arithmetic.widen(held)

    def read(self, part: Part, chunk: Chunk, held: jax.Array) -> list[jax.Array]:
        own = self.scratch.at[part.consumer, pl.ds(chunk.b, self.geometry.chunk_width)]
        return [self._broadcast(mosaic.load(own, _WGMMA.reduce(0), optimized=False), (1,))]


@dataclasses.dataclass(frozen=True)
class Matrix(Scalar):
    """A value per element. Each consumer fetches its own chunks by TMA, a few ahead."""

    masks_rows: bool = False

    def scratch_types(self) -> Any:
        copies = sum(slots.count for slots in self._slots)
        landed = plgpu.Barrier(num_arrivals=copies, num_barriers=CONSUMERS * self.geometry.store_slots)
        return [slots.scratch_type() for slots in self._slots], landed

    def start(self, part: Part) -> None:
        for number in range(self.geometry.store_slots):
            self._fetch(part, part.chunk(number))

    def read(self, part: Part, chunk: Chunk, held: None) -> list[jax.Array]:
        slot = part.slot(chunk)
        plgpu.barrier_wait(self.scratch[1].at[slot])
        refs = [slots.matrix(slot) for slots in self._slots]
        values = [mosaic.load_transposed(ref) if self.geometry.transposes_chunks else ref[...] for ref in refs]
        return arithmetic.unpack(values[0], self.port.dtype) if self.geometry.is_in_words(self.port) else values

    def refill(self, part: Part, chunk: Chunk) -> None:
        later = chunk.number + self.geometry.store_slots
        when(later < self.geometry.chunks)(lambda: self._fetch(part, part.chunk(later)))

    @property
    def _slots(self) -> list[Panels]:
        streams = [chunk_slots(self.geometry, dtype, self.interpreted) for dtype in self.geometry.streams(self.port)]
        return list(map(Panels.bind, streams, self.scratch[0])) if self.scratch else streams

    def _fetch(self, part: Part, chunk: Chunk) -> None:
        matrix, slot = part.matrix(self.port), part.slot(chunk)

        @when(chunk.rows > 0 if self.masks_rows else True)
        def _() -> None:
            for half, s in enumerate(self._slots):
                for i in range(s.count):
                    source = part.window(self.array, half, matrix, chunk, 0, i * s.width, (s.rows, s.width))
                    plgpu.copy_gmem_to_smem(source, s.panel(slot, i), self.scratch[1].at[slot])
