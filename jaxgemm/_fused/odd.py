"""Sums of scaled arrays whose sizes are odd, for which the Hopper back end has a kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm._backends.hopper.traits import BF16, F16, F32
from jaxgemm._fused import whole
from jaxgemm._fused.stage import Stage
from jaxgemm._product.lowering import Target


def is_odd(shape: Sequence[Any], transposes: bool) -> bool:
    """Whether XLA moves an array that is worth a kernel at under 85% of the copy rate."""
    if any(map(jax.export.is_symbolic_dim, shape)) or not 2**20 <= math.prod(shape) <= 2**30:
        return False
    return bool(min(shape[-2:]) >= 128 and (shape[-2] % 4 or shape[-1] % 4) if transposes else math.prod(shape) % 4)


def suits(stage: Stage, target: Target, arrays: Sequence[jax.Array]) -> bool:
    """For a stage with no product."""
    space, turned, program = stage.space, _turned(stage), stage.program
    return (
        target.allows_kernels(stage.options.backend)
        and not stage.labels.bounds
        and [result.labels for result in stage.results] == [space]
        and all(labels in ((), space) or turns for labels, turns in zip(stage.operands, turned, strict=True))
        and {*program.dtypes, stage.results[0].dtype} <= {BF16, F16, F32}
        and all(step.primitive in (lax.add_p, lax.mul_p, lax.convert_element_type_p) for step in program.operations)
        and is_odd(list(map(stage.sizes(arrays).get, space)), any(turned))
    )


def run(stage: Stage, spare: frozenset[int], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    from jaxgemm._backends.hopper import unaligned

    def function(*xs: jax.Array) -> jax.Array:
        return stage.program.run(xs, np.asarray, whole.apply)[0]

    (result,), (overwritten,) = stage.results, stage.overwritten(spare)
    shape = tuple(stage.sizes(arrays)[label] for label in stage.space)
    return [unaligned.run(function, arrays, _turned(stage), shape, result.dtype, overwritten)]


def _turned(stage: Stage) -> list[bool]:
    space = stage.space
    return [len(space) > 1 and labels == (*space[:-2], *space[:-3:-1]) for labels in stage.operands]
