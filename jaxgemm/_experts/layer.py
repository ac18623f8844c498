"""The primitive of an expert layer: a sort, a chain of stages on gathered rows, and a sum per token.

Its operands are x, the expert ids, the router's weights, and then the chain's other arrays.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad, batching
from jax.tree_util import Partial

from jaxgemm._core.gathered import Gathered
from jaxgemm._experts.sort import sort
from jaxgemm._fused import gathered, linear
from jaxgemm._fused.primitive import one_by_one
from jaxgemm._fused.stage import Stage, chain_labels, unpacked
from jaxgemm._planning.planner import Backend
from jaxgemm._product import composite, lowering, rows
from jaxgemm._product.sharding import check_local, summed_like, vary_together
from jaxgemm._product.spec import GROUP, ROW, Labels

_X, _IDS, _WEIGHTS, _OTHERS = range(4)

Indices = tuple[jax.Array, jax.Array]  # Each row's token, and each choice's row.


def layer(stages: Sequence[Stage], *operands: jax.Array) -> jax.Array:
    """In `stages`, an operand with a value per row is the router's weights."""
    return layer_p.bind(vary_together(operands)[_X], *operands[1:], stages=tuple(stages))[0]


def _places(stages: Sequence[Stage]) -> list[int]:
    """For each of the chain's arrays, the operand that it comes from."""
    others, routed = itertools.count(_OTHERS), dict[Labels, int]({(GROUP,): _IDS, (ROW,): _WEIGHTS})
    return [_X, *(routed.get(labels) or next(others) for labels in chain_labels(stages)[1:])]


def _chain(stages: Sequence[Stage], operands: Sequence[jax.Array]) -> tuple[Indices, list[Any]]:
    x, ids, weights, *others = operands
    order = sort(len(others[0]), stages[0].options.backend, ids, weights)
    bounds, tokens, positions, weights = (checkpoint_name(part, stages[0].residual_name) for part in order)
    by_row = [Gathered(x, tokens, positions), bounds, weights, *others]
    return (tokens, positions), list(map(unpacked, (by_row[i] for i in _places(stages)), chain_labels(stages)))


def _run(*operands: jax.Array, stages: Sequence[Stage]) -> list[jax.Array]:
    indices, arrays = _chain(stages, operands)
    return [rows.combine(one_by_one(stages, *arrays, run=gathered.run)[0], *indices, stages[0].options.backend)]


def _linearize(stages: Sequence[Stage], operands: Sequence[jax.Array], wanted: Sequence[bool]) -> tuple[Any, Partial]:
    (indices, arrays), places = _chain(stages, operands), _places(stages)
    backend = stages[0].options.backend
    (results,), pull = linear.linearize(stages, arrays, [wanted[i] for i in places], rebuilds=True)

    # A weight is saved as it came. Reshaped or marked as varying, it would be a new array, which a scan would stack.
    originals = {id(x): operands[i] for i, x in zip(places, arrays, strict=True) if i >= _OTHERS}
    leaves, tree = jax.tree.flatten(pull)
    shapes, avals = [x.shape for x in leaves], list(map(jax.typeof, operands))

    def pull_layer(saved: Sequence[jax.Array], indices: Indices, cotangents: Sequence[Any]) -> list[Any]:
        pull_chain = jax.tree.unflatten(tree, map(jnp.reshape, saved, shapes))
        of_chain = pull_chain([None if ct is None else Gathered(ct, *indices) for ct in cotangents])
        totals: dict[int, jax.Array] = {}
        for i, x in zip(places, of_chain, strict=True):
            if x is not None:
                totals[i] = totals[i] + x if i in totals else x
        return [_gradient(i, totals[i], x, indices, backend) if i in totals else None for i, x in enumerate(avals)]

    saved = [originals.get(id(x), x) for x in leaves]
    return [rows.combine(results, *indices, backend)], Partial(pull_layer, saved, indices)


def _gradient(place: int, of_chain: jax.Array, like: Any, indices: Indices, backend: Backend | None) -> jax.Array:
    if place == _X:
        return rows.combine(of_chain, *indices, backend)
    in_order = rows.unsort(of_chain[:, None], *indices) if place == _WEIGHTS else of_chain
    return summed_like(in_order.reshape(like.shape), like).astype(like.dtype)


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, stages: Sequence[Stage]) -> Any:
    """A batch is one layer with more tokens, and with more experts if it has its own."""
    check_local("moe", operands)
    has_experts = {i: GROUP in labels for i, labels in zip(_places(stages), chain_labels(stages), strict=True)}
    mapped = [i for i in range(_OTHERS, len(dims)) if dims[i] is not None]
    per_expert = [i for i in range(_OTHERS, len(dims)) if has_experts[i]]
    if all(dim is None for dim in dims) or mapped not in ([], per_expert):
        return composite.batch(layer_p, axis, operands, dims, stages=stages)

    stacks = {i: batching.bdim_at_front(operands[i], dims[i], axis.size) for i in (_X, _IDS, _WEIGHTS, *mapped)}
    if mapped:
        ids, experts = stacks[_IDS], stacks[_OTHERS].shape[1]
        first = experts * jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0)
        stacks[_IDS] = jnp.where((ids >= 0) & (ids < experts), ids + first, -1)
    out = layer(stages, *(jax.lax.collapse(stacks[i], 0, 2) if i in stacks else x for i, x in enumerate(operands)))
    return [out.reshape(*stacks[_X].shape[:2], out.shape[1])], [0]


def _lower(platform: str, ctx: Any, *operands: Any, stages: Sequence[Stage]) -> Any:
    return lowering.lower_whole(ctx, operands, functools.partial(_run, stages=stages))


layer_p = composite.composite("jaxgemm_experts", _run)
ad.primitive_jvps[layer_p] = functools.partial(linear.jvp, _linearize)
batching.fancy_primitive_batchers[layer_p] = _batch
lowering.register(layer_p, _lower, params=("stages",))
