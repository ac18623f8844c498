"""Shows how the products of a function would run."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from jaxgemm._core.device import as_device
from jaxgemm._planning.planner import Plan
from jaxgemm._product import lowering
from jaxgemm._product.primitive import product_p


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
    target = as_device(jax.local_devices()[0] if device is None else device)
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    plans = []
    for equation in _products(jaxpr):
        avals = [var.aval for var in equation.invars]
        avals = [jax.ShapeDtypeStruct(aval.sharding.shard_shape(aval.shape), aval.dtype) for aval in avals]
        mesh = equation.outvars[0].aval.sharding.mesh
        partitioned = any(mesh.shape[name] > 1 for name in mesh.auto_axes)
        plans.append(lowering.plan(equation.params["spec"], equation.params["options"], avals, target, partitioned))
    return plans


def _products(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive is product_p:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _products(inner)
