"""The sum of two like products, which the kernel runs as one with a longer K.

It is the gradient of an lhs that a gate and an up projection in two arrays share.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import Result, Stage
from jaxgemm._planning import planner
from jaxgemm._product import lowering
from jaxgemm._product.composite import composite
from jaxgemm._product.layout import Layout
from jaxgemm._product.lowering import Target
from jaxgemm._product.options import Options, sum_dtype
from jaxgemm._product.primitive import product
from jaxgemm._product.sharding import vary_together
from jaxgemm._product.spec import Spec


def summed(spec: Spec, options: Options, first: Sequence[jax.Array], second: Sequence[jax.Array]) -> jax.Array:
    """Takes each product's operands. Ragged ones have the same bounds."""
    return summed_p.bind(*vary_together([*first[:2], *second]), spec=spec, options=options)[0]


def plan(spec: Spec, options: Options, target: Target, avals: Sequence[Any]) -> planner.Plan | None:
    """None if the products run one after the other."""
    if lowering.is_symbolic(avals) or any(aval.sharding.mesh.explicit_axes for aval in avals):
        return None
    problem = lowering.problem_of(spec, options, avals[2:])
    return planner.plan_sum(problem, target.planned_device(options), options.backend, target.partitioned)


def _in_turn(*arrays: jax.Array, spec: Spec, options: Options) -> list[jax.Array]:
    """The first product is added in the second one's epilogue."""
    bounds, total = arrays[4:], Result(spec.out, options.out_dtype)
    wide = dataclasses.replace(options, out_dtype=sum_dtype(arrays[0].dtype, arrays[1].dtype))
    adding = Stage.bare(spec, wide, in_place="temporary").computing(
        lambda x, y: [x + y.astype(x.dtype)], [(total.labels, total.dtype)], [total]
    )
    return fused([adding], *arrays[2:4], product(spec, options, *arrays[:2], *bounds), *bounds)


def _lower(platform: str, ctx: Any, *operands: Any, spec: Spec, options: Options) -> Any:
    found = plan(spec, options, lowering.target_of(platform, ctx, options.backend), ctx.avals_in)
    if found is None:
        return lowering.lower_whole(ctx, operands, functools.partial(_in_turn, spec=spec, options=options))

    def at_once(target: Target, *arrays: jax.Array) -> jax.Array:
        layout = Layout.choose(spec, [x.shape for x in arrays[2:]])
        first, second = layout.fold([*arrays[:2], *arrays[4:]]), layout.fold(arrays[2:])
        return layout.unfold(lowering.run_kernel(found, target.device, [*first[:2], *second[:2]], second[2:], [])[0])

    return lowering.lower(platform, ctx, operands, options.backend, at_once)


summed_p = composite("jaxgemm_summed", _in_turn)
lowering.register(summed_p, _lower, params=("spec", "options"))
