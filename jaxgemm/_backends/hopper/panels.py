"""Shared-memory matrices that TMA can fill or drain at any row of any array."""

import dataclasses
from typing import Any

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.geometry import CONSUMERS, Geometry
from jaxgemm._backends.hopper.mosaic import Ref, RefUnion, SquareTiling
from jaxgemm._backends.hopper.traits import PANEL_BYTES
from jaxgemm._core.integers import Int


@dataclasses.dataclass(frozen=True)
class Panels:
    """`slots` matrices of [rows, cols], each stored as panels up to 128 bytes wide, one after another.

    A copy through a tiled view would need an array that the tiles divide, and a first row that
    is a multiple of 8. So TMA sees bare swizzled panels, while wgmma and register transfers see
    the same bytes as a tiled matrix. The interpreter cannot alias, and uses one plain buffer.
    """

    slots: int
    rows: int
    cols: int
    dtype: np.dtype
    interpreted: bool
    refs: Any = None

    @property
    def width(self) -> int:
        return min(PANEL_BYTES // self.dtype.itemsize, self.cols)

    @property
    def count(self) -> int:
        return self.cols // self.width

    def scratch_type(self) -> Any:
        shape = (self.slots, self.rows, self.cols)
        if self.interpreted:
            return plgpu.SMEM(shape, self.dtype)
        swizzle = plgpu.SwizzleTransform(self.width * self.dtype.itemsize)  # type: ignore[abstract]
        tiling = (8 if self.count == 1 else self.rows, self.width)
        tiled = plgpu.TilingTransform(SquareTiling(tiling) if tiling == (64, 64) else tiling)  # type: ignore[abstract]
        return RefUnion(
            plgpu.SMEM((self.slots * self.count, self.rows, self.width), self.dtype, transforms=(swizzle,)),
            plgpu.SMEM(shape, self.dtype, transforms=(tiled, swizzle)),
        )

    def bind(self, refs: Any) -> "Panels":
        """Attaches what the kernel was given for `scratch_type`."""
        return dataclasses.replace(self, refs=refs)

    def matrix(self, slot: Int, rows: Any = slice(None), cols: Any = slice(None)) -> Ref:
        """A view for wgmma, loads and stores."""
        return (self.refs if self.interpreted else self.refs[1]).at[slot, rows, cols]

    def panel(self, slot: Int, index: Int, rows: Any = slice(None)) -> Ref:
        """A view for TMA."""
        if self.interpreted:
            return self.refs.at[slot, rows, pl.ds(index * self.width, self.width)]
        return self.refs[0].at[slot * self.count + index, rows]


def chunk_slots(geometry: Geometry, dtype: np.dtype, interpreted: bool) -> Panels:
    """Each consumer's slots for chunks of a matrix like the output."""
    rows, cols = geometry.chunk_shape[:: -1 if geometry.transposes_chunks else 1]
    return Panels(CONSUMERS * geometry.store_slots, rows, cols, dtype, interpreted)
