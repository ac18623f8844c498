"""A reduction's way out: each chunk writes one vector, and XLA combines those in a fixed order."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends import xla
from jaxgemm._backends.hopper import mosaic
from jaxgemm._backends.hopper.chunks import Chunk, Part
from jaxgemm._backends.hopper.geometry import CONSUMERS, EXCHANGE_LENGTH, Geometry
from jaxgemm._backends.hopper.instructions import wide_dtype
from jaxgemm._backends.hopper.mosaic import Ref, when
from jaxgemm._core.epilogue import Port
from jaxgemm._core.integers import Int, cdiv, div


@dataclasses.dataclass(frozen=True)
class Partials:
    """An array `[stack, vectors, length]`. A reduction of both axes starts with the cheaper one."""

    geometry: Geometry
    port: Port
    masks_rows: bool
    interpreted: bool
    array: Ref = None
    scratch: Any = None

    @property
    def out_type(self) -> jax.ShapeDtypeStruct:
        p = self.geometry.problem
        if self._reduces_rows:
            shape = cdiv(p.m, self._spacing) + p.groups * self.masks_rows, p.out_n
        else:
            shape = cdiv(p.out_n, self._spacing), p.m
        return jax.ShapeDtypeStruct((p.out_matrices, *shape), wide_dtype(self.port.dtype))

    @property
    def initial(self) -> jax.Array | None:
        """What the array must hold beforehand, where the kernel leaves gaps."""
        like = self.out_type
        has_gaps = self.masks_rows and not self.port.has_m  # With a value per row, dead rows are zeroed later.
        return jnp.full(like.shape, xla.identity_of(self.port.reduction, like.dtype)) if has_gaps else None

    def combine(self, partials: jax.Array) -> jax.Array:
        assert self.port.reduction
        return xla.reduce(self.port.reduction, partials, (1,) if self.port.has_m or self.port.has_n else (1, 2))

    def scratch_types(self) -> Any:
        return [plgpu.SMEM((CONSUMERS, EXCHANGE_LENGTH), wide_dtype(self.port.dtype))] * (self._axis == 0)

    def bind(self, array: Ref, scratch: Any) -> "Partials":
        return dataclasses.replace(self, array=array, scratch=scratch)

    def write(self, part: Part, chunk: Chunk, x: jax.Array) -> None:
        p, (rows, cols), reduction, axis = self.geometry.problem, part.extent(chunk), self.port.reduction, self._axis
        if self._reduces_rows:
            # Groups start at any row, so two may share a multiple of the spacing.
            vector = div(chunk.row, self._spacing) + (part.group if self.masks_rows else 0)
            terms, start, length = rows, chunk.col, cols
            is_even = not self.masks_rows and p.m % x.shape[axis] == 0
        else:
            vector = div(chunk.col, self._spacing)
            terms, start, length = cols, chunk.row, rows
            is_even = p.out_n % x.shape[axis] == 0
        if not is_even:
            index = plgpu.broadcasted_iota(jnp.int32, x.shape, axis, layout=plgpu.Layout.WGMMA)
            x = jnp.where(index < terms, x, xla.identity_of(reduction, x.dtype))

        assert reduction
        if axis == 0 and not self.interpreted:
            x = mosaic.reduce_across_warps(reduction, x, self.scratch[0].at[part.consumer])
        else:
            x = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}[reduction](x, axis)  # type: ignore[operator]

        is_live = (terms > 0) & (part.tile.k_size > 0) if self.masks_rows else terms > 0
        when(is_live)(lambda: self._store((part.tile.out, vector, start), length, x))

    def _store(self, corner: tuple[Int, Int, Int], length: Int, x: jax.Array) -> None:
        if not self.interpreted:
            mosaic.store_masked(self.array, corner, (length,), x, plgpu.Layout.WGMMA.reduce(self._axis))
            return
        (*row, start), count = corner, jnp.clip(length, 0, len(x))
        for bit in (2**i for i in range(len(x).bit_length())):  # A piece for each bit of the length.
            done = count & -2 * bit
            piece = self.array.at[*row, pl.ds(start + done, bit)]
            when(count & bit != 0)(functools.partial(piece.set, lax.dynamic_slice_in_dim(x, done, bit)))

    @property
    def _axis(self) -> int:
        return self.geometry.reduced_axis(self.port)

    @property
    def _reduces_rows(self) -> bool:
        return self._axis == self.geometry.config.swap

    @property
    def _spacing(self) -> int:
        """The least distance between the corners of chunks, along the axis that is reduced."""
        g = self.geometry
        size = g.chunk_shape[self._axis]
        return math.gcd(size, g.config.heights[0]) if self._reduces_rows else size
