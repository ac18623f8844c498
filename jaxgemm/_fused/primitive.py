"""The primitive of a chain of stages. `linear.py` gives it its derivative.

Batching relabels it before it is differentiated. Under `jax.custom_vjp` a mapped layer would
instead form one weight gradient per example, and add them up afterwards.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, partial_eval

from jaxgemm._fused import donation, lowering, planning
from jaxgemm._fused.stage import Arrays, Stage, chained
from jaxgemm._product import lowering as product_lowering
from jaxgemm._product.primitive import batched, product
from jaxgemm._product.sharding import vary_together
from jaxgemm._product.spec import Labels

fused_p = Primitive("jaxgemm_fused")
fused_p.multiple_results = True

_COLLECTIVES: dict[str | None, Callable[..., Any]] = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}


def fused(stages: Sequence[Stage], *arrays: jax.Array) -> list[jax.Array]:
    """Runs stages, of which each but the last has one result: the lhs of the next. Returns the last one's."""
    return list(fused_p.bind(*vary_together(arrays), stages=tuple(stages)))


def _abstract_eval(*avals: Any, stages: Sequence[Stage]) -> list[Any]:
    results: list[Any] = []
    for stage, own in chained(stages, avals):
        if stage.products:
            product_lowering.check_request(stage.spec, stage.options, stage.arrays(results + own).product())
        results = stage.result_avals(results + own)
    return results


def _alone(stage: Stage, *arrays: jax.Array) -> list[jax.Array]:
    return fused([stage], *arrays)


def one_by_one(stages: Sequence[Stage], *arrays: Any, run: Callable[..., list[jax.Array]] = _alone) -> list[jax.Array]:
    results: list[jax.Array] = []
    for stage, own in chained(stages, arrays):
        results = run(stage, *results, *own)
    return results


def _products_first(stage: Stage, *flat: jax.Array) -> list[jax.Array]:
    arrays = stage.arrays(flat)
    if planning.is_bare(stage):
        return [product(stage.spec, planning.bare_options(stage), *arrays.product())]
    sums = [product(stage.spec, stage.options, *arrays.product(i)) for i in range(stage.products)]
    return fused([stage.without_products], *sums, *arrays.operands, *stage.row_bounds(arrays))


def in_parts(stages: Sequence[Stage], avals: Sequence[Any]) -> Callable[..., list[jax.Array]] | None:
    """The same computation in smaller pieces, unless it is one piece on each device."""
    if len(stages) > 1:
        return functools.partial(one_by_one, stages)
    return functools.partial(_products_first, stages[0]) if stages[0].split(avals).summed else None


def _lower(platform: str, ctx: Any, *arrays: Any, stages: Sequence[Stage]) -> Any:
    stage = stages[0]
    split = stage.split(ctx.avals_in[: len(stage.labels.flat)])
    parts = in_parts(stages, ctx.avals_in)
    if not (parts or split.mesh.explicit_axes):
        run = functools.partial(lowering.run, stage, donation.spare_operands(stage, ctx))
        return product_lowering.lower(platform, ctx, arrays, stage.options.backend, run)

    def local(*shards: jax.Array) -> list[jax.Array]:
        results = zip(stage.results, fused(stages, *shards), strict=True)
        return [_COLLECTIVES[r.reduction](x, split.missing_from(r.labels)) if r.reduction else x for r, x in results]

    def on_shards(*whole: jax.Array) -> Sequence[jax.Array]:
        labels = stage.labels.flat
        return split.on_shards(local, labels, [r.labels for r in stage.results])(*split.place(whole, labels))

    return product_lowering.lower_whole(ctx, arrays, parts or on_shards)


def _batch(axis: Any, arrays: Sequence[Any], dims: Sequence[int | None], *, stages: Sequence[Stage]) -> Any:
    if all(dim is None for dim in dims):
        return fused_p.bind(*arrays, stages=stages), [None] * len(stages[-1].results)
    new = max(stage.spec.unused_label for stage in stages)
    relabelled: list[Stage] = []
    placed: list[Any] = []
    for i, (stage, own) in enumerate(chained(stages, list(zip(arrays, dims, strict=True)))):
        mapped = stage.arrays([(None, 0)] * (i > 0) + own)
        if stage.products and all(dim is None for _, dim in (*mapped.factors, *mapped.bounds)):
            # The batch shares these products, so they are formed once, apart.
            parts = functools.partial(one_by_one, stages) if stages[1:] else functools.partial(_products_first, stage)
            return jax.vmap(parts, tuple(dims))(*arrays), [0] * len(stages[-1].results)
        stage, own = _relabel(stage, mapped, axis.size, new)
        relabelled.append(stage)
        placed += own[i > 0 :]
    return fused(relabelled, *placed), [0] * len(stages[-1].results)


def _relabel(stage: Stage, mapped: Arrays, size: int, new: int) -> tuple[Stage, list[Any]]:
    """Gives the mapped axis the label `new`. `mapped` pairs each array with the place of that axis."""

    def leading(x: jax.Array, dim: int | None) -> jax.Array:
        return jnp.broadcast_to(x, (size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)

    def operand(x: jax.Array, dim: int | None, labels: Labels) -> tuple[jax.Array, Labels]:
        # With no product, only the operands say how long the axes are.
        is_shared = dim is None and (stage.products or not set(labels) >= set(stage.space))
        return (x, labels) if is_shared else (leading(x, dim), (new, *labels))

    factors = list(mapped.factors)
    if stage.products == 2 and factors[1][1] != factors[2][1]:  # Both rhs have the same labels.
        factors[1:] = [(leading(*rhs), 0) for rhs in factors[1:]]
    if stage.products:
        arrays, dims = zip(*factors[:2], *mapped.bounds, strict=True)
        spec, (lhs, rhs, *bounds) = batched(stage.spec, arrays, dims, size, new)
        factors = [lhs, rhs, *(x for x, _ in factors[2:])]
    else:
        is_mapped = any(dim is not None for _, dim in mapped.bounds)
        spec = dataclasses.replace(
            stage.spec, out=(new, *stage.spec.out), bounds=(new,) * is_mapped + stage.spec.bounds
        )
        bounds = [leading(x, dim) if is_mapped else x for x, dim in mapped.bounds]
    operands = [operand(x, dim, labels) for (x, dim), labels in zip(mapped.operands, stage.operands, strict=True)]
    results = tuple(result._replace(labels=(new, *result.labels)) for result in stage.results)
    stage = dataclasses.replace(stage, spec=spec, operands=tuple(labels for _, labels in operands), results=results)
    return stage, [*factors, *(x for x, _ in operands), *bounds]


def drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Lets JAX remove results that nothing reads, which XLA cannot do to a kernel."""
    equation = rest[-1]
    if all(used) or not any(used):
        return [any(used)] * len(equation.invars), equation if any(used) else None
    kept, (*earlier, last) = [i for i, is_used in enumerate(used) if is_used], equation.params["stages"]
    params = equation.params | {"stages": (*earlier, last.keeping(kept))}
    return [True] * len(equation.invars), equation.replace(outvars=[equation.outvars[i] for i in kept], params=params)


fused_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[fused_p] = _batch
partial_eval.dce_rules[fused_p] = drop_unused
product_lowering.register(fused_p, _lower, params=("stages",))
