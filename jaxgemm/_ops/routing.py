"""The routing of an expert layer in pieces, for those who run the experts themselves."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgemm._backends.hopper.limits import MAX_EXTENT
from jaxgemm._experts.sort import sort
from jaxgemm._ops import arguments
from jaxgemm._product import rows as moves
from jaxgemm._product.options import standard_promotion, sum_dtype
from jaxgemm._product.sharding import check_local
from jaxgemm._schedules.groups import clip_to_int32

_MAX_ID = 2**30 - 1  # An id minus an offset then fits 32 bits.

_Backend = Literal["xla"] | None


class Routing(NamedTuple):
    """The choices of T tokens as `T * top_k` rows, by expert and then by token. Those of no local expert come last.

    Attributes:
      group_sizes: `[E]`, each expert's number of rows, as `ragged_dot` takes them.
      tokens: `[T * top_k]`, each row's token, or T for a row of no expert.
      positions: `[..., top_k]`, each choice's row, or `T * top_k` for a choice of no expert.
    """

    group_sizes: jax.Array
    tokens: jax.Array
    positions: jax.Array


def sort_by_expert(
    expert_ids: ArrayLike, num_experts: int, *, expert_offset: ArrayLike | None = None, backend: _Backend = None
) -> Routing:
    """Orders the tokens' choices by expert.

    Args:
      expert_ids: As in `moe`, like `expert_offset`.
      num_experts: The number of local experts.
      backend: `"xla"` rules out the kernels, here and in `dispatch` and `combine`.

    >>> routing = jaxgemm.sort_by_expert(jnp.array([[2, 0], [0, -1]]), 3)
    >>> routing.group_sizes.tolist(), routing.tokens.tolist(), routing.positions.tolist()
    ([2, 0, 1], [0, 1, 0, 2], [[2, 0], [1, 4]])
    """
    if not (isinstance(num_experts, int | np.integer) and 0 <= num_experts <= _MAX_ID):
        raise ValueError(f"num_experts must be a static integer from 0 to {_MAX_ID}, got {num_experts!r}")
    return _sort_by_expert(Choices.of(expert_ids, expert_offset), int(num_experts), _as_backend(backend))


def dispatch(x: ArrayLike, routing: Routing, *, backend: _Backend = None) -> jax.Array:
    """Copies each token of `x [..., H]` to its rows, as `[T * top_k, H]`. Rows of no expert are zero.

    >>> routing = jaxgemm.sort_by_expert(jnp.array([[2, 0], [0, -1]]), 3)
    >>> jaxgemm.dispatch(jnp.array([[1.0], [5.0]]), routing).ravel().tolist()
    [1.0, 5.0, 1.0, 0.0]
    """
    return _dispatch(arguments.as_array("x", x), _checked(routing), _as_backend(backend))


def combine(
    rows: ArrayLike, routing: Routing, weights: ArrayLike | None = None, *, backend: _Backend = None
) -> jax.Array:
    """Adds up each token's `rows [T * top_k, H]`, times any `weights [..., top_k]`, as `[..., H]`.

    The sum is in at least 32 bits and in a fixed order. Rows of no expert are left out, whatever they hold.

    >>> routing = jaxgemm.sort_by_expert(jnp.array([[2, 0], [0, -1]]), 3)
    >>> jaxgemm.combine(jnp.array([[1.0], [2.0], [4.0], [8.0]]), routing).ravel().tolist()
    [5.0, 2.0]
    """
    weights = None if weights is None else arguments.as_array("weights", weights)
    return _combine(arguments.as_array("rows", rows), _checked(routing), weights, _as_backend(backend))


class Choices(NamedTuple):
    ids: Any
    offset: Any

    @classmethod
    def of(cls, ids: Any, offset: Any) -> "Choices":
        offset = None if offset is None else arguments.as_integers("expert_offset", offset)
        return cls(arguments.as_integers("expert_ids", ids), offset)

    @standard_promotion()
    def local(self) -> jax.Array:
        """The ids as `[tokens, top_k]` int32, counted from the offset. Negative ones stay negative."""
        ids, offset = self
        if not ids.ndim or ids.size > MAX_EXTENT:
            raise ValueError(f"expert_ids must be [..., top_k], with at most {MAX_EXTENT} ids, got shape {ids.shape}")
        if offset is not None and offset.shape not in ((), (1,)):
            raise ValueError(f"expert_offset must have shape () or (1,), got {offset.shape}")
        if ids.dtype != jnp.int32 or offset is not None:
            ids = clip_to_int32(ids, -1, 2 * _MAX_ID)
        if offset is not None:
            offset = clip_to_int32(offset.reshape(()), -_MAX_ID, 2 * _MAX_ID)
            ids = jnp.where((ids < 0) | (ids == 2 * _MAX_ID), -1, ids - offset)
        return ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])


def checked_weights(name: str, weights: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if weights.shape != shape:
        raise ValueError(f"{name} must have the shape of expert_ids, {shape}, got {weights.shape}")
    return weights if jnp.issubdtype(weights.dtype, jnp.inexact) else weights.astype(jnp.float32)


def _as_backend(backend: Any) -> _Backend:
    """The kernels take only some sizes and dtypes, so they cannot be insisted on."""
    if backend not in (None, "xla"):
        raise ValueError(f"backend must be None or 'xla', got {backend!r}")
    return backend


def _checked(routing: Any) -> Routing:
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be what sort_by_expert returned, got {type(routing).__name__}")
    return routing


def _indices(routing: Routing) -> tuple[jax.Array, jax.Array]:
    *tokens, top_k = routing.positions.shape
    return routing.tokens, routing.positions.reshape(math.prod(tokens), top_k)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _sort_by_expert(choices: Choices, experts: int, backend: _Backend) -> Routing:
    check_local("sort_by_expert", choices)
    bounds, tokens, positions, _ = sort(experts, backend, choices.local())
    return Routing(jnp.diff(bounds), tokens, positions.reshape(choices.ids.shape))


@functools.partial(jax.jit, static_argnames="backend", inline=True)
def _dispatch(x: jax.Array, routing: Routing, backend: _Backend) -> jax.Array:
    check_local("dispatch", x, routing)
    tokens, positions = _indices(routing)
    if not x.ndim or x.shape[:-1] != routing.positions.shape[:-1]:
        raise ValueError(f"x must be [..., H] for tokens of shape {routing.positions.shape[:-1]}, got shape {x.shape}")
    return moves.dispatch(x.reshape(len(positions), x.shape[-1]), tokens, positions, backend)


@functools.partial(jax.jit, static_argnames="backend", inline=True)
@standard_promotion()
def _combine(rows: jax.Array, routing: Routing, weights: jax.Array | None, backend: _Backend) -> jax.Array:
    check_local("combine", rows, routing, weights)
    (tokens, positions), shape = _indices(routing), routing.positions.shape
    if rows.ndim != 2 or len(rows) != len(tokens):
        raise ValueError(f"rows must be [T * top_k, H] with {len(tokens)} rows, got shape {rows.shape}")
    if not jnp.issubdtype(rows.dtype, jnp.inexact):
        rows = rows.astype(sum_dtype(rows.dtype, rows.dtype) if weights is None else jnp.float32)
    if weights is None:
        total = moves.combine(rows, tokens, positions, backend)
    else:
        weights = checked_weights("weights", weights, shape).reshape(positions.shape)
        total = _weighted_sum(moves.unsort(rows, tokens, positions), jnp.where(positions < len(rows), weights, 0))
    return total.reshape(*shape[:-1], rows.shape[1])


@functools.partial(jax.checkpoint, prevent_cse=False)  # A gradient then saves the rows, and not their wide copy.
def _weighted_sum(rows: jax.Array, weights: jax.Array) -> jax.Array:
    wide = sum_dtype(rows.dtype, weights.dtype)
    return (rows.astype(wide) * weights.astype(wide)[..., None]).sum(1).astype(rows.dtype)
