"""A stage's backward pass: one elementwise pass for all cotangents, and then the products."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.epilogue import Reduction
from jaxgemm._core.gathered import Gathered
from jaxgemm._epilogue import scalar
from jaxgemm._epilogue.derivative import Derivative
from jaxgemm._epilogue.graph import Node
from jaxgemm._fused import gathered
from jaxgemm._fused.forward import Forward, Residuals
from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import Arrays, Result, Stage
from jaxgemm._fused.summed import summed
from jaxgemm._planning.planner import Backend
from jaxgemm._product.layout import spread
from jaxgemm._product.options import Options, sum_dtype
from jaxgemm._product.primitive import product, transposed
from jaxgemm._product.spec import GATE, GROUP, ROW, Labels, Spec, within


class Pending(NamedTuple):
    """A gradient that is still a product, so that the derivative of the stage before can be its epilogue."""

    spec: Spec
    options: Options
    arrays: Sequence[Any]  # A factor may be `Gathered`, and an lhs that was not saved is None.

    @property
    def dtype(self) -> np.dtype:
        return sum_dtype(self.arrays[0].dtype, self.arrays[1].dtype)

    def with_lhs(self, rebuilt: jax.Array | None) -> "Pending":
        return self._replace(arrays=[rebuilt, *self.arrays[1:]]) if self.arrays[0] is None else self

    def force(self) -> jax.Array:
        if any(isinstance(x, Gathered) for x in self.arrays):
            return self.then(lambda x: [x], [], [Result(self.spec.out, self.options.out_dtype)])[0]
        return product(self.spec, self.options, *self.arrays)

    def then(self, function: scalar.Function, operands: Sequence[Any], results: Sequence[Result], **fields: Any) -> Any:
        """Runs it with an epilogue. Each operand comes with its labels, and may be overwritten."""
        bare = Stage.bare(
            self.spec, dataclasses.replace(self.options, out_dtype=self.dtype), in_place="temporary", **fields
        )
        stage = bare.computing(function, [(labels, x.dtype) for x, labels in operands], results)
        return gathered.run(stage, *self.arrays[:2], *(x for x, _ in operands), *self.arrays[2:])


Gradient = jax.Array | Gathered | Pending | None  # None is zero.


class _Source(NamedTuple):
    """An array that the elementwise pass reads, and the nodes of the derivative that it supplies."""

    array: Any
    labels: Labels
    nodes: Sequence[Node | None]


def pull(forward: Forward, residuals: Residuals, cotangents: Sequence[Gradient]) -> tuple[list[Gradient], Any]:
    """The gradient of each of a stage's arrays, and its result if it rebuilds that.

    Only a lone cotangent may be pending.
    """
    arrays, products = residuals.arrays, forward.stage.products
    cotangents = [None if ct is None else _per_element(forward, arrays, i, ct) for i, ct in enumerate(cotangents)]
    *gradients, rebuilt = _through_epilogue(forward, residuals, cotangents)
    for i, gradient in enumerate(gradients):
        if gradient is not None and _is_per_group(forward.stage, i):
            gradients[i] = _sum_groups(forward, arrays, i, gradient)
    factors = _through_products(forward, arrays, gradients[:products]) if products else []
    return [*factors, *gradients[products:], *[None] * len(arrays.bounds)], rebuilt


def _per_element(forward: Forward, arrays: Arrays, index: int, cotangent: Any) -> Gradient:
    """Turns the cotangent of a reduction into that of the elements which it combines."""
    stage, result = forward.stage, forward.stage.results[index]
    if not result.reduction:
        return cotangent
    if result.reduction == "sum":
        full = stage.aval(forward.avals.flat, _unreduced(stage, result), result.dtype)
        sharding = full.sharding if full.sharding.mesh.explicit_axes else None
        return spread(cotangent, result.labels, _unreduced(stage, result), full.shape, sharding)

    # Only the unrounded elements can say which of them won, so they are computed again.
    elements = Result(stage.space, result.dtype)
    (y,) = fused([stage.returning([elements], stage.by_result(range(len(stage.program.outputs)))[index])], *arrays.flat)

    def step(function: Callable[..., Any], to: Result, *reduced: jax.Array) -> jax.Array:
        operands = [(y, stage.space), *((x, result.labels) for x in reduced)]
        return _elementwise(stage, arrays, lambda *xs: [function(*xs)], operands, [to])[0]

    best = step(lambda y: y, result)
    ties = step(
        lambda y, best: (y == best).astype(np.float32), Result(result.labels, np.dtype(np.float32), "sum"), best
    )
    return step(lambda y, best, ties, ct: jnp.where(y == best, ct / ties, 0), elements, best, ties, cotangent)


def _unreduced(stage: Stage, result: Result) -> Labels:
    if GATE not in result.labels:
        return stage.space
    return (*stage.space, GATE) if result.labels[-1] == GATE else (*stage.space[:-1], GATE, stage.space[-1])


def _elementwise(
    stage: Stage, arrays: Arrays, function: scalar.Function, operands: Sequence[Any], results: Sequence[Result]
) -> list[jax.Array]:
    """Like `Pending.then`, but with no product, over the same axes and groups as `stage`."""
    alone = stage.without_products.computing(function, [(labels, x.dtype) for x, labels in operands], results)
    return gathered.run(alone, *(x for x, _ in operands), *stage.row_bounds(arrays))


def _through_epilogue(forward: Forward, residuals: Residuals, cotangents: Sequence[Any]) -> list[Any]:
    """The gradient of each product and each operand, and last the rebuilt result."""
    stage, d = forward.stage, forward.derivative([None if ct is None else ct.dtype for ct in cotangents])
    seeds = stage.by_result(list(map(d.cotangents.get, range(len(stage.program.outputs)))))
    sources = [
        _Source(ct, _unreduced(stage, result), nodes)
        for ct, result, nodes in zip(cotangents, stage.results, seeds, strict=True)
        if ct is not None
    ]
    ends = stage.by_input([_uncast(d.gradients.get(i)) for i in range(len(d.inputs))])  # Rounded after any sum.
    results = {i: _gradient_result(forward, i) for i, nodes in enumerate(ends) if any(nodes)}

    # A product keeps out dead rows by itself, so it can take a cotangent that only passes through.
    gradients = {
        i: x
        for i, result in results.items()
        for x, labels, nodes in sources
        if (i < stage.products or _is_per_group(stage, i)) and not isinstance(x, Pending)
        if (labels, x.dtype, nodes) == (result.labels, result.dtype, ends[i])
    }
    results = {i: result for i, result in results.items() if i not in gradients}
    if d.values and cotangents[0] is not None:
        results[len(ends)] = stage.results[0]
    ends.append(list(map(_uncast, d.values)))
    if results:
        sources += _read_residuals(forward, residuals, d)
        function = functools.partial(_evaluate, [node for i in results for node in ends[i]], [x.nodes for x in sources])
        operands, wanted = [(x.array, x.labels) for x in sources], list(results.values())
        if isinstance(cotangents[0], Pending):
            outputs = cotangents[0].then(function, operands[1:], wanted, approximate=stage.approximate)
        else:
            outputs = _elementwise(stage, residuals.arrays, function, operands, wanted)
        gradients.update(zip(results, outputs, strict=True))
    return list(map(gradients.get, range(len(ends))))


def _read_residuals(forward: Forward, residuals: Residuals, d: Derivative) -> list[_Source]:
    stage, saved = forward.stage, forward.saved_nodes(d)
    sources = [
        _Source(x, own.result.labels, list(map(saved.get, own.steps)))
        for x, own in zip(residuals.stand_ins, forward.stand_ins, strict=True)
    ]
    sources += map(_Source, residuals.arrays.operands, stage.operands, stage.by_input(d.inputs)[stage.products :])
    read = d.reads(saved.values())
    return [source for source in sources if not read.isdisjoint(source.nodes)]


def _evaluate(ends: Sequence[Node | None], supplied: Sequence[Sequence[Node | None]], *xs: Any) -> list[jax.Array]:
    """One half of a packed array may have no node: it is then not read, or is zero."""
    pairs = zip((node for nodes in supplied for node in nodes), xs, strict=True)
    known = {node: lax.convert_element_type(x, node.aval.dtype) for node, x in pairs if node}
    values = iter(scalar.evaluate([node for node in ends if node], known))
    return [next(values) if node else jnp.zeros((), jnp.float32) for node in ends]


def _uncast(node: Node | None) -> Node | None:
    return node.inputs[0] if node and node.name == "convert_element_type" else node


def _is_per_group(stage: Stage, index: int) -> bool:
    return GROUP in stage.inputs[index] and GROUP not in stage.space


def _gradient_result(forward: Forward, index: int) -> Result:
    """What the elementwise pass makes for an input. For a per-group operand that is one value per row."""
    stage, labels = forward.stage, forward.stage.inputs[index]
    if index < stage.products:
        return Result(labels, forward.narrow)
    dtype, is_per_group = forward.avals.operands[index - stage.products].dtype, _is_per_group(stage, index)
    if is_per_group:
        labels = within(stage.spec.out if GATE in labels else stage.space, (*labels, *stage.spec.bounds, ROW))
    reduction: Reduction | None = None if set(labels) >= set(stage.space) else "sum"
    if is_per_group:
        dtype = forward.narrow if forward.narrow.itemsize == 2 and not reduction else sum_dtype(dtype, dtype)
    return Result(labels, dtype, reduction)


def _sum_groups(forward: Forward, arrays: Arrays, index: int, by_row: jax.Array) -> jax.Array:
    """A product with ones adds up each group in a fixed order, unlike a scatter."""
    stage, labels = forward.stage, _gradient_result(forward, index).labels
    spec = Spec((*stage.spec.bounds, ROW), labels, stage.inputs[index], stage.spec.bounds)
    ones = jnp.ones([by_row.shape[labels.index(label)] for label in spec.lhs], by_row.dtype)
    backend: Backend | None = "xla" if stage.options.backend == "xla" else None
    dtype = forward.avals.operands[index - stage.products].dtype
    options = Options(dtype, lax.Precision.HIGHEST, backend, None, stage.options.interpret)
    return product(_without_gate(spec), options, ones, by_row, *arrays.bounds)


def _without_gate(spec: Spec) -> Spec:
    """To a backward product it is any other axis."""
    return spec.renamed({GATE: spec.unused_label})


def _through_products(forward: Forward, arrays: Arrays, cotangents: Sequence[Any]) -> list[Gradient]:
    stage = forward.stage
    spec = _without_gate(stage.spec)

    def term(index: int, which: int) -> Pending | None:
        """For operand `index` of product `which`."""
        if cotangents[which] is None or not forward.wanted.product(which)[index]:
            return None
        operands, dtypes = arrays.product(which), [x.dtype for x in forward.avals.product(which)]
        operands[index] = cotangents[which]
        return Pending(*transposed(spec, stage.options, index, dtypes, cotangents[which].dtype), operands)

    lhs: Gradient
    match [own for which in range(stage.products) if (own := term(0, which))]:
        case [first, second]:
            lhs = summed(first.spec, first.options, first.arrays, second.arrays)
        case terms:
            lhs = terms[0] if terms else None
    return [lhs, *(term(1, which) for which in range(stage.products))]
