"""One operand's way from global memory to the tensor cores."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.panels import Panels
from jaxgemm._core.integers import Int
from jaxgemm._schedules.tile import BLOCK_K


@dataclasses.dataclass(frozen=True)
class Operand:
    """A stack of matrices, and the ring of stages that its blocks pass through.

    A block is `extent` elements of M or N by one step of K. It keeps the array's layout, since
    wgmma reads either.
    """

    stages: Panels
    k_minor: bool
    multicast_axis: str | None
    array: Ref = None

    @classmethod
    def create(
        cls, extent: int, stages: int, dtype: np.dtype, *, k_minor: bool, multicast_axis: str | None, interpreted: bool
    ) -> "Operand":
        rows, cols = (extent, BLOCK_K) if k_minor else (BLOCK_K, extent)
        return cls(Panels(stages, rows, cols, dtype, interpreted), k_minor, multicast_axis)

    def bind(self, array: Ref, scratch: Any) -> "Operand":
        return dataclasses.replace(self, array=array, stages=self.stages.bind(scratch))

    def load(self, slot: Int, barrier: Ref, matrix: Int, start: Int, k_start: Int) -> None:
        """Starts one copy per panel. What lies outside the array arrives as zeros."""
        row, col = (start, k_start) if self.k_minor else (k_start, start)
        width = self.stages.width
        for i in range(self.stages.count):
            source = self.array.at[matrix, pl.ds(row, self.stages.rows), pl.ds(col + i * width, width)]
            plgpu.copy_gmem_to_smem(source, self.stages.panel(slot, i), barrier, collective_axes=self.multicast_axis)

    def view(self, slot: Int, start: Int, size: int, *, k_last: bool) -> Ref:
        """Part of a block's extent, as [size, K] if `k_last` and else as [K, size]."""
        part = pl.ds(start, size)
        ref = self.stages.matrix(slot, rows=part) if self.k_minor else self.stages.matrix(slot, cols=part)
        return ref if self.k_minor == k_last else ref.transpose((1, 0))

    def zero_k_from(self, slot: Int, k_size: Int, sharer: Int, sharers: int) -> None:
        """Zeroes this warpgroup's share of a block past its first `k_size` rows."""
        assert not self.k_minor
        width = self.stages.width

        @pl.loop(0, (self.stages.count + sharers - 1 - sharer) // sharers)
        def _(i: Int) -> None:
            ref = self.stages.matrix(slot, cols=pl.ds((i * sharers + sharer) * width, width))
            k = plgpu.broadcasted_iota(jnp.int32, ref.shape, 0, layout=plgpu.Layout.WGMMA)
            ref[...] = jnp.where(k < k_size, ref[...], 0)
