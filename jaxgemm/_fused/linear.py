"""The derivative of a chain: a linear map that is defined by its transpose, the backward pass.

This is how `jax.custom_vjp` works inside. Before JAX 0.12 that mixes up the residuals of two
calls of one jitted layer if they differentiate different arguments, and it has no forward mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad, mlir
from jax.tree_util import Partial

from jaxgemm._core.gathered import type_of
from jaxgemm._fused import backward
from jaxgemm._fused.forward import Forward, is_inexact
from jaxgemm._fused.primitive import fused_p
from jaxgemm._fused.stage import Stage, chained
from jaxgemm._product import composite
from jaxgemm._product.options import standard_promotion
from jaxgemm._product.sharding import reshard


def linearize(
    stages: Sequence[Stage], arrays: Sequence[Any], wanted: Sequence[bool], *, rebuilds: bool = False
) -> tuple[Any, Partial]:
    """Runs a chain. Also returns a pytree of residuals, which maps cotangents to the arrays' gradients.

    If it `rebuilds`, a stage's result is not saved for the next where its backward pass can compute that again.
    """
    results: list[Any] = []
    flags = [own for _, own in chained(stages, wanted)]
    pulls, is_varied, is_rebuilt = [], list[bool](), False
    for i, (stage, own) in enumerate(chained(stages, arrays)):
        own = [x if is_rebuilt else checkpoint_name(x, stage.residual_name) for x in results] + own
        is_read = any(any(later[: stages[i + 1].products]) for later in flags[i + 1 : i + 2])
        varied, saves_lhs = is_varied + flags[i], not is_rebuilt
        is_varied = [any(varied) and is_inexact(stage.results[0].dtype)]
        is_rebuilt = rebuilds and is_read and is_varied[0]
        forward = Forward(stage, stage.arrays(list(map(type_of, own))), stage.arrays(varied), is_rebuilt, saves_lhs)
        results, residuals = forward.run(stage.arrays(own))
        pulls.append(Partial(functools.partial(backward.pull, forward), residuals))
    return results, Partial(_pull_chain, pulls)


def _pull_chain(pulls: Sequence[Callable[..., Any]], cotangents: Sequence[Any]) -> list[jax.Array | None]:
    gradients: list[Any] = []
    for pull in reversed(pulls):
        (first, *rest), rebuilt = pull(cotangents)
        later = [x.with_lhs(rebuilt) if isinstance(x, backward.Pending) else x for x in gradients]
        cotangents, gradients = [first], rest + later
    return [x.force() if isinstance(x, backward.Pending) else x for x in (*cotangents, *gradients)]


def jvp(run: Callable[..., Any], arrays: Sequence[Any], tangents: Sequence[Any], *, stages: Sequence[Stage]) -> Any:
    """The rule of a primitive, given a function like `linearize`."""
    varied = composite.varied(tangents)
    with standard_promotion():
        results, pull = run(stages, list(map(jnp.asarray, arrays)), varied)
    residuals, tree = jax.tree.flatten(pull)
    avals = [jax.typeof(x).to_tangent_aval() for x in results]
    live = tuple(aval if any(varied) and aval.dtype != jax.dtypes.float0 else None for aval in avals)
    indices = tuple(i for i, flag in enumerate(varied) if flag)
    found = iter(linear_p.bind(*residuals, *(tangents[i] for i in indices), tree=tree, varied=indices, avals=live))
    return results, [next(found) if own else ad.Zero(aval) for own, aval in zip(live, avals, strict=True)]


def _pull(operands: Sequence[Any], cotangents: Sequence[Any], tree: Any, varied: Any, avals: Any) -> list[Any]:
    """The gradient that belongs to each tangent among `operands`, or None if it is zero."""
    residuals, tangents = operands[: tree.num_leaves], operands[tree.num_leaves :]
    given = (None if type(ct) is ad.Zero else jnp.asarray(ct) for ct in cotangents)
    with standard_promotion():
        gradients = tree.unflatten(map(jnp.asarray, residuals))([aval and next(given) for aval in avals])
    return [
        None
        if gradients[i] is None
        else reshard(gradients[i], (t.aval if ad.is_undefined_primal(t) else jax.typeof(t)).sharding)
        for i, t in zip(varied, tangents, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    gradients = [None] * params["tree"].num_leaves + _pull(operands, cotangents, **params)
    return [x if ad.is_undefined_primal(operand) else None for x, operand in zip(gradients, operands, strict=True)]


def push(*operands: Any, **params: Any) -> list[jax.Array]:
    """Forward mode: the backward pass is linear in its cotangents, so JAX can transpose it back."""
    zeros = [ad.instantiate_zeros(ad.Zero(aval)) for aval in params["avals"] if aval]
    gradients, transposed = jax.vjp(lambda cotangents: _pull(operands, cotangents, **params), zeros)
    tangents = operands[params["tree"].num_leaves :]
    return list(transposed([None if x is None else t for x, t in zip(gradients, tangents, strict=True)])[0])


# Its operands are the residuals, then the tangents of the `varied` arrays. `avals` types the
# tangent of each result, or is None where there is none.
linear_p = composite.composite("jaxgemm_linear", push)
linear_p.def_abstract_eval(lambda *_, avals, **params: [aval for aval in avals if aval])
linear_p.def_impl(push)
ad.primitive_transposes[linear_p] = _transpose
mlir.register_lowering(linear_p, mlir.lower_fun(push))
ad.primitive_jvps[fused_p] = functools.partial(jvp, linearize)
