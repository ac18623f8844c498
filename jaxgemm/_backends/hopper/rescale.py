"""Brings a float32 cotangent into float16's range, so that a kernel can multiply it.

Each group gets its own power of two, so no group's values, and no dead row's, affect another's.
"""

import jax
import jax.numpy as jnp

from jaxgemm._core.problem import Problem
from jaxgemm._schedules.groups import group_of_rows

_LARGEST_EXPONENT = 15  # Leaves room to round up without overflowing.


def into_float16(p: Problem, x: jax.Array, bounds: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Scales an operand down. Also returns the exponents that scale the product up again."""
    size = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
    if bounds is None:
        exponents = _exponents(size.max((1, 2), keepdims=True))
        return jnp.ldexp(x, -exponents).astype(jnp.float16), exponents

    group = group_of_rows(bounds, p.m if p.structure == "ragged_m" else p.k)
    is_grouped = x.ndim == 4
    if is_grouped:
        largest = size.max((2, 3))
    else:
        largest = jax.vmap(lambda rows, ids: jax.ops.segment_max(rows, ids, p.groups))(size.max(2), group[: len(x)])
    exponents = _exponents(jnp.maximum(largest, 0))
    by_group = exponents[..., None, None]
    by_row = jnp.take_along_axis(exponents, group, axis=1, mode="clip")[..., None]
    narrow = jnp.ldexp(x, -(by_group if is_grouped else by_row[: len(x)])).astype(jnp.float16)
    return narrow, by_row if p.structure == "ragged_m" else by_group


def _exponents(largest: jax.Array) -> jax.Array:
    return jnp.frexp(largest)[1] - _LARGEST_EXPONENT
