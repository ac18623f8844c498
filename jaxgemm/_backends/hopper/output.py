"""A result's way from registers to global memory."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import arithmetic, mosaic
from jaxgemm._backends.hopper.chunks import Chunk, Part
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.mosaic import Ref, when
from jaxgemm._backends.hopper.panels import Panels, chunk_slots
from jaxgemm._backends.hopper.traits import PANEL_BYTES, is_addressable
from jaxgemm._core.epilogue import Port
from jaxgemm._core.integers import Int


@dataclasses.dataclass(frozen=True)
class Output:
    """A stack of matrices, and the few slots that each consumer stores through."""

    geometry: Geometry
    port: Port
    streams: Sequence[Panels]
    masks_rows: bool
    array: Ref = None

    @classmethod
    def create(cls, geometry: Geometry, port: Port, *, masks_rows: bool, interpreted: bool) -> "Output":
        streams = [chunk_slots(geometry, dtype, interpreted) for dtype in geometry.streams(port)]
        return cls(geometry, port, streams, masks_rows)

    @property
    def out_type(self) -> jax.ShapeDtypeStruct:
        p, halves = self.geometry.problem, [2] * (len(self.streams) - 1)
        stack = p.out_matrices * self.geometry.config.split_k
        shape = (p.out_n, stack, p.m) if self.geometry.turns_output else (stack, p.m, *halves, p.out_n)
        return jax.ShapeDtypeStruct(shape, self.streams[0].dtype)

    def scratch_types(self) -> Any:
        return [slots.scratch_type() for slots in self.streams]

    def bind(self, array: Ref, scratch: Any) -> "Output":
        return dataclasses.replace(self, array=array, streams=list(map(Panels.bind, self.streams, scratch)))

    def rounded(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        values = [arithmetic.narrow(x, self.port.dtype) for x in values]
        return [arithmetic.pack(*values)] if self.geometry.is_in_words(self.port) else values

    def stage(self, slot: Int, values: Sequence[jax.Array]) -> None:
        for slots, x in zip(self.streams, values, strict=True):
            if self.geometry.transposes_chunks:
                mosaic.store_transposed(slots.matrix(slot), x)
            else:
                slots.matrix(slot)[...] = x

    def drain(self, slot: Int, part: Part, chunk: Chunk) -> None:
        """Starts copying a slot to the output, but no rows past the tile's."""
        first = self.streams[0]
        if not (is_addressable(self.array.shape[-1], first.dtype) or first.interpreted):
            self._drain_by_lanes(slot, part, chunk)
            return

        def copy(start: Int, size: int) -> None:
            for half, s in enumerate(self.streams):
                for i in range(s.count):
                    target = part.window(self.array, half, part.tile.out, chunk, start, i * s.width, (size, s.width))
                    plgpu.copy_smem_to_gmem(s.panel(slot, i, pl.ds(start, size)), target, commit_group=False)

        if not self.masks_rows:  # TMA clips at the edges of the array.
            copy(0, first.rows)
            return

        def copy_more(done: Int) -> Int:  # A copy's size is fixed, so a group's last rows go by eights and ones.
            is_eight = chunk.rows - done >= 8
            when(is_eight)(lambda: copy(done, 8))
            when(~is_eight)(lambda: copy(done, 1))
            return done + jnp.where(is_eight, 8, 1)

        when(chunk.rows >= first.rows)(functools.partial(copy, 0, first.rows))
        if (
            first.width * first.dtype.itemsize < PANEL_BYTES and not first.interpreted
        ):  # A copy must start on a multiple.
            when(chunk.rows < first.rows)(lambda: self._drain_by_lanes(slot, part, chunk))
            return
        lax.while_loop(lambda done: (done < chunk.rows) & (chunk.rows < first.rows), copy_more, jnp.int32(0))

    def _drain_by_lanes(self, slot: Int, part: Part, chunk: Chunk) -> None:
        """The same with ordinary stores, for rows that TMA cannot address."""
        (slots,), (rows, cols) = self.streams, part.extent(chunk)
        height = min(slots.rows, 16)  # More at once would spill beside a large accumulator.

        @pl.loop(0, slots.rows // height)
        def _(j: Int) -> None:
            for i in range(slots.count):
                down, right = j * height, i * slots.width
                piece, corner = slots.panel(slot, i, pl.ds(down, height)), (chunk.row + down, chunk.col + right)
                mosaic.copy_masked(piece, self.array, part.tile.out, *corner, rows - down, cols - right)
