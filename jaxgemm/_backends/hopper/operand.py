"""One operand's way from global memory to the tensor cores."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic, threads
from jaxgemm._backends.hopper.geometry import PANEL_BYTES, SLAB
from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.panels import Panels
from jaxgemm._core.integers import Int, div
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
    turns: int = 1
    offset: int = 0
    arrays: Sequence[Ref] = ()
    tokens: Ref = None  # If it is gathered, where each row is in the array.

    @classmethod
    def create(
        cls, extent: int, stages: int, dtype: np.dtype, *, k_minor: bool, multicast_axis: str | None, interpreted: bool
    ) -> "Operand":
        rows, cols = (extent, PANEL_BYTES // dtype.itemsize) if k_minor else (BLOCK_K, extent)
        return cls(Panels(stages, rows, cols, dtype, interpreted), k_minor, multicast_axis)

    def bind(self, arrays: Sequence[Ref], tokens: Ref, scratch: Any) -> "Operand":
        return dataclasses.replace(self, arrays=arrays, tokens=tokens, stages=self.stages.bind(scratch))

    @property
    def copies(self) -> int:
        """The arrivals that a load makes at its barrier."""
        return self.stages.rows // SLAB if self.k_minor and self.turns > 1 else self.stages.count

    def load(self, slot: Int, barrier: Ref, matrix: Int, start: Int, k_start: Int, extent: int) -> None:
        """Starts loading by TMA. What lies past the array arrives as zeros.

        Only one array with K as its minor axis may be loaded short of its whole extent.
        """
        stages, size = self.stages, extent // self.copies
        for i in range(self.copies):
            along = pl.ds(div(start, self.turns) + i // self.turns * size + i % self.turns * self.offset, size)
            if self.k_minor:
                where, target = (along, pl.ds(k_start, stages.width)), stages.panel(slot, 0, pl.ds(i * size, size))
            else:
                where, target = (pl.ds(k_start, BLOCK_K), along), stages.panel(slot, i)
            source = self.arrays[i % self.turns].at[matrix, *where]
            plgpu.copy_gmem_to_smem(source, target, barrier, collective_axes=self.multicast_axis)

    def rows(self, first: Int, count: Int) -> jax.Array:
        """For `load_rows`, the array's row for each of a stage's, of which only `count` are wanted."""
        index = plgpu.broadcasted_iota(jnp.int32, (self.stages.rows, 8), 0, layout=threads.PIECES)
        found = first + index
        if self.tokens is not None:
            found = mosaic.gather(self.tokens, found, threads.PIECES, interpreted=self.stages.interpreted)
        return jnp.where(index < count, found, self.arrays[0].shape[1])

    def load_rows(self, slot: Int, barrier: Ref, matrix: Int, rows: jax.Array, col: Int) -> None:
        """Like `load`, but with ordinary copies. They never touch an unwanted row, which may hold NaN."""
        stages, (array,) = self.stages, self.arrays
        for i in range(stages.count):
            if stages.interpreted:
                cols = col + i * stages.width + jnp.arange(stages.width)
                stages.panel(slot, i)[...] = array[matrix].at[rows[:, :1], cols].get(mode="fill", fill_value=0)
                plgpu.commit_smem()
            else:
                threads.copy_rows(array.at[matrix], rows, col + i * stages.width, stages.panel(slot, i))
        for _ in range(self.copies):
            (plgpu.barrier_arrive if stages.interpreted else threads.arrive_after_copies)(barrier)

    def view(self, slot: Int, start: Int, size: int, *, k_last: bool) -> Ref:
        """Part of a block's extent, as [size, K] if `k_last` and else as [K, size]."""
        part = pl.ds(start, size)
        ref = self.stages.matrix(slot, rows=part) if self.k_minor else self.stages.matrix(slot, cols=part)
        return ref if self.k_minor == k_last else ref.transpose((1, 0))
