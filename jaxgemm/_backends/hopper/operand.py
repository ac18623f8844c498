"""One operand's way from global memory to the tensor cores."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import PANEL_BYTES
from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.panels import Panels
from jaxgemm._core.integers import Int, div
from jaxgemm._schedules.tile import BLOCK_K

# The piece of bit b fills rows b to 2b of a stage. Bit 64 is never set, and zeroes row 0.
PARTIAL_PIECES = (1, 2, 4, 8, 16, 32, 64)


@dataclasses.dataclass(frozen=True)
class Operand:
    """A stack of matrices, and the ring of stages that its blocks pass through.

    A block is `extent` elements of M or N by one step of K. It keeps the array's layout, since
    wgmma reads either. With two `arrays`, panels come from each in turn: a gate, and an up projection
    that starts at column `offset`.
    """

    stages: Panels
    k_minor: bool
    multicast_axis: str | None
    offset: int = 0
    arrays: Sequence[Ref] = ()

    @classmethod
    def create(
        cls, extent: int, stages: int, dtype: np.dtype, *, k_minor: bool, multicast_axis: str | None, interpreted: bool
    ) -> "Operand":
        rows, cols = (extent, PANEL_BYTES // dtype.itemsize) if k_minor else (BLOCK_K, extent)
        return cls(Panels(stages, rows, cols, dtype, interpreted), k_minor, multicast_axis)

    def bind(self, arrays: Sequence[Ref], scratch: Any) -> "Operand":
        return dataclasses.replace(self, arrays=arrays, stages=self.stages.bind(scratch))

    def load(self, slot: Int, barrier: Ref, matrix: Int, start: Int, k_start: Int, extent: int) -> None:
        """Starts one copy per panel. What lies past the array arrives as zeros.

        Only a block with K as its minor axis may be loaded short of its whole extent.
        """
        turns = len(self.arrays)
        row, col, rows = (start, k_start, extent) if self.k_minor else (k_start, div(start, turns), BLOCK_K)
        for i in range(self.stages.count):
            corner = matrix, row, col + i // turns * self.stages.width + i % turns * self.offset
            self._copy(
                self.arrays[i % turns],
                corner,
                rows,
                self.stages.panel(slot, i, pl.ds(0, rows)),
                barrier,
                self.multicast_axis,
            )

    def load_partial(self, slot: Int, barrier: Ref, matrix: Int, start: Int, k_start: Int, k_size: Int) -> None:
        """Loads a step of fewer than 64 rows of K, and zeros in place of what follows them.

        A copy's size is fixed, so the step is cut into one piece per bit of `k_size`. The piece
        of a clear bit is read from past the end of the array. This reorders K, in both operands
        alike, and never touches another group's rows, which may hold NaN.
        """
        assert not self.k_minor
        (array,) = self.arrays
        outside = array.shape[1] + k_size

        @pl.loop(0, self.stages.count)
        def _(i: Int) -> None:
            for bit in PARTIAL_PIECES:
                row = jnp.where(k_size & bit != 0, k_start + (k_size & (bit - 1)), outside)
                at, rows = bit % BLOCK_K, bit % BLOCK_K or 1
                target = self.stages.panel(slot, i, pl.ds(at, rows))
                self._copy(array, (matrix, row, start + i * self.stages.width), rows, target, barrier, None)

    def view(self, slot: Int, start: Int, size: int, *, k_last: bool) -> Ref:
        """Part of a block's extent, as [size, K] if `k_last` and else as [K, size]."""
        part = pl.ds(start, size)
        ref = self.stages.matrix(slot, rows=part) if self.k_minor else self.stages.matrix(slot, cols=part)
        return ref if self.k_minor == k_last else ref.transpose((1, 0))

    def _copy(
        self, array: Ref, corner: tuple[Int, Int, Int], rows: int, target: Ref, barrier: Ref, axis: str | None
    ) -> None:
        matrix, row, col = corner
        source = array.at[matrix, pl.ds(row, rows), pl.ds(col, self.stages.width)]
        plgpu.copy_gmem_to_smem(source, target, barrier, collective_axes=axis)
