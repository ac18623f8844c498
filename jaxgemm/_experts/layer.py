"""The primitive of an expert layer: a sort, a chain of stages on gathered rows, and a sum per token.

Its operands are x, the expert ids, the router's weights, and then the chain's other arrays.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad, batching, mlir
from jax.tree_util import Partial

from jaxgemm._core.gathered import Gathered
from jaxgemm._experts.sort import Sorted, sort
from jaxgemm._fused import gathered, linear
from jaxgemm._fused.primitive import one_by_one
from jaxgemm._fused.stage import Stage
from jaxgemm._product import composite, lowering, rows
from jaxgemm._product.sharding import vary_together
from jaxgemm._product.spec import GROUP, ROW, Labels

_X, _IDS, _WEIGHTS, _OTHERS = range(4)


def layer(stages: Sequence[Stage], *operands: jax.Array) -> jax.Array:
    """In `stages`, an operand with a value per row is the router's weights."""
    return layer_p.bind(*vary_together(operands), stages=tuple(stages))[0]


def _places(stages: Sequence[Stage]) -> list[tuple[int, Labels]]:
    """For each of the chain's arrays, the operand that it comes from, and its labels."""
    others, places = itertools.count(_OTHERS), [(_X, stages[0].spec.lhs)]
    for factors, operands, bounds in (stage.labels for stage in stages):
        places += [(_WEIGHTS if ROW in labels else next(others), labels) for labels in (*factors[1:], *operands)]
        places.append((_IDS, bounds[0]))
    return places


def _chain(stages: Sequence[Stage], operands: Sequence[jax.Array]) -> tuple[Sorted, list[Any]]:
    x, ids, weights, *others = operands
    order = sort(len(others[0]), stages[0].options.backend, ids, weights)
    order = jax.tree.map(lambda part: checkpoint_name(part, stages[0].residual_name), order)
    by_row = [Gathered(x, order.tokens, order.positions), order.bounds, order.weights, *others]
    return order, [by_row[i] for i, _ in _places(stages)]


def _run(*operands: jax.Array, stages: Sequence[Stage]) -> list[jax.Array]:
    order, arrays = _chain(stages, operands)
    return [rows.combine(*one_by_one(stages, *arrays, run=gathered.run), order.tokens, order.positions)]


def _linearize(stages: Sequence[Stage], operands: Sequence[jax.Array], wanted: Sequence[bool]) -> tuple[Any, Partial]:
    (order, arrays), places = _chain(stages, operands), [i for i, _ in _places(stages)]
    (results,), pull = linear.linearize(stages, arrays, [wanted[i] for i in places], rebuilds=True)
    indices = order.tokens, order.positions
    return [rows.combine(results, *indices)], Partial(
        functools.partial(_pull, places, operands[_WEIGHTS].dtype), pull, indices
    )


def _pull(places: Sequence[int], dtype: Any, pull: Callable[..., Any], indices: Any, cotangents: Any) -> list[Any]:
    gradients: list[Any] = [None] * (max(places) + 1)
    for i, x in zip(places, pull([None if ct is None else Gathered(ct, *indices) for ct in cotangents]), strict=True):
        if x is not None:
            gradients[i] = x if gradients[i] is None else gradients[i] + x
    if gradients[_X] is not None:
        gradients[_X] = rows.combine(gradients[_X], *indices)
    if gradients[_WEIGHTS] is not None:
        gradients[_WEIGHTS] = rows.unsort(gradients[_WEIGHTS][:, None], *indices)[..., 0].astype(dtype)
    return gradients


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, stages: Sequence[Stage]) -> Any:
    """A batch is one layer with more tokens, and with more experts if it has its own."""
    has_experts = {i: GROUP in labels for i, labels in _places(stages)}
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
    with lowering.on_mesh(ctx.avals_in[_X].sharding.mesh):
        return mlir.lower_fun(functools.partial(_run, stages=stages))(ctx, *operands)


layer_p = composite.composite("jaxgemm_experts", _run)
ad.primitive_jvps[layer_p] = functools.partial(linear.jvp, _linearize)
batching.fancy_primitive_batchers[layer_p] = _batch
lowering.register(layer_p, _lower, params=("stages",))
