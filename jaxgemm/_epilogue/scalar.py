"""Evaluates an elementwise graph on scalars, whatever shapes it was traced with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.epilogue import Constant, Program, Step
from jaxgemm._core.sequences import replaced
from jaxgemm._epilogue import graph
from jaxgemm._epilogue.graph import CUSTOM_CALLS, Node

# From scalars to scalars. Unlike a `Program`, it has the derivatives that its author defined.
Function = Callable[..., Sequence[jax.Array]]

_ARITHMETIC_NAMES = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    igamma igamma_grad_a igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul mulhi ne
    neg nextafter not one_minus_square or polygamma population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh xor zeta
"""
_ARITHMETIC = frozenset(_ARITHMETIC_NAMES.split())
# These change where a value is or what it is called, and leave an element as it was.
_TRANSPARENT = frozenset({"broadcast_in_dim", "copy", "name", "pvary", "reshard", "sharding_constraint"})


def why_not_elementwise(node: Node) -> str | None:
    """The name of the operation that keeps an element of `node` from depending on one of each input."""
    if node.name in CUSTOM_CALLS:
        return _why_not_aligned(graph.ancestors(graph.opened(node.equation)[1]))
    if node.name == "bitcast_convert_type" and node.aval.ndim != node.inputs[0].aval.ndim:
        return node.name
    return None if node.name in _ARITHMETIC or node.name in _TRANSPARENT else node.name


def _why_not_aligned(nodes: Sequence[Node]) -> str | None:
    """Inside a custom call, axes are not followed, so inputs must broadcast as NumPy's do."""
    for node in nodes:
        if node.name == "broadcast_in_dim":
            axes = tuple(node.equation.params["broadcast_dimensions"])
            if axes != tuple(range(node.aval.ndim - len(axes), node.aval.ndim)):
                return node.name
        elif node.value is not None and (node.aval.shape or isinstance(node.value, jax.core.Tracer)):
            return "an array that a function with a custom derivative captures, and should take as an argument"
        elif node.equation and (why := why_not_elementwise(node)):
            return why
    return None


def avals(dtypes: Sequence[np.dtype]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]


def evaluate(nodes: Sequence[Node], known: Mapping[Node, Any]) -> list[jax.Array]:
    return graph.evaluate(nodes, known, apply)


def apply(equation: Any, *arguments: Any) -> Sequence[jax.Array]:
    name = equation.primitive.name
    if name in _TRANSPARENT:
        return arguments[:1]
    if name == "convert_element_type":  # Its other parameters describe the whole array.
        return [lax.convert_element_type(arguments[0], equation.params["new_dtype"])]
    return _custom_call(equation, arguments) if name in CUSTOM_CALLS else graph.bind(equation, *arguments)


def _custom_call(equation: Any, arguments: Sequence[Any]) -> Sequence[jax.Array]:
    """The same call on scalars. Its rule is traced at the original shapes, and evaluated on scalars too."""
    inputs, outputs = graph.opened(equation)
    varied, results = (
        [i for i, x in enumerate(xs) if jnp.issubdtype(x.aval.dtype, jnp.inexact)] for xs in (inputs, outputs)
    )

    def primal(*xs: Any) -> list[jax.Array]:
        return list(map(jnp.asarray, evaluate(outputs, dict(zip(inputs, xs, strict=True)))))

    def linearised(rule: Callable[..., Any], xs: Sequence[Any], seeds: Sequence[Any], like: Sequence[Node]) -> Any:
        def whole(*arrays: Any) -> Any:
            def call(*some: Any) -> list[Any]:
                out = graph.bind(equation, *replaced(arrays[: len(xs)], varied, some))
                return [out[i] for i in results]

            return list(rule(call, tuple(arrays[i] for i in varied), arrays[len(xs) :]))

        sources, sinks = graph.trace(whole, [node.aval for node in (*inputs, *like)])
        if why := _why_not_aligned(graph.ancestors(sinks)):
            raise ValueError(f"the custom derivative in an epilogue or activation must be elementwise, but uses {why}")
        return evaluate(sinks, dict(zip(sources, (*xs, *seeds), strict=True)))

    def push(xs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        seeds, like = [tangents[i] for i in varied], [inputs[i] for i in varied]
        found = dict(zip(results, linearised(lambda *a: jax.jvp(*a)[1], xs, seeds, like), strict=True))
        return call(*xs), [found.get(i, np.zeros((), jax.dtypes.float0)) for i in range(len(outputs))]

    def pull(xs: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        seeds, like = [cotangents[i] for i in results], [outputs[i] for i in results]
        gradients = linearised(lambda f, at, cts: jax.vjp(f, *at)[1](list(cts)), xs, seeds, like)
        return tuple(map(dict(zip(varied, gradients, strict=True)).get, range(len(xs))))

    call: Any
    if equation.primitive.name == "custom_jvp_call":
        call = jax.custom_jvp(primal)
        call.defjvp(push)
    else:
        call = jax.custom_vjp(primal)
        call.defvjp(lambda *xs: (call(*xs), xs), pull)
    return call(*arguments)


def program_of(function: Function, dtypes: Sequence[np.dtype], casts: Sequence[np.dtype | None]) -> Program:
    """Lists what `function` computes, each value once. It leaves out the `casts` that its outputs get anyway."""
    inputs, outputs = graph.trace(function, avals(dtypes))
    numbers: dict[Step | Constant, int] = {}

    def number(step: Step | Constant) -> int:
        return numbers.setdefault(step, len(inputs) + len(numbers))

    def listed(nodes: Sequence[Node], known: Mapping[Node, int]) -> list[int]:
        values = dict(known)
        for node in graph.ancestors(nodes):
            if node not in known:
                values[node] = list_node(node, [values[x] for x in node.inputs])
        return [values[node] for node in nodes]

    def list_node(node: Node, arguments: list[int]) -> int:
        dtype = np.dtype(node.aval.dtype)
        if node.equation is None:
            return number(Constant(np.asarray(node.value, dtype).tobytes(), dtype))
        if node.name in CUSTOM_CALLS:
            sources, sinks = graph.opened(node.equation)
            return listed([sinks[node.index]], dict(zip(sources, arguments, strict=True)))[0]
        is_cast = node.name == "convert_element_type"
        if node.name in (*_TRANSPARENT, "stop_gradient") or (is_cast and node.inputs[0].aval.dtype == dtype):
            return arguments[0]
        params = () if is_cast else tuple(node.equation.params.items())
        return number(Step(node.equation.primitive, params, tuple(arguments), dtype))

    def before_cast(node: Node, dtype: np.dtype | None) -> Node:
        is_cast = node.name == "convert_element_type" and dtype is not None and node.aval.dtype == dtype
        return node.inputs[0] if is_cast else node

    results = listed(list(map(before_cast, outputs, casts)), {node: i for i, node in enumerate(inputs)})
    return Program(tuple(map(np.dtype, dtypes)), tuple(numbers), tuple(results))
