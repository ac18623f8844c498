"""The derivative of a function of one element, and what it needs to know of the forward pass."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.sequences import replaced
from jaxgemm._epilogue import graph, scalar
from jaxgemm._epilogue.graph import CUSTOM_CALLS, Node

# Rounding the result of one of these loses no more than rounding its input would.
_LINEAR = frozenset({"add", "sub", "mul", "div", "neg", "select_n", "convert_element_type"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


@dataclasses.dataclass(frozen=True)
class Derivative:
    """A graph from a function's inputs, and the cotangents of some outputs, to some gradients."""

    inputs: list[Node]
    cotangents: dict[int, Node]  # By output.
    gradients: dict[int, Node]  # By input. One that is always zero is left out.
    values: list[Node]  # The function's first outputs, if they are to be computed again.

    @classmethod
    def of(
        cls,
        function: scalar.Function,
        dtypes: Sequence[np.dtype],
        wanted: Sequence[int],
        given: dict[int, np.dtype],
        values: int,
    ) -> "Derivative":
        """Differentiates with respect to the `wanted` inputs, given cotangents of these outputs and dtypes."""
        sources, sinks = graph.trace(function, scalar.avals(dtypes))

        def pull(*arguments: Any) -> Any:
            def chosen(*some: Any) -> Any:
                known = dict(zip(sources, replaced(arguments[: len(dtypes)], wanted, some), strict=True))
                outputs = list(map(jnp.asarray, scalar.evaluate(list(map(_unrounded, sinks)), known)))
                return [outputs[i] for i in given], list(outputs[:values])

            outputs, transposed, again = jax.vjp(chosen, *(arguments[i] for i in wanted), has_aux=True)
            seeds = [ct.astype(y.dtype) for ct, y in zip(arguments[len(dtypes) :], outputs, strict=True)]
            return transposed(seeds), again

        inputs, (gradients, again) = graph.trace(pull, scalar.avals([*dtypes, *given.values()]))
        cotangents = dict(zip(given, inputs[len(dtypes) :], strict=True))
        live = graph.descendants(cotangents.values(), graph.ancestors(gradients))
        by_input = {i: x for i, x in zip(wanted, gradients, strict=True) if x in live}
        return cls(inputs[: len(dtypes)], cotangents, by_input, again)

    def reads(self, saved: Collection[Node]) -> set[Node]:
        """The values that it looks at, when `saved` need not be computed."""
        return set(graph.ancestors(self._ends, saved))

    def funnel(self, index: int, sums: int) -> list[Node]:
        """The run of cheap steps that are the only use of input `index`, one of the first `sums`.

        Its end is the value to save: the pre-activation of a GELU, or the mask of a ReLU. It is
        empty if the input is never read.
        """
        return _funnel(self.inputs[index], self._ends, [*self.inputs[:sums], *self.cotangents.values()])

    @property
    def _ends(self) -> list[Node]:
        return [*self.gradients.values(), *self.values]


def funnel(function: scalar.Function, dtypes: Sequence[np.dtype], index: int, sums: int) -> tuple[int, bool]:
    """The length of that run in the function itself, and whether its end is an output."""
    inputs, outputs = graph.trace(function, scalar.avals(dtypes))
    run = _funnel(inputs[index], outputs, inputs[:sums])
    return len(run), bool(run) and run[-1] in outputs


def _funnel(start: Node, outputs: Collection[Node], varying: Sequence[Node]) -> list[Node]:
    nodes = graph.ancestors(outputs)
    others = graph.descendants((x for x in varying if x is not start), nodes)
    run = [start] if start in nodes else []
    while run and run[-1] not in outputs:
        users = [node for node in nodes for x in node.inputs if x is run[-1]]
        if len(users) != 1 or users[0] in others or not _is_cheap(users[0]):
            break
        run += users
    return run


def _unrounded(node: Node) -> Node:
    """A cotangent that is still in float32 need not be rounded just because its output was."""
    is_rounding = node.name == "convert_element_type" and node.inputs[0].aval.dtype == np.float32
    return node.inputs[0] if is_rounding and jnp.issubdtype(node.aval.dtype, jnp.floating) else node


def _is_cheap(node: Node) -> bool:
    if node.name in CUSTOM_CALLS:
        return all(_is_cheap(x) for x in graph.ancestors(graph.opened(node.equation)[1]) if x.equation)
    return node.name in _LINEAR or node.name in _COMPARISONS
