"""Moves rows between the order of tokens and that of groups.

One primitive goes both ways, and is its own transpose. So no gradient needs a scatter, which
would add in no fixed order.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxgemm._backends import xla
from jaxgemm._core.gathered import Gathered
from jaxgemm._product import lowering
from jaxgemm._product.sharding import vary_together

# From `x [..., n, width]` it makes `[..., m, width]`, where row i sums the rows `index[..., i, :]`.
# `inverse [..., n, :]` lists the sums that each row of x is in. An index past the end adds nothing.
sum_rows_p = Primitive("jaxgemm_sum_rows")


def dispatch(x: jax.Array, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    return _sum_rows(x, tokens[..., None], positions)


def combine(rows: jax.Array, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    return _sum_rows(rows, positions, tokens[..., None])


def copied(x: Any) -> Any:
    """An array in place of gathered rows. Anything else stays as it is."""
    return dispatch(x.source, x.tokens, x.positions) if isinstance(x, Gathered) else x


def unsort(rows: jax.Array, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    """`rows[positions]`, as `[tokens, top_k, width]`."""
    count, top_k = positions.shape
    if not positions.size:
        return jnp.broadcast_to(rows.sum(0, rows.dtype), (count, top_k, rows.shape[1]))
    is_own = positions.at[tokens].get(mode="clip") == jnp.arange(len(tokens), dtype=jnp.int32)[:, None]
    slots = tokens * top_k + jnp.argmax(is_own, axis=1).astype(jnp.int32)
    return combine(rows, slots, positions.reshape(-1, 1)).reshape(count, top_k, -1)


def _sum_rows(*operands: jax.Array) -> jax.Array:
    return sum_rows_p.bind(*vary_together(operands))


def _transpose(cotangent: Any, x: Any, index: jax.Array, inverse: jax.Array) -> list[Any]:
    return [None if type(cotangent) is ad.Zero else _sum_rows(cotangent, inverse, index), None, None]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None]) -> Any:
    if all(dim is None for dim in dims):
        return sum_rows_p.bind(*operands), None
    return _sum_rows(*(batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(operands, dims, strict=True))), 0


def _lower(platform: str, ctx: Any, *operands: Any) -> Any:
    return lowering.lower(platform, ctx, operands, None, lambda _, x, index, inverse: xla.sum_rows(x, index))


sum_rows_p.def_abstract_eval(lambda x, index, _: x.update(shape=(*index.shape[:-1], x.shape[-1]), weak_type=False))
ad.defjvp(sum_rows_p, lambda tangent, x, *indices: _sum_rows(tangent, *indices), None, None)
ad.primitive_transposes[sum_rows_p] = _transpose
batching.fancy_primitive_batchers[sum_rows_p] = _batch
lowering.register(sum_rows_p, _lower, params=())
