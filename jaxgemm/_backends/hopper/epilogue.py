"""What a consumer does with a finished accumulator, a chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic
from jaxgemm._backends.hopper.arithmetic import Arithmetic
from jaxgemm._backends.hopper.chunks import Chunk, Part
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.inputs import Scalar, input_for
from jaxgemm._backends.hopper.mosaic import Ref, choose, when
from jaxgemm._backends.hopper.output import Output
from jaxgemm._backends.hopper.partials import Partials
from jaxgemm._backends.hopper.traits import SLAB
from jaxgemm._core.integers import Int
from jaxgemm._core.sequences import evenly


@dataclasses.dataclass(frozen=True)
class Finisher:
    """The epilogue's operands and results. A bare product has one result and no operands.

    A grouped problem has those of one member after another, and all use the same shared memory.
    """

    geometry: Geometry
    inputs: Sequence[Scalar]
    results: Sequence[Output | Partials]
    masks_rows: bool
    interpreted: bool

    @classmethod
    def create(cls, geometry: Geometry, **traits: bool) -> "Finisher":
        members = [Geometry(problem, geometry.config) for problem in geometry.problem.products]
        inputs = [input_for(g, port, **traits) for g in members for port in g.epilogue.operands]
        results = [
            Partials(g, port, **traits) if port.reduction else Output.create(g, port, **traits)
            for g in members
            for port in g.epilogue.results
        ]
        return cls(geometry, inputs, results, **traits)

    def scratch_types(self) -> Any:
        first = self._members[0]
        return [x.scratch_types() for x in first.inputs], [x.scratch_types() for x in first.results]

    def bind(self, operands: Sequence[Ref], results: Sequence[Ref], scratch: Any) -> "Finisher":
        scratch = [[*own] * len(self._members) for own in scratch]
        return dataclasses.replace(
            self,
            inputs=[x.bind(*own) for x, *own in zip(self.inputs, operands, scratch[0], strict=True)],
            results=[x.bind(*own) for x, *own in zip(self.results, results, scratch[1], strict=True)],
        )

    @property
    def overwrites(self) -> dict[int, int]:
        """For each result that is meant to take an operand's memory, which one."""
        return {i: x.port.overwrites for i, x in enumerate(self.results) if x.port.overwrites is not None}

    def start(self, part: Part) -> list[Any]:
        """Comes before the K loop. Returns what `finish` needs."""
        return self._on_member(part, lambda own, part: [x.start(part) for x in own.inputs]) if self.inputs else []

    def finish(self, part: Part, acc: Any, held: Sequence[Any]) -> None:
        """Returns without waiting for the last copies. `acc` is None if there is no product."""
        g = self.geometry
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for x, own in zip(self._members[0].inputs, held, strict=True):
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
        g, first = self.geometry, self._members[0]
        operands = [value for x, own in zip(first.inputs, held, strict=True) for value in x.read(part, chunk, own)]
        # With one slot, the next chunk must load while this one is computed. That takes more registers.
        refills_early = g.store_slots == 1 and any(port.is_matrix for port in g.epilogue.operands)
        if refills_early:
            plgpu.commit_smem()
            self._refill(part, chunk)

        values = iter(Arithmetic(g.epilogue, g.chunk_shape, self.interpreted).run([*sums, *operands]))
        stored = {}
        for i, result in enumerate(first.results):
            own = [next(values) for _ in range(1 + result.port.packed)]
            if isinstance(result, Partials):
                self._on_member(part, functools.partial(_write, i, chunk, own[0]))
                continue
            if self.masks_rows and g.problem.epilogue and not g.problem.skips_dead_rows:
                # Rows in no group stay zero, whatever is made of zero.
                own = [jnp.where(part.tile.k_size > 0, x, jnp.zeros((), x.dtype)) for x in own]
            stored[i] = result, result.rounded(own)

        slot = part.slot(chunk)
        if not isinstance(chunk.number, int) or chunk.number >= g.store_slots:
            plgpu.wait_smem_to_gmem(g.store_slots - 1, wait_read_only=True)
        for output, own in stored.values():
            output.stage(slot, own)
        plgpu.commit_smem()
        self._on_member(part, lambda own, part: [own.results[i].drain(slot, part, chunk) for i in stored])
        plgpu.commit_smem_to_gmem_group()
        if not refills_early:
            self._refill(part, chunk)

    def _refill(self, part: Part, chunk: Chunk) -> None:
        if any(port.is_matrix for port in self.geometry.epilogue.operands):
            self._on_member(part, lambda own, part: [x.refill(part, chunk) for x in own.inputs])

    @functools.cached_property
    def _members(self) -> list["Finisher"]:
        count = len(self.geometry.problem.products)
        inputs, results = evenly(self.inputs, count), evenly(self.results, count)
        return [
            Finisher(r[0].geometry, i, r, self.masks_rows, self.interpreted)
            for i, r in zip(inputs, results, strict=True)
        ]

    def _on_member(self, part: Part, use: Callable[[Any, Part], Any]) -> Any:
        """Calls `use` with the finisher of the tile's member, and the part as that sees it."""
        parts = [dataclasses.replace(part, geometry=own.geometry) for own in self._members]
        return choose(
            part.tile.member, [functools.partial(use, *own) for own in zip(self._members, parts, strict=True)]
        )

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


def _write(index: int, chunk: Chunk, x: jax.Array, finisher: Any, part: Part) -> None:
    finisher.results[index].write(part, chunk, x)
