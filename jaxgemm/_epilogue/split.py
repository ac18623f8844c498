"""Finds the part of a user's function that must see the product's sums.

Whatever the function computes without them, and whatever it does to a finished reduction, is
ordinary JAX and may be anything. The part in between must be elementwise.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.epilogue import Reduction
from jaxgemm._epilogue import graph, scalar
from jaxgemm._epilogue.graph import Node

# For each axis of a value, the axis of the output that it runs along, or None if its length is 1.
Axes = tuple[int | None, ...]

_REDUCTIONS: dict[str | None, Reduction] = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}


@dataclasses.dataclass(frozen=True)
class Output:
    axes: tuple[int, ...]
    dtype: np.dtype
    reduction: Reduction | None


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A function cut in three.

    Attributes:
      operands: What the first part computed, each with the output's axes that it has.
      function: From an element of each input and then of each operand, to one of each output.
      outputs: What is to be made of those elements.
      finish: From the outputs to what the user's function returns.
    """

    operands: list[tuple[jax.Array, tuple[int, ...]]]
    function: scalar.Function
    outputs: list[Output]
    finish: Callable[[Sequence[jax.Array]], Any]


def split(name: str, function: Callable[..., Any], avals: Sequence[Any]) -> Elementwise:
    """Cuts `function` of arrays that exist only element by element. The first has the output's shape."""
    inputs, returned = graph.trace(function, avals)
    leaves, tree = jax.tree.flatten(returned)
    nodes, shape = graph.ancestors(leaves), avals[0].shape
    dependent = graph.descendants(inputs, nodes)
    reductions = [x for x in nodes if x.name in _REDUCTIONS and x.inputs[0] in dependent]
    finishing = graph.descendants(reductions, nodes)
    reductions = [x for x in reductions if x.inputs[0] not in finishing]
    elementwise = dependent - finishing

    for node in (x for x in nodes if x in dependent and x.equation and x not in reductions):
        if node in elementwise:
            why = scalar.why_not_elementwise(node)
        else:
            why = None if elementwise.isdisjoint(node.inputs) else _first(reductions, node)
        if why:
            raise ValueError(
                f"{name} must be elementwise, but uses {why} on the product or a per-group operand. Only a "
                "sum, max or min that is returned, and not applied to the product again, may combine elements"
            )
        if node in elementwise and (node.aval.ndim != len(shape) or not _broadcasts(node.aval.shape, shape)):
            raise ValueError(f"{name} must keep the product's shape {shape}, but {node.name} gives {node.aval.shape}")

    # An array that ignores the product is a result too, so that it is rounded and its dead rows are zero.
    arrays = [x for x in leaves if x in elementwise or (x not in dependent and x.aval.shape == shape)]
    ends = list(dict.fromkeys(arrays + reductions))
    values = [x.inputs[0] if x in reductions else x for x in ends]
    if not ends or any(x.aval.shape != shape for x in values):
        shapes = [x.aval.shape for x in values or leaves]
        raise ValueError(f"{name} must return or reduce arrays of the product's shape {shape}, got shapes {shapes}")

    def output(node: Node) -> Output:
        reduced = node.equation.params["axes"] if node in reductions else ()
        kept = tuple(axis for axis in range(len(shape)) if axis not in reduced)
        return Output(kept, node.aval.dtype, _REDUCTIONS.get(node.name))

    def finish(results: Sequence[jax.Array]) -> Any:
        return jax.tree.unflatten(tree, map(jnp.asarray, graph.evaluate(leaves, dict(zip(ends, results, strict=True)))))

    sources, sinks = _follow_axes(values, inputs, _fusible(nodes, dependent))
    return Elementwise(_operands(sources), _as_function(inputs, sources, sinks), list(map(output, ends)), finish)


def _first(reductions: Sequence[Node], node: Node) -> str | None:
    return next(x.name for x in graph.ancestors([node]) if x in reductions)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return all(size in (1, full) for size, full in zip(shape, to, strict=True))


def _fusible(nodes: Sequence[Node], dependent: set[Node]) -> set[Node]:
    """The operations to do element by element. Done ahead, each would cost a kernel, and would see dead rows."""
    fusible, from_bits = set(), set[Node]()
    for node in (x for x in nodes if x.equation):
        # XLA takes along what follows random bits, so that a dropout mask arrives as one byte and not four.
        follows = any(x in from_bits and x.aval.shape == node.aval.shape for x in node.inputs)
        narrows = node.name == "convert_element_type" and node.inputs[0].aval.dtype.itemsize > 4
        # A custom gradient may need the operand's whole gradient, to clip it for instance.
        is_plain = node.name != "custom_vjp_call" and (_only_moves_ones(node) or not scalar.why_not_elementwise(node))
        if node in dependent or (is_plain and not follows and not narrows):
            fusible.add(node)
        elif follows or node.name == "random_bits":
            from_bits.add(node)
    return fusible


def _only_moves_ones(node: Node) -> bool:
    """Whether it adds or drops axes of length 1."""
    if node.name not in ("reshape", "squeeze") or (node.name == "reshape" and node.equation.params["dimensions"]):
        return False
    return [n for n in node.aval.shape if n != 1] == [n for n in node.inputs[0].aval.shape if n != 1]


def _follow_axes(
    values: Sequence[Node], inputs: Sequence[Node], fusible: set[Node]
) -> tuple[dict[Node, tuple[Node, Axes]], list[Node]]:
    """Copies the graph, once per way that a node lines up with the output. Also says what its sources stand for."""

    def arguments(node: Node, axes: Axes) -> list[tuple[Node, Axes]]:
        if node.name == "broadcast_in_dim":
            return [_placed(node.inputs[0], [axes[i] for i in node.equation.params["broadcast_dimensions"]])]
        if _only_moves_ones(node):
            kept = (axis for axis in axes if axis is not None)
            return [(node.inputs[0], tuple(None if size == 1 else next(kept) for size in node.inputs[0].aval.shape))]
        return [_placed(x, axes[len(axes) - x.aval.ndim :]) for x in node.inputs]

    ends = [_placed(x, range(x.aval.ndim)) for x in values]
    found, pending = dict[tuple[Node, Axes], None](), list(ends)
    while pending:
        if (use := pending.pop()) not in found:
            found[use] = None
            pending += arguments(*use) if use[0] in fusible else ()

    copies, sources = dict[tuple[Node, Axes], Node](), {}
    for node, axes in sorted(found, key=lambda use: use[0].number):
        if node in fusible and _only_moves_ones(node):
            copy = copies[arguments(node, axes)[0]]
        elif node in fusible:
            copy = Node(node.aval, node.equation, tuple(map(copies.__getitem__, arguments(node, axes))), node.index)
        elif node in inputs or node.is_constant:
            copy = node
        else:
            copy = Node(node.aval)
            sources[copy] = node, axes
        copies[node, axes] = copy
    return sources, [copies[end] for end in ends]


def _placed(node: Node, axes: Sequence[int | None]) -> tuple[Node, Axes]:
    return node, tuple(None if size == 1 else axis for size, axis in zip(node.aval.shape, axes, strict=True))


def _operands(sources: dict[Node, tuple[Node, Axes]]) -> list[tuple[jax.Array, tuple[int, ...]]]:
    arrays = [node for node, _ in sources.values() if node.name != "iota"]
    values = dict(zip(arrays, graph.evaluate(arrays, {}), strict=True))

    def operand(node: Node, axes: Axes) -> tuple[jax.Array, tuple[int, ...]]:
        if node.name == "iota":
            along = node.equation.params["dimension"]
            value, axes = lax.iota(node.aval.dtype, node.aval.shape[along]), (axes[along],)
        else:
            value = jnp.asarray(values[node])
        return lax.squeeze(value, [i for i, x in enumerate(axes) if x is None]), tuple(x for x in axes if x is not None)

    return [operand(*source) for source in sources.values()]


def _as_function(inputs: Sequence[Node], sources: Any, sinks: Sequence[Node]) -> scalar.Function:
    """Holds on to no captured array, so that it may outlive the trace."""
    arguments = [*inputs, *sources]
    return lambda *xs: scalar.evaluate(sinks, dict(zip(arguments, xs, strict=True)))
