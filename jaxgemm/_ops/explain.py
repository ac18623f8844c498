"""Shows how the products of a function would run."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from jaxgemm._core.device import Device, as_device
from jaxgemm._fused import planning, summed
from jaxgemm._fused.gathered import arrays_of, gathered_p
from jaxgemm._fused.grouped import grouped_p, members_of
from jaxgemm._fused.primitive import fused_p, in_parts
from jaxgemm._fused.summed import summed_p
from jaxgemm._planning.planner import Plan
from jaxgemm._product.composite import MEANINGS
from jaxgemm._product.lowering import Target, problem_of
from jaxgemm._product.primitive import product_p
from jaxgemm._product.sharding import Split
from jaxgemm._product.spec import Labels


def explain(fn: Callable[..., Any], *args: Any, device: Any = None) -> list[Plan]:
    """Returns the plan of every jaxgemm product in `fn(*args)`, in order, without running any.

    Backward products appear if `fn` takes a gradient. A product whose result is unused is left
    out, and one inside a loop appears once.

    Args:
      fn: A function that JAX can trace.
      *args: Arrays or `jax.ShapeDtypeStruct`s, or pytrees of them.
      device: A JAX device, or a name such as `"h100"`. By default, JAX's first device.

    >>> x = jax.ShapeDtypeStruct((4097, 4097), jnp.bfloat16)
    >>> [plan.backend for plan in jaxgemm.explain(jaxgemm.matmul, x, x, device="h100")]
    ['hopper']
    """
    return list(
        _plans(jax.make_jaxpr(fn)(*args).jaxpr, as_device(jax.local_devices()[0] if device is None else device))
    )


def _plans(jaxpr: Any, device: Device) -> Iterator[Plan]:
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    for equation in jaxpr.eqns:
        primitive, params, avals = equation.primitive, equation.params, [var.aval for var in equation.invars]
        parts = in_parts(params["stages"], avals) if primitive is fused_p else None
        if primitive is gathered_p:
            arrays = arrays_of(avals, params["factor"])
            yield from planning.plans(params["stages"][0], _target(avals, device), arrays)
        elif primitive is grouped_p:
            yield from planning.plans_together(members_of(params["stages"], avals), _target(avals, device))
        elif primitive is summed_p and (found := summed.plan(target=_target(avals, device), avals=avals, **params)):
            yield found
        elif parts or primitive in MEANINGS:
            with equation.ctx.manager:
                inner = jax.make_jaxpr(parts or functools.partial(MEANINGS[primitive], **params))(*avals).jaxpr
            yield from _plans(inner, device)
        elif primitive is product_p:
            spec, options = params["spec"], params["options"]
            target, shards = _on_device(Split.of(spec.operands, avals, spec.out), spec.operands, avals, device)
            yield target.plan(problem_of(spec, options, shards), options)
        elif primitive is fused_p:
            (stage,) = params["stages"]
            yield from planning.plans(stage, *_on_device(stage.split(avals), stage.labels.flat, avals, device))
        for inner in jaxprs_in_params(params):
            yield from _plans(inner, device)


def _on_device(split: Split, labels: Sequence[Labels], avals: Sequence[Any], device: Device) -> tuple[Target, Any]:
    """Where a product runs, and one device's arrays."""
    shapes = [split.sharding(own).shard_shape(aval.shape) for own, aval in zip(labels, avals, strict=True)]
    return _target(avals, device), [
        jax.ShapeDtypeStruct(shape, aval.dtype) for shape, aval in zip(shapes, avals, strict=True)
    ]


def _target(avals: Sequence[Any], device: Device) -> Target:
    meshes = [aval.sharding.mesh for aval in avals]
    return Target(device, any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes))
