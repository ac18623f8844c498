"""A traced function as a graph of values, which is easier to cut apart than a jaxpr."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

# Calls that only group their operations. A call with its own derivative stays whole.
_PLAIN_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")

_NUMBERS = itertools.count()


@dataclasses.dataclass(eq=False)
class Node:
    """Result `index` of `equation`, or with none, a captured `value` or an input."""

    aval: Any
    equation: Any = None
    inputs: tuple["Node", ...] = ()
    index: int = 0
    value: Any = None
    number: int = dataclasses.field(default_factory=_NUMBERS.__next__)  # Higher than those of its inputs.

    @property
    def name(self) -> str | None:
        return self.equation and self.equation.primitive.name

    @property
    def is_constant(self) -> bool:
        return isinstance(self.value, np.ndarray) and not self.aval.shape

    @property
    def is_number(self) -> bool:
        """Whether it was a Python number."""
        return self.is_constant and self.aval.weak_type


def trace(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[list[Node], Any]:
    """Returns the inputs, and the pytree of outputs."""
    # A new function object keeps JAX from reusing a trace, with what that captured.
    jaxpr, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*avals)
    inputs = [Node(aval) for aval in jaxpr.in_avals]
    return inputs, jax.tree.unflatten(jax.tree.structure(shapes), _inline(jaxpr, inputs))


def opened(equation: Any) -> tuple[list[Node], list[Node]]:
    """The inputs and outputs of what a custom call computes."""
    inputs = [Node(var.aval) for var in equation.invars]
    return inputs, _inline(equation.params["call_jaxpr"], inputs)


def _inline(closed: Any, inputs: Sequence[Node]) -> list[Node]:
    jaxpr, captured = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    nodes |= {var: Node(var.aval, value=value) for var, value in zip(jaxpr.constvars, captured, strict=True)}

    def read(var: Any) -> Node:
        aval = var.aval
        return Node(aval, value=np.asarray(var.val, aval.dtype)) if isinstance(var, Literal) else nodes[var]

    for equation in jaxpr.eqns:
        name, arguments = equation.primitive.name, tuple(map(read, equation.invars))
        if name in _PLAIN_CALLS:
            results = _inline(equation.params[_PLAIN_CALLS[name]], arguments)
        elif name.startswith("reduce_") and equation.params.get("axes") == ():  # JAX's derivatives make these.
            results = list(arguments)
        elif name == "convert_element_type" and arguments[0].is_number:  # Under x64 it is 64 bits wide until then.
            aval = equation.outvars[0].aval
            results = [Node(aval, value=np.asarray(arguments[0].value.item()).astype(aval.dtype))]
        elif equation.effects and not equation.outvars:
            raise ValueError(f"an epilogue or activation must have no side effects, but {name} has")
        else:
            results = [Node(var.aval, equation, arguments, i) for i, var in enumerate(equation.outvars)]
        nodes.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def ancestors(nodes: Iterable[Node], stop: Collection[Node] = ()) -> list[Node]:
    """`nodes` and all they are computed from, inputs first, looking no further than `stop`."""
    found, pending = set[Node](), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += () if node in stop else node.inputs
    return sorted(found, key=lambda node: node.number)


def descendants(sources: Iterable[Node], among: Sequence[Node]) -> set[Node]:
    """`sources` and what is computed from them. `among` lists inputs first."""
    found = set(sources)
    for node in among:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def bind(equation: Any, *arguments: Any) -> Sequence[Any]:
    results = equation.primitive.bind(*arguments, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def evaluate(nodes: Sequence[Node], known: Mapping[Node, Any], apply: Callable[..., Sequence[Any]] = bind) -> list[Any]:
    """Computes `nodes` from the `known` ones, with `apply(equation, *arguments)`."""
    values, calls = dict(known), dict[Any, Sequence[Any]]()
    for node in ancestors(nodes, known):
        if node in known:
            continue
        if node.equation is None:
            values[node] = node.value
            continue
        call = id(node.equation), node.inputs
        if call not in calls:
            calls[call] = apply(node.equation, *(values[x] for x in node.inputs))
        values[node] = calls[call][node.index]
    return [values[node] for node in nodes]
