"""One operand's way from global memory to the tensor cores."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic, threads
from jaxgemm._backends.hopper.geometry import MAX_CLUSTER
from jaxgemm._backends.hopper.mosaic import Ref, choose
from jaxgemm._backends.hopper.packs import Place
from jaxgemm._backends.hopper.panels import Panels
from jaxgemm._backends.hopper.traits import PANEL_BYTES, SLAB
from jaxgemm._core.integers import Int, div, select
from jaxgemm._schedules.tile import BLOCK_K


@dataclasses.dataclass(frozen=True)
class Operand:
    """A stack of matrices, and the ring of stages that its blocks pass through.

    A block is `extent` elements of M or N by one step of K. It keeps the array's layout, since
    wgmma reads either. With two `turns`, each array gives 64 of the extent in turn: a gate, and an
    up projection that starts at `offset`.
    """

    stages: Panels
    k_minor: bool
    multicast_axis: str | None
    is_gathered: bool  # Row by row.
    runs: Literal["k", "extent"] | None  # Or else along which axis it is gathered, by whole steps or slabs.
    second_term: int | None  # Where along K the second array takes over, in a sum of two products.
    places: Sequence[Place] = ()
    stack_inside: bool = False  # The array is [K, stack, extent].
    turns: int = 1
    offset: int = 0
    arrays: Sequence[Ref] = ()
    tokens: Ref = None  # If it is gathered, where each row or run is in the array.

    @classmethod
    def create(
        cls, extent: int, stages: int, dtype: np.dtype, *, k_minor: bool, interpreted: bool, **fields: Any
    ) -> "Operand":
        rows, cols = (extent, PANEL_BYTES // dtype.itemsize) if k_minor else (BLOCK_K, extent)
        return cls(Panels(stages, rows, cols, dtype, interpreted), k_minor, **fields)

    def bind(self, arrays: Sequence[Ref], tokens: Ref, scratch: Any) -> "Operand":
        return dataclasses.replace(self, arrays=arrays, tokens=tokens, stages=self.stages.bind(scratch))

    @property
    def copies(self) -> int:
        """The arrivals that a load makes at its barrier."""
        if self.is_gathered:
            return 1
        return (
            self.stages.rows // SLAB
            if self.k_minor and (self.turns > 1 or self.runs == "extent")
            else self.stages.count
        )

    def load(self, slot: Int, barrier: Ref, matrix: Int, start: Int, k_start: Int, extent: int) -> None:
        """Starts loading by TMA. What lies past the array arrives as zeros.

        Only one array with K as its minor axis may be loaded short of its whole extent.
        """
        if self.second_term is not None:
            term = select(k_start < self.second_term, 0, 1)
            self.load_from(term, slot, barrier, matrix, start, k_start - term * self.second_term, extent)
            return
        size = extent // self.copies
        for i in range(self.copies):
            first = div(start, self.turns) + i // self.turns * size + i % self.turns * self.offset
            self._copy(slot, barrier, i, matrix, pl.ds(first, size), k_start)

    def load_from(self, index: Int, slot: Int, barrier: Ref, matrix: Int, start: Int, *rest: Any) -> None:
        """The same from one of the `places`: that of a grouped problem's member, or of a sum's term."""

        def load(place: Place) -> None:
            where = (matrix, start) if place.stride is None else (0, start + place.start + matrix * place.stride)
            own = dataclasses.replace(self, arrays=[self.arrays[place.array]], second_term=None)
            own.load(slot, barrier, *where, *rest)

        choose(index, [functools.partial(load, place) for place in self.places])

    def load_runs(self, slot: Int, barrier: Ref, start: Int, k_start: Int, rows: Sequence[Int]) -> None:
        """The same, with `rows` in place of one of the starts. They count through the stack, and -1 loads zeros."""
        shape = self.arrays[0].shape
        length = shape[2 if self.k_minor == (self.runs == "k") else 1]
        for i, row in enumerate(rows):
            matrix = div(jnp.maximum(row, 0), length) if shape[0] > 1 else 0
            inside = select(row < 0, length, row - matrix * length)
            if self.runs == "k":
                self.load(slot, barrier, matrix, start, inside, self._extent)
            else:
                self._copy(slot, barrier, i, matrix, pl.ds(inside, SLAB), k_start)

    def rows(self, first: Int) -> Any:
        """Where the rows of a block are in the array, or where each of its runs starts."""
        if self.runs:
            step, count = (self._depth, 1) if self.runs == "k" else (SLAB, self._extent // SLAB)
            return [self.tokens[jnp.minimum(div(first, step) + i, self.tokens.shape[0] - 1)] for i in range(count)]
        rows, interpreted = first + self._pieces(0), self.stages.interpreted
        return mosaic.gather(self.tokens, rows, threads.PIECES, interpreted=interpreted) if self.is_gathered else rows

    def row_loader(self, matrix: Int, rows: jax.Array, count: Int, col: Int) -> Callable[[Int, Ref], None]:
        """Prepares `load(slot, barrier)` for `count` of `rows`, with zeros in place of others, which may hold NaN."""
        stages, array = self.stages, self.arrays[0].at[matrix]
        rows, cols = jnp.where(self._pieces(0) < count, rows, -1), col + self._pieces(1) * (stages.width // 8)
        is_inside = array.shape[1] % (stages.cols * (1 if self.k_minor else MAX_CLUSTER)) == 0
        words = () if stages.interpreted else threads.addresses(array, rows, cols)

        def load(slot: Int, barrier: Ref) -> None:
            for i in range(stages.count):
                right, panel = i * stages.width, stages.panel(slot, i)
                room = rows if is_inside else rows | array.shape[1] - 1 - right - cols  # Negative if either is.
                if stages.interpreted:
                    found = array[...].at[rows[:, :1], col + right + jnp.arange(stages.width)].get(fill_value=0)
                    panel[...] = jnp.where(room[:, :1] < 0, 0, found)
                    plgpu.commit_smem()
                else:
                    threads.copy_rows(words, i * PANEL_BYTES, room, panel)
            (plgpu.barrier_arrive if stages.interpreted else threads.arrive_after_copies)(barrier)
            for _ in range(self.copies - 1):
                plgpu.barrier_arrive(barrier)

        return load

    def view(self, slot: Int, start: Int, size: int, *, k_last: bool) -> Ref:
        """Part of a block's extent, as [size, K] if `k_last` and else as [K, size]."""
        part = pl.ds(start, size)
        ref = self.stages.matrix(slot, rows=part) if self.k_minor else self.stages.matrix(slot, cols=part)
        return ref if self.k_minor == k_last else ref.transpose((1, 0))

    def _copy(self, slot: Int, barrier: Ref, number: int, matrix: Int, along: Any, k_start: Int) -> None:
        """Starts one of a block's `copies`, which takes these elements `along` its extent."""
        array, k = self.arrays[number % self.turns], pl.ds(k_start, self._depth)
        if self.k_minor:
            source = array.at[matrix, along, k]
            target = self.stages.panel(slot, 0, pl.ds(number * along.size, along.size))
        else:
            source = array.at[k, matrix, along] if self.stack_inside else array.at[matrix, k, along]
            target = self.stages.panel(slot, number)
        plgpu.copy_gmem_to_smem(source, target, barrier, collective_axes=self.multicast_axis)

    @property
    def _extent(self) -> int:
        return self.stages.rows if self.k_minor else self.stages.cols

    @property
    def _depth(self) -> int:
        return self.stages.cols if self.k_minor else self.stages.rows

    def _pieces(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.stages.rows, 8), axis, layout=threads.PIECES)
