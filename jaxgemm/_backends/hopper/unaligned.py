"""An elementwise kernel for arrays of odd sizes, which TMA cannot address and XLA moves slowly.

Each thread has many small loads in flight, and each warp writes whole sectors of memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import aliasing, mosaic
from jaxgemm._backends.hopper.mosaic import ROW_PER_WARP, Ref
from jaxgemm._core.integers import cdiv, div, rem

_ROWS, _COLS = 32, 128
_SECTOR = 16  # Elements of 16 bits.


def run(
    function: Callable[..., jax.Array],
    arrays: Sequence[jax.Array],
    transposed: Sequence[bool],
    shape: tuple[int, ...],
    dtype: np.dtype,
    overwritten: int | None,
) -> jax.Array:
    """Applies `function` to scalars and to arrays of `shape`, some of which have their last two axes swapped.

    The result takes the memory of array `overwritten`, if there is one.
    """
    size = math.prod(shape)
    m, n = shape[-2:] if any(transposed) else (cdiv(size, _COLS), _COLS)
    down, across = cdiv(m, _ROWS), cdiv(n + (_SECTOR - 1) * bool(n % _SECTOR), _COLS)

    def body(refs: Sequence[Ref], results: Sequence[Ref], _read: None, _written: None, scratch: Sequence[Ref]) -> None:
        (out,), tile = results, lax.axis_index("tile")
        start = div(tile, down * across) * (m * n)
        top, left = rem(div(tile, across), down) * _ROWS, rem(tile, across) * _COLS
        i, j = _indices(_ROWS, _COLS)
        row_start = start + (top + i) * n
        j -= row_start & (_SECTOR - 1)  # Each row of the tile is moved left to the start of a sector.
        offset = row_start + left + j

        def load(ref: Ref, turning: Ref) -> jax.Array:
            if turning is None:
                return ref[0] if ref.size == 1 else mosaic.gather(ref, offset, ROW_PER_WARP)
            return mosaic.gather(ref, start + (left - _SECTOR + col) * m + top + row, ROW_PER_WARP)

        def turn(x: jax.Array, turning: Ref) -> jax.Array:
            if turning is None:
                return x
            mosaic.scatter(turning, col * _pitch(x) + row, x, ROW_PER_WARP)
            plgpu.commit_smem()
            return mosaic.gather(turning, (_SECTOR + j) * _pitch(x) + i, ROW_PER_WARP)

        col, row = _indices(_SECTOR + _COLS, _ROWS)
        loaded = list(map(load, refs, scratch))  # All are in flight before the first is waited for.
        y = mosaic.computed_here(function(*map(turn, loaded, scratch)).astype(dtype), ROW_PER_WARP)
        mosaic.scatter(out, jnp.where((top + i < m) & (left + j >= 0) & (left + j < n), offset, -1), y, ROW_PER_WARP)

    tiles = zip(arrays, transposed, strict=True)
    with jax.enable_x64(False):
        (out,), _ = aliasing.call(
            body,
            [x.ravel() for x in arrays],
            [jax.ShapeDtypeStruct((size,), dtype)],
            {} if overwritten is None else {0: overwritten},
            scratch_types=[
                [plgpu.SMEM(((_SECTOR + _COLS) * _pitch(x),), x.dtype) if turns else None for x, turns in tiles]
            ],
            grid=(cdiv(size, m * n) * down * across,),
            grid_names=("tile",),
            kernel_name="jaxgemm_unaligned",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
            ),
        )
    return out.reshape(shape)


def _indices(*shape: int) -> list[jax.Array]:
    return [plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=ROW_PER_WARP) for axis in (0, 1)]


def _pitch(x: Any) -> int:
    """A word more than a row, so that a column's elements lie in different banks."""
    return _ROWS + 4 // x.dtype.itemsize
