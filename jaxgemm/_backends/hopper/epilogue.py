"""What a consumer does with a finished accumulator, a chunk at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic
from jaxgemm._backends.hopper.arithmetic import Arithmetic
from jaxgemm._backends.hopper.chunks import Chunk, Part
from jaxgemm._backends.hopper.geometry import SLAB, Geometry
from jaxgemm._backends.hopper.inputs import Scalar, input_for
from jaxgemm._backends.hopper.mosaic import Ref, when
from jaxgemm._backends.hopper.output import Output
from jaxgemm._backends.hopper.partials import Partials
from jaxgemm._core.integers import Int


@dataclasses.dataclass(frozen=True)
class Finisher:
    """The epilogue's operands and results. A bare product has one result and no operands."""

    geometry: Geometry
    inputs: Sequence[Scalar]
    results: Sequence[Output | Partials]
    masks_rows: bool
    interpreted: bool

    @classmethod
    def create(cls, geometry: Geometry, **traits: bool) -> "Finisher":
        inputs = [input_for(geometry, port, **traits) for port in geometry.epilogue.operands]
        results = [
            Partials(geometry, port, **traits) if port.reduction else Output.create(geometry, port, **traits)
            for port in geometry.epilogue.results
        ]
        return cls(geometry, inputs, results, **traits)

    def scratch_types(self) -> Any:
        return [x.scratch_types() for x in self.inputs], [x.scratch_types() for x in self.results]

    def bind(self, operands: Sequence[Ref], results: Sequence[Ref], scratch: Any) -> "Finisher":
        return dataclasses.replace(
            self,
            inputs=[x.bind(*own) for x, *own in zip(self.inputs, operands, scratch[0], strict=True)],
            results=[x.bind(*own) for x, *own in zip(self.results, results, scratch[1], strict=True)],
        )

    def start(self, part: Part) -> list[Any]:
        """Comes before the K loop. Returns what `finish` needs."""
        return [x.start(part) for x in self.inputs]

    def finish(self, part: Part, acc: Any, held: Sequence[Any]) -> None:
        """Returns without waiting for the last copies. `acc` is None if there is no product."""
        g = self.geometry
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for x, own in zip(self.inputs, held, strict=True):
            x.stage(part, own)
        when(any(map(g.is_staged, g.epilogue.operands)))(plgpu.commit_smem)

        def take_turn(turn: Int, sums: list[Any]) -> list[Any]:
            for i in range(g.unrolled_chunks):
                chunk = part.chunk(turn * g.unrolled_chunks + i)
                when(chunk.rows > 0 if self.masks_rows else True)(
                    functools.partial(self._chunk, part, chunk, sums[i], held)
                )
            # Registers cannot be indexed, so the later chunks move up.
            return sums[g.unrolled_chunks :] + sums[-g.unrolled_chunks :]

        sums = [self._sums(acc, part.chunk(i)) for i in range(g.chunks)]
        if g.unrolled_chunks == g.chunks:
            take_turn(0, sums)
        else:
            lax.fori_loop(0, g.chunks // g.unrolled_chunks, take_turn, sums)

    def _chunk(self, part: Part, chunk: Chunk, sums: Sequence[jax.Array], held: Sequence[Any]) -> None:
        g = self.geometry
        operands = [value for x, own in zip(self.inputs, held, strict=True) for value in x.read(part, chunk, own)]
        # With one slot, the next chunk must load while this one is computed. That takes more registers.
        refills_early = g.store_slots == 1 and any(port.is_matrix for port in g.epilogue.operands)
        if refills_early:
            plgpu.commit_smem()
            self._refill(part, chunk)

        values = iter(Arithmetic(g.epilogue, g.chunk_shape, self.interpreted).run([*sums, *operands]))
        stored = []
        for result in self.results:
            own = [next(values) for _ in range(1 + result.port.packed)]
            if isinstance(result, Partials):
                result.write(part, chunk, *own)
                continue
            if self.masks_rows and g.problem.epilogue and not g.problem.skips_dead_rows:
                # Rows in no group stay zero, whatever is made of zero.
                own = [jnp.where(part.tile.k_size > 0, x, jnp.zeros((), x.dtype)) for x in own]
            stored.append((result, result.rounded(own)))

        slot = part.slot(chunk)
        if not isinstance(chunk.number, int) or chunk.number >= g.store_slots:
            plgpu.wait_smem_to_gmem(g.store_slots - 1, wait_read_only=True)
        for output, own in stored:
            output.stage(slot, own)
        plgpu.commit_smem()
        for output, _ in stored:
            output.drain(slot, part, chunk)
        plgpu.commit_smem_to_gmem_group()
        if not refills_early:
            self._refill(part, chunk)

    def _refill(self, part: Part, chunk: Chunk) -> None:
        for x in self.inputs:
            x.refill(part, chunk)

    def _sums(self, acc: jax.Array, chunk: Chunk) -> Sequence[jax.Array]:
        """A chunk of the accumulator, or one of the gate and one of the up projection."""
        g, a, b = self.geometry, chunk.a, chunk.b
        width = g.chunk_width
        if not g.epilogue.gated:
            corners = [(a, b)] * g.epilogue.sums
        elif g.epilogue.packing == "interleaved":
            both = acc[a : a + SLAB, 2 * b : 2 * (b + width)]
            return (both[:, 0::2], both[:, 1::2]) if self.interpreted else mosaic.even_and_odd_columns(both)
        else:  # The two take turns, 64 columns at a time.
            corners = [(2 * a + half, b) if g.config.swap else (a, 2 * b - b % SLAB + half) for half in (0, SLAB)]
        return [acc[a : a + SLAB, b : b + width] for a, b in corners]
