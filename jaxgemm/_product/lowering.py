"""Plans a product once its platform is known, and hands it to a back end."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxgemm._backends import xla
from jaxgemm._core.device import CPU, H100, Device, as_device
from jaxgemm._core.problem import Problem
from jaxgemm._planning import planner
from jaxgemm._product.layout import Layout
from jaxgemm._product.options import Options, standard_promotion
from jaxgemm._product.spec import Spec


def check_request(spec: Spec, options: Options, avals: Sequence[Any]) -> None:
    """Raises, while tracing, what would be an error on every platform."""
    if _is_symbolic(avals):
        if spec.is_ragged or options.backend == "hopper":
            shapes = " and ".join(str(aval.shape) for aval in avals[:2])
            raise TypeError(f"ragged products and backend='hopper' need static shapes, got {shapes}")
    elif options.backend == "hopper":
        planner.check_hopper(_problem(spec, options, avals), options.config)


def plan(spec: Spec, options: Options, avals: Sequence[Any], device: Device, partitioned: bool) -> planner.Plan:
    device = H100 if options.interpret and device.is_cpu else device
    return planner.plan(_problem(spec, options, avals), device, options.backend, options.config, partitioned)


def lower(platform: str, ctx: Any, *operands: Any, spec: Spec, options: Options) -> Any:
    context, avals = ctx.module_context.axis_context, ctx.avals_in
    if hasattr(context, "mesh"):
        partitioned = any(size > 1 for name, size in context.mesh.shape.items() if name not in context.manual_axes)
    else:
        partitioned = getattr(context, "num_devices", 1) > 1

    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    known = (mesh.abstract_device for mesh in meshes if mesh.abstract_device is not None)
    abstract = next((device for device in known if device.device_kind != "cpu"), None)
    device = _device(platform, abstract, options)
    if _is_symbolic(avals):
        run = functools.partial(_dense_xla, spec, options, device)
    else:
        run = functools.partial(_run, spec, options, plan(spec, options, avals, device, partitioned), device)

    # A back end sees one device's arrays, with no mesh and no varying axes.
    def bare(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=abstract)), standard_promotion():
        ctx = ctx.replace(avals_in=bare(avals), avals_out=bare(ctx.avals_out))
        return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)


def _device(platform: str, abstract: Any, options: Options) -> Device:
    if platform != "cuda":
        return CPU if platform == "cpu" else Device("a device that is neither a CPU nor an NVIDIA GPU")
    if abstract is not None:
        return as_device(abstract)
    try:
        return as_device(jax.local_devices(backend="cuda")[0])
    except RuntimeError:  # Compiling ahead of time, on a host with no GPU.
        return H100 if options.backend == "hopper" else Device("an unnamed NVIDIA GPU")


def _run(spec: Spec, options: Options, plan: planner.Plan, device: Device, *operands: jax.Array) -> jax.Array:
    layout, problem = Layout.choose(spec, [x.shape for x in operands]), plan.problem
    if problem.is_empty:
        return layout.unfold(jnp.zeros(problem.out_shape, problem.out_dtype))
    if plan.config is None:
        if not spec.is_ragged:
            return _dense_xla(spec, options, device, *operands)
        lhs, rhs, bounds = layout.fold(operands)
        return layout.unfold(xla.ragged(problem, lhs, rhs, bounds, device))
    # Pallas takes a second to import, which users of the XLA back end need not pay.
    if device.is_cpu:
        from jaxgemm._backends.hopper import interpreter

        return layout.unfold(interpreter.run(problem, plan.config, *layout.fold(operands)))
    from jaxgemm._backends.hopper import product

    return layout.unfold(product.run(problem, plan.config, *layout.fold(operands), cores=device.cores))


def _dense_xla(spec: Spec, options: Options, device: Device, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """XLA gets the axes unfolded, so that it lays out and partitions the product as it would its own."""
    dimensions = spec.dot_dimensions
    out = xla.dot(lhs, rhs, dimensions, options.precision, options.out_dtype, device)
    both = spec.lhs + spec.rhs
    labels = [both[axis] for axis in Spec.of_dot(lhs.ndim, rhs.ndim, dimensions).out]
    return out.transpose([labels.index(label) for label in spec.out])


def _problem(spec: Spec, options: Options, avals: Sequence[Any]) -> Problem:
    return Layout.choose(spec, [aval.shape for aval in avals]).problem([aval.dtype for aval in avals], options)


def _is_symbolic(avals: Sequence[Any]) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)
