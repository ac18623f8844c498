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
from jaxgemm._backends.hopper import limits
from jaxgemm._core.gathered import Gathered
from jaxgemm._planning.planner import Backend
from jaxgemm._product import lowering
from jaxgemm._product.sharding import vary_together

# From `x [..., n, width]` it makes `[..., m, width]`, where row i sums the rows `index[..., i, :]`.
# `inverse [..., n, :]` lists the sums that each row of x is in. An index past the end adds nothing.
sum_rows_p = Primitive("jaxgemm_sum_rows")


def dispatch(x: jax.Array, tokens: jax.Array, positions: jax.Array, backend: Backend | None) -> jax.Array:
    return _sum_rows(x, tokens[..., None], positions, backend=backend)


def combine(rows: jax.Array, tokens: jax.Array, positions: jax.Array, backend: Backend | None) -> jax.Array:
    return _sum_rows(rows, positions, tokens[..., None], backend=backend)


def copied(x: Any, backend: Backend | None) -> Any:
    """An array in place of gathered rows. Anything else stays as it is."""
    return dispatch(x.source, x.tokens, x.positions, backend) if isinstance(x, Gathered) else x


def unsort(rows: jax.Array, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    """`rows[positions]`, as `[tokens, top_k, width]`. XLA fuses it into what follows."""
    count, top_k = positions.shape
    if not positions.size:
        return jnp.broadcast_to(rows.sum(0, rows.dtype), (count, top_k, rows.shape[1]))
    is_own = positions.at[tokens].get(mode="clip") == jnp.arange(len(tokens), dtype=jnp.int32)[:, None]
    slots = tokens * top_k + jnp.argmax(is_own, axis=1).astype(jnp.int32)
    return combine(rows, slots, positions.reshape(-1, 1), "xla").reshape(count, top_k, -1)


def _sum_rows(*operands: jax.Array, backend: Backend | None) -> jax.Array:
    return sum_rows_p.bind(*vary_together(operands), backend=backend)


def _transpose(cotangent: Any, x: Any, index: jax.Array, inverse: jax.Array, **params: Any) -> list[Any]:
    return [None if type(cotangent) is ad.Zero else _sum_rows(cotangent, inverse, index, **params), None, None]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return sum_rows_p.bind(*operands, **params), None
    stacks = (batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(operands, dims, strict=True))
    return _sum_rows(*stacks, **params), 0


def _lower(platform: str, ctx: Any, *operands: Any, backend: Backend | None) -> Any:
    def compute(target: lowering.Target, x: jax.Array, index: jax.Array, _: jax.Array) -> jax.Array:
        if not (target.allows_kernels(backend) and limits.can_sum_rows(x.shape, x.dtype, index.shape)):
            return xla.sum_rows(x, index)
        from jaxgemm._backends.hopper import rows

        return rows.sum_rows(x, index)

    return lowering.lower(platform, ctx, operands, backend, compute)


sum_rows_p.def_abstract_eval(
    lambda x, index, _, backend: x.update(shape=(*index.shape[:-1], x.shape[-1]), weak_type=False)
)
ad.defjvp(sum_rows_p, lambda tangent, x, *indices, backend: _sum_rows(tangent, *indices, backend=backend), None, None)
ad.primitive_transposes[sum_rows_p] = _transpose
batching.fancy_primitive_batchers[sum_rows_p] = _batch
lowering.register(sum_rows_p, _lower, params=("backend",))
