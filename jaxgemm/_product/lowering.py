"""Plans a product once its platform is known, and hands it to a back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxgemm._backends import xla
from jaxgemm._core.device import CPU, H100, Device, as_device
from jaxgemm._core.problem import Problem
from jaxgemm._planning import planner
from jaxgemm._planning.planner import Backend
from jaxgemm._product.blocked import Blocked
from jaxgemm._product.layout import Layout
from jaxgemm._product.options import Options, standard_promotion
from jaxgemm._product.spec import Spec


class Target(NamedTuple):
    device: Device
    partitioned: bool  # XLA is to split the program over several devices.

    def planned_device(self, options: Options) -> Device:
        return H100 if options.interpret and self.device.is_cpu else self.device

    def allows_kernels(self, backend: Backend | None) -> bool:
        """For the small ones around a product, which the interpreter cannot run."""
        return self.device.is_hopper and not self.partitioned and backend != "xla"

    def plan(self, problem: Problem, options: Options, fused: Problem | None = None) -> planner.Plan:
        """Plans `fused` if the kernel should run that, and otherwise the bare `problem`."""
        request = self.planned_device(options), options.backend, options.config, self.partitioned
        return planner.plan_fused(fused, problem, *request) if fused else planner.plan(problem, *request)


def check_request(spec: Spec, options: Options, avals: Sequence[Any]) -> None:
    """Raises, while tracing, what would be an error on every platform."""
    if is_symbolic(avals):
        if spec.indices or options.backend == "hopper":
            shapes = " and ".join(str(aval.shape) for aval in avals[:2])
            raise TypeError(f"ragged and block-sparse products and backend='hopper' need static shapes, got {shapes}")
    elif options.backend == "hopper":
        planner.check_hopper(problem_of(spec, options, avals), options.config)


def problem_of(spec: Spec, options: Options, avals: Sequence[Any]) -> Problem:
    if spec.sparse:
        blocked = Blocked.of(spec, avals)
        return problem_of(blocked.ragged, blocked.options(options), blocked.types(avals))
    return Layout.choose(spec, [aval.shape for aval in avals]).problem([aval.dtype for aval in avals], options)


def is_symbolic(avals: Sequence[Any]) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)


def register(primitive: Any, rule: Callable[..., Any], params: Sequence[str]) -> None:
    """Registers `rule(platform, ctx, *operands, **params)` for every platform. Eager calls compile through it."""

    @functools.partial(jax.jit, static_argnames=params)
    def compiled(*operands: jax.Array, **static: Any) -> Any:
        return primitive.bind(*operands, **static)

    @primitive.def_impl
    def _(*operands: jax.Array, **static: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*operands, **static)

    mlir.register_lowering(primitive, functools.partial(rule, "other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)


def lower(
    platform: str, ctx: Any, operands: Sequence[Any], backend: Backend | None, compute: Callable[..., Any]
) -> Any:
    """Lowers `compute(target, *operands)`, which sees one device's arrays, with no mesh and no varying axes."""
    target, mesh = target_of(platform, ctx, backend), AbstractMesh((), (), abstract_device=_abstract_device(ctx))

    def bare(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    # To the leak checker, every Pallas kernel leaks. The caller's functions have been checked already.
    with jax.sharding.use_abstract_mesh(mesh), standard_promotion(), jax.check_tracer_leaks(False):
        ctx = ctx.replace(avals_in=bare(ctx.avals_in), avals_out=bare(ctx.avals_out))
        return mlir.lower_fun(lambda *arrays: jax.tree.leaves(compute(target, *arrays)))(ctx, *operands)


def lower_whole(ctx: Any, operands: Sequence[Any], compute: Callable[..., Any]) -> Any:
    """Lowers `compute(*operands)`, which sees the arrays as they are typed."""
    meshes = (aval.sharding.mesh for aval in ctx.avals_in)
    with jax.sharding.use_abstract_mesh(next((x for x in meshes if not x.empty), jax.sharding.get_abstract_mesh())):
        return mlir.lower_fun(compute)(ctx, *operands)


def target_of(platform: str, ctx: Any, backend: Backend | None) -> Target:
    context = ctx.module_context.axis_context
    if hasattr(context, "mesh"):
        partitioned = any(size > 1 for name, size in context.mesh.shape.items() if name not in context.manual_axes)
    else:
        partitioned = getattr(context, "num_devices", 1) > 1
    return Target(_device(platform, _abstract_device(ctx), backend), partitioned)


def _abstract_device(ctx: Any) -> Any:
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in ctx.avals_in)]
    known = (mesh.abstract_device for mesh in meshes if mesh.abstract_device is not None)
    return next((device for device in known if device.device_kind != "cpu"), None)


def _device(platform: str, abstract: Any, backend: Backend | None) -> Device:
    if platform != "cuda":
        return CPU if platform == "cpu" else Device("a device that is neither a CPU nor an NVIDIA GPU")
    if abstract is not None:
        return as_device(abstract)
    try:
        return as_device(jax.local_devices(backend="cuda")[0])
    except RuntimeError:  # Compiling ahead of time, on a host with no GPU.
        return H100 if backend == "hopper" else Device("an unnamed NVIDIA GPU")


def run(
    spec: Spec, options: Options, target: Target, *operands: jax.Array, plan: planner.Plan | None = None
) -> jax.Array:
    """A bare product of lhs, rhs and any bounds or pattern."""
    if spec.sparse:
        blocked = Blocked.of(spec, operands)
        walk = blocked.walk(operands[2])
        out = run(blocked.ragged, blocked.options(options), target, *blocked.fold(operands, walk))
        return blocked.unfold(out, walk)
    if is_symbolic(operands):
        return _dense_xla(spec, options, target.device, *operands)
    plan = plan or target.plan(problem_of(spec, options, operands), options)
    layout, problem = Layout.choose(spec, [x.shape for x in operands]), plan.problem
    if problem.is_empty:
        return layout.unfold(jnp.zeros(problem.out_shape, problem.out_dtype))
    if plan.config is None and not spec.is_ragged:
        return _dense_xla(spec, options, target.device, *operands)
    lhs, rhs, *bounds = layout.fold(operands)
    if plan.config is None:
        return layout.unfold(xla.ragged(problem, lhs, rhs, bounds[0], target.device))
    return layout.unfold(run_kernel(plan, target.device, [lhs, rhs], bounds, [])[0])


def run_kernel(plan: planner.Plan, device: Device, *arrays: Any) -> Sequence[jax.Array]:
    """Passes `arrays` on to `hopper.product.run`."""
    assert plan.config
    # Pallas takes a second to import, which users of the XLA back end need not pay.
    if device.is_cpu:
        from jaxgemm._backends.hopper import interpreter

        return interpreter.run(plan.problem, plan.config, *arrays)
    from jaxgemm._backends.hopper import product

    return product.run(plan.problem, plan.config, *arrays, cores=device.cores)


def _dense_xla(spec: Spec, options: Options, device: Device, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """XLA gets the axes unfolded, so that it lays out and partitions the product as it would its own."""
    dimensions = spec.dot_dimensions
    out = xla.dot(lhs, rhs, dimensions, options.precision, options.out_dtype, device)
    both = spec.lhs + spec.rhs
    labels = [both[axis] for axis in Spec.of_dot(lhs.ndim, rhs.ndim, dimensions).out]
    return out.transpose([labels.index(label) for label in spec.out])
