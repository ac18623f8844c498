"""A stage with a factor of gathered rows, which the kernel may pick as it loads them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxgemm._core.gathered import Gathered, source_of
from jaxgemm._core.sequences import replaced
from jaxgemm._fused import donation, lowering
from jaxgemm._fused.primitive import drop_unused, fused
from jaxgemm._fused.stage import Stage
from jaxgemm._product import lowering as product_lowering
from jaxgemm._product import rows
from jaxgemm._product.composite import composite
from jaxgemm._product.sharding import vary_together


def run(stage: Stage, *arrays: Any) -> list[jax.Array]:
    """`fused([stage], *arrays)`, where any array may be `Gathered`."""
    factor = next((i for i, x in enumerate(stage.arrays(arrays).factors) if isinstance(x, Gathered)), None)
    flat = [source_of(x) if i == factor else rows.copied(x, stage.options.backend) for i, x in enumerate(arrays)]
    if factor is None:
        return fused([stage], *flat)
    flat += [arrays[factor].tokens, arrays[factor].positions]
    return list(gathered_p.bind(*vary_together(flat), stages=(stage,), factor=factor))


def arrays_of(operands: Sequence[Any], factor: int) -> list[Any]:
    """The stage's arrays, given the primitive's operands."""
    return replaced(operands[:-2], [factor], [Gathered(operands[factor], *operands[-2:])])


def _copy_first(*operands: jax.Array, stages: Sequence[Stage], factor: int) -> list[jax.Array]:
    return fused(stages, *(rows.copied(x, stages[0].options.backend) for x in arrays_of(operands, factor)))


def _lower(platform: str, ctx: Any, *operands: Any, stages: Sequence[Stage], factor: int) -> Any:
    (stage,) = stages
    spare = donation.spare_operands(stage, dataclasses.replace(ctx, avals_in=ctx.avals_in[:-2]))

    def compute(target: product_lowering.Target, *flat: jax.Array) -> list[jax.Array]:
        return lowering.run(stage, spare, target, *arrays_of(flat, factor))

    return product_lowering.lower(platform, ctx, operands, stage.options.backend, compute)


gathered_p = composite("jaxgemm_gathered", _copy_first)
partial_eval.dce_rules[gathered_p] = drop_unused
product_lowering.register(gathered_p, _lower, params=("stages", "factor"))
