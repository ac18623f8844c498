"""A stable sort of each token's choices by expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._backends.hopper import limits
from jaxgemm._planning.planner import Backend
from jaxgemm._product import lowering, rows
from jaxgemm._product.composite import composite
from jaxgemm._product.options import standard_promotion, sum_dtype
from jaxgemm._product.sharding import vary_together
from jaxgemm._schedules.groups import count_up_to


class Sorted(NamedTuple):
    """There is a row for each choice. Those of no expert come last, and their indices lie just past the end."""

    bounds: jax.Array  # As `group_bounds` returns them.
    tokens: jax.Array  # For each row.
    positions: jax.Array  # The row of each choice.
    weights: Any = None  # For each row, in at least 32 bits.


def sort(experts: int, backend: Backend | None, ids: jax.Array, *weights: jax.Array) -> Sorted:
    """Takes `ids [tokens, top_k]` as int32, and perhaps `weights` of that shape."""
    return Sorted(*sort_p.bind(*vary_together([ids, *weights]), experts=experts, backend=backend))


@standard_promotion()
def _by_comparison(ids: jax.Array, *weights: jax.Array, experts: int, backend: Any) -> Sequence[jax.Array]:
    keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    size, numbers = keys.size, jnp.arange(keys.size, dtype=jnp.int32)
    in_order, slots = lax.sort_key_val(keys, numbers)
    slots = jnp.where(in_order < experts, slots, size)
    positions = jnp.full_like(keys, size).at[slots].set(numbers, mode="drop")
    bounds = count_up_to(in_order, jnp.arange(-1, experts, dtype=jnp.int32))
    moved = [rows.dispatch(x.reshape(size, 1), slots, positions[:, None], backend).ravel() for x in weights]
    tokens = slots // max(ids.shape[1], 1)
    wide = [x.astype(sum_dtype(x.dtype, x.dtype)) for x in moved]
    return [bounds, tokens, positions.reshape(ids.shape), *wide]


def _lower(platform: str, ctx: Any, *operands: Any, experts: int, backend: Backend | None) -> Any:
    def compute(target: lowering.Target, ids: jax.Array, *weights: jax.Array) -> Sequence[jax.Array]:
        if not (target.allows_kernels(backend) and limits.can_sort(ids.size, experts, [x.dtype for x in weights])):
            return _by_comparison(ids, *weights, experts=experts, backend=backend)
        from jaxgemm._backends.hopper import counting

        return counting.sort(experts, ids, *weights)

    return lowering.lower(platform, ctx, operands, backend, compute)


sort_p = composite("jaxgemm_sort", _by_comparison)
lowering.register(sort_p, _lower, params=("experts", "backend"))
