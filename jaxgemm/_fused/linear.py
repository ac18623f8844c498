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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import Partial

from jaxgemm._core.sequences import replaced
from jaxgemm._fused import backward
from jaxgemm._fused.forward import Forward, is_inexact
from jaxgemm._fused.primitive import fused_p
from jaxgemm._fused.stage import Stage, chained
from jaxgemm._product.options import standard_promotion
from jaxgemm._product.sharding import reshard

# Its operands are the residuals, then the tangents of the `varied` arrays. `avals` types the
# tangent of each result, or is None where there is none.
linear_p = Primitive("jaxgemm_linear")
linear_p.multiple_results = True


def _linearize(stages: Sequence[Stage], arrays: Sequence[jax.Array], wanted: Sequence[bool]) -> tuple[Any, Partial]:
    """Runs a chain. Also returns a pytree of residuals, which maps cotangents to the arrays' gradients."""
    results: list[Any] = []
    pulls, is_varied = [], list[bool]()
    for (stage, own), (_, flags) in zip(chained(stages, arrays), chained(stages, wanted), strict=True):
        own, flags = [checkpoint_name(x, stage.residual_name) for x in results] + own, is_varied + flags
        forward = Forward(stage, stage.arrays(list(map(jax.typeof, own))), stage.arrays(flags))
        results, residuals = forward.run(stage.arrays(own))
        pulls.append(Partial(functools.partial(backward.pull, forward), residuals))
        is_varied = [any(flags) and is_inexact(results[0].dtype)]
    return results, Partial(_pull_chain, pulls)


def _pull_chain(pulls: Sequence[Callable[..., list[Any]]], cotangents: Sequence[Any]) -> list[jax.Array | None]:
    gradients: list[Any] = []
    for pull in reversed(pulls):
        first, *rest = pull(cotangents)
        cotangents, gradients = [first], rest + gradients
    return [x.force() if isinstance(x, backward.Pending) else x for x in (*cotangents, *gradients)]


def _varied(tangents: Sequence[Any]) -> list[bool]:
    return [type(t) is not ad.Zero and jax.typeof(t).dtype != jax.dtypes.float0 for t in tangents]


def _fused_jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, stages: Sequence[Stage]) -> Any:
    varied = _varied(tangents)
    with standard_promotion():
        results, pull = _linearize(stages, list(map(jnp.asarray, arrays)), varied)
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


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    varied = [i for i, flag in enumerate(_varied(tangents)) if flag]

    def of_varied(*some: Any) -> list[jax.Array]:
        return push(*replaced(operands, varied, some), **params)

    return jax.jvp(of_varied, [operands[i] for i in varied], [tangents[i] for i in varied])


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = linear_p.bind(*operands, **params)
        return results, [None] * len(results)
    results = jax.vmap(functools.partial(push, **params), tuple(dims))(*operands)
    return results, [0] * len(results)


ad.primitive_jvps[fused_p] = _fused_jvp
linear_p.def_abstract_eval(lambda *_, avals, **params: [aval for aval in avals if aval])
linear_p.def_impl(push)
ad.primitive_jvps[linear_p] = _jvp
ad.primitive_transposes[linear_p] = _transpose
batching.fancy_primitive_batchers[linear_p] = _batch
mlir.register_lowering(linear_p, mlir.lower_fun(push))
