"""The back end for every platform and dtype, made of ordinary XLA operations.

A ragged product is cut into row tiles that each lie in one group, and so becomes a batched
product of gathered operands. It costs in proportion to rows, not groups x rows. A loop takes
the tiles a batch at a time, which bounds the temporaries.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.config import Config
from jaxgemm._core.device import Device
from jaxgemm._core.epilogue import Reduction
from jaxgemm._core.gathered import Gathered
from jaxgemm._core.integers import Int, cdiv
from jaxgemm._core.problem import Precision, Problem
from jaxgemm._schedules.groups import take
from jaxgemm._schedules.ragged import RaggedM
from jaxgemm._schedules.tile import Tile

_BATCH_ELEMENTS = 1 << 27  # Of the gathered operands and the result of one batch of tiles.
_CPU_BATCH_ELEMENTS = 1 << 15
_UNROLLED_TERMS = 32


def dot(
    lhs: jax.Array, rhs: jax.Array, dimensions: Any, precision: Precision, out_dtype: np.dtype, device: Device
) -> jax.Array:
    """`lax.dot_general`, but the result is rounded only once, however narrow it is."""
    lhs, rhs = (x.astype(jnp.int8) if _is_sub_byte_integer(x.dtype) else x for x in (lhs, rhs))
    dtype = max(out_dtype, lhs.dtype, rhs.dtype, key=_width)
    # Asked for a narrow result, XLA may round to it the operands, a vector's products, or on a CPU the sums.
    has_vector = any(
        all(size == 1 for axis, size in enumerate(x.shape) if axis not in summed + batch)
        for x, summed, batch in zip((lhs, rhs), *dimensions, strict=True)
    )
    if device.is_cpu or has_vector or not lhs.dtype == rhs.dtype == out_dtype:
        dtype = _sum_dtype(dtype)
    if device.is_cpu:  # It has no product of narrow floats with a wider result, in some layouts.
        lhs, rhs = (x.astype(_sum_dtype(x.dtype)) for x in (lhs, rhs))
    return _converted(lax.dot_general(lhs, rhs, dimensions, precision, preferred_element_type=dtype), out_dtype)


def _converted(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return (x.real if x.dtype.kind == "c" != dtype.kind else x).astype(dtype)


def _is_sub_byte_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8


def _width(dtype: np.dtype) -> tuple[bool, bool, int, bool]:
    return dtype.kind == "c", jnp.issubdtype(dtype, jnp.inexact), dtype.itemsize, not _is_sub_byte_integer(dtype)


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(jnp.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def identity_of(reduction: Reduction | None, dtype: np.dtype) -> np.ndarray:
    """The value that leaves a reduction as it was."""
    if reduction in (None, "sum"):
        return np.zeros((), dtype)
    if dtype.kind == "b":
        return np.asarray(reduction == "min")
    low, high = (
        (-np.inf, np.inf) if jnp.issubdtype(dtype, jnp.inexact) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    )
    return np.asarray(high if reduction == "min" else low, dtype)


def reduce(reduction: Reduction, x: jax.Array, axes: Sequence[int]) -> jax.Array:
    x = x.astype(_sum_dtype(x.dtype))
    combine = {"sum": lax.add, "max": lax.max, "min": lax.min}[reduction]
    found = lax.reduce(x, identity_of(reduction, x.dtype), combine, tuple(axes))
    if reduction == "sum" or not jnp.issubdtype(x.dtype, jnp.floating):
        return found
    # On a CPU, XLA hands large reductions to a library whose maximum skips NaN.
    return lax.platform_dependent(cpu=lambda: jnp.where(jnp.isnan(x).any(axes), np.nan, found), default=lambda: found)


def sum_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """Row i of the result sums the rows `index[..., i, :]` of `x`, in order. An index past the end adds nothing."""
    if x.ndim > 2:
        return jax.vmap(sum_rows)(x, index)
    if not (x.size and index.size):
        return jnp.zeros((len(index), x.shape[1]), x.dtype)

    def term(rows: jax.Array) -> jax.Array:
        return jnp.where(rows[:, None] < len(x), take(x, rows), jnp.zeros((), x.dtype)).astype(_sum_dtype(x.dtype))

    def add(j: jax.Array, total: jax.Array) -> jax.Array:
        return total + term(index[:, j])

    return lax.fori_loop(1, index.shape[1], add, term(index[:, 0]), unroll=_UNROLLED_TERMS).astype(x.dtype)


def ragged(problem: Problem, lhs: jax.Array, rhs: jax.Array, bounds: jax.Array, device: Device) -> jax.Array:
    """Computes a ragged product of operands laid out as `Problem` describes."""
    run = _ragged_m if problem.structure == "ragged_m" else _ragged_k
    return run(problem, lhs, rhs, bounds, device).reshape(problem.out_shape)


def _ragged_m(p: Problem, lhs: jax.Array, rhs: jax.Array, bounds: jax.Array, device: Device) -> jax.Array:
    weights = rhs.reshape(-1, *rhs.shape[2:])
    dimensions = (((2,), (2 if p.trans_rhs else 1,)), ((0,), (0,)))

    def multiply(out: jax.Array, tiles: Tile, rows: jax.Array) -> jax.Array:
        w = weights.at[tiles.rhs].get(mode="clip")
        y = dot(_gather_rows(lhs, tiles.out, rows), w, dimensions, p.precision, p.out_dtype, device)
        return out.at[tiles.out[:, None], rows].set(y, mode="drop")

    return _fold_tiles(p, bounds, device, multiply, jnp.zeros(p.out_shape, p.out_dtype))


def _ragged_k(p: Problem, lhs: jax.Array, rhs: jax.Array, bounds: jax.Array, device: Device) -> jax.Array:
    sum_dtype = _sum_dtype(max(p.out_dtype, p.lhs_dtype, p.rhs_dtype, key=_width))

    def add_within_group(before: Any, after: Any) -> Any:
        return after[0], jnp.where((before[0] == after[0])[:, None, None], before[1] + after[1], after[1])

    def multiply(state: Any, tiles: Tile, rows: jax.Array) -> Any:
        out, open_group, open_sum = state
        x, y = _gather_rows(lhs, tiles.out, rows), _gather_rows(rhs, tiles.out, rows)
        sums = dot(x, y, (((1,), (1,)), ((0,), (0,))), p.precision, sum_dtype, device)
        # A group's tiles are adjacent. A scan adds them in a fixed order, unlike a scatter-add.
        group = jnp.where(tiles.rows > 0, tiles.rhs, p.out_matrices)
        _, sums = lax.associative_scan(add_within_group, (group, sums))
        sums = jnp.where((group == open_group)[:, None, None], open_sum + sums, sums)
        is_last = group != jnp.append(group[1:], -1)
        out = out.at[jnp.where(is_last, group, p.out_matrices)].set(_converted(sums, out.dtype), mode="drop")
        return out, group[-1], sums[-1]

    by_rows = dataclasses.replace(p, structure="ragged_m", m=p.k, k=p.m, shared_rhs=False)
    start = jnp.zeros((p.out_matrices, p.m, p.n), p.out_dtype), jnp.int32(-1), jnp.zeros((p.m, p.n), sum_dtype)
    return _fold_tiles(by_rows, bounds, device, multiply, start)[0]


def _gather_rows(x: Any, batch: jax.Array, rows: jax.Array) -> jax.Array:
    """`x[batch, rows]` as [tiles, height, width], with zeros for rows past the end."""
    if isinstance(x, Gathered):
        x, rows = x.source, x.tokens.at[rows].get(mode="fill", fill_value=-1)
    batch = jnp.minimum(batch, x.shape[0] - 1)[:, None]
    return x.at[batch, rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _fold_tiles(
    p: Problem, bounds: jax.Array, device: Device, visit: Callable[[Any, Tile, jax.Array], Any], state: Any
) -> Any:
    """Calls `visit(state, tiles, rows)` on batches of row tiles. Unused `rows` lie past the end."""
    # Tiles about as high as the mean group waste at most as many rows again as there are.
    height = min(p.m, max(8, min(2 ** round(math.log2(p.m / p.groups)), 1024)))
    schedule = RaggedM(p, Config(height, p.n, raster_width=1))
    table, capacity = schedule.table(bounds), schedule.max_count
    all_tiles = schedule.tile(table, slice(None))
    live = jnp.sum((jnp.arange(capacity) < schedule.count(table)) & (all_tiles.k_size > 0), dtype=jnp.int32)

    batches: Int
    elements = height * (p.k + p.n) + p.k * p.n
    if device.is_cpu:  # A loop can stop after the last live tile here, and is cheap unless they are many and tiny.
        size = max(min(capacity // 256, _CPU_BATCH_ELEMENTS // elements), 1)
        batches = cdiv(live, size)
    else:  # The host would have to wait for a trip count that is computed on the device.
        batches = cdiv(capacity, max(_BATCH_ELEMENTS // elements, 1))
        size = cdiv(capacity, batches)

    def visit_batch(i: jax.Array, state: Any) -> Any:
        index = i * size + jnp.arange(size, dtype=jnp.int32)
        tiles = schedule.tile(table, jnp.minimum(index, capacity - 1))
        tiles = tiles._replace(rows=jnp.where(index < live, tiles.rows, 0))
        offsets = jnp.arange(height, dtype=jnp.int32)
        return visit(state, tiles, jnp.where(offsets < tiles.rows[:, None], tiles.row[:, None] + offsets, p.m))

    return lax.fori_loop(np.int32(0), jnp.int32(batches), visit_batch, state)
