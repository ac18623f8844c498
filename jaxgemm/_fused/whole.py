"""An epilogue on whole arrays, which XLA fuses into one pass."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._backends.xla import identity_of, reduce
from jaxgemm._core.epilogue import Step
from jaxgemm._fused.stage import Result, Stage, halves
from jaxgemm._product.layout import spread
from jaxgemm._product.spec import GATE, GROUP, ROW, Labels, without
from jaxgemm._schedules.groups import group_of_rows, live_rows


def run(stage: Stage, *arrays: jax.Array) -> list[jax.Array]:
    """Runs a stage that has no product."""
    _, operands, bounds = stage.arrays(arrays)
    space, sizes = stage.space, stage.sizes(arrays)
    shape = [sizes[label] for label in space]

    def expanded(x: jax.Array, labels: Labels) -> jax.Array:
        if GROUP not in labels or GROUP in space:
            return spread(x, labels, space, shape)
        if not sizes[GROUP]:
            return jnp.zeros(shape, x.dtype)
        by_group = tuple(GROUP if label == ROW else label for label in space)
        x = spread(x, labels, by_group, [sizes[label] if label in labels else 1 for label in by_group])
        rows = (*stage.spec.bounds, ROW)
        group = spread(group_of_rows(bounds[0], sizes[ROW]), rows, space, [sizes[a] if a in rows else 1 for a in space])
        return jnp.broadcast_to(jnp.take_along_axis(x, group, space.index(ROW), mode="clip"), shape)

    inputs = [
        expanded(half, without(labels, (GATE,)))
        for x, labels in zip(operands, stage.operands, strict=True)
        for half in halves(x, labels)
    ]
    outputs = stage.program.run(inputs, lambda value: lax.full(shape, value, value.dtype), apply)
    return [
        finish(stage, result, jnp.stack(values, -1), (*space, GATE), bounds)
        if GATE in result.labels
        else finish(stage, result, values[0], space, bounds)
        for result, values in zip(stage.results, stage.by_result(outputs), strict=True)
    ]


def apply(step: Step, *arguments: jax.Array) -> Any:
    if step.primitive is lax.convert_element_type_p:
        return lax.convert_element_type(arguments[0], step.dtype)
    return step.primitive.bind(*arguments, **dict(step.params))


def finish(stage: Stage, result: Result, x: jax.Array, labels: Labels, bounds: Sequence[jax.Array]) -> jax.Array:
    """Makes `result` of `x`: keeps out the rows in no group, reduces the axes that it lacks, and rounds."""
    kept = result.labels
    if ROW in labels:
        live = spread(live_rows(bounds[0], x.shape[labels.index(ROW)]), (*stage.spec.bounds, ROW), labels, x.shape)
        x = jnp.where(live, x, identity_of("sum" if ROW in kept else result.reduction, x.dtype))
    if result.reduction:
        x = reduce(result.reduction, x, [axis for axis, label in enumerate(labels) if label not in kept])
    remaining = [label for label in labels if label in kept]
    return lax.convert_element_type(x, result.dtype).transpose(list(map(remaining.index, kept)))
