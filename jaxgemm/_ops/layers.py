"""Gated linear units and two-layer perceptrons."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._core.epilogue import Packing
from jaxgemm._epilogue import activations
from jaxgemm._epilogue.activations import Activation
from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import RESIDUAL_NAME, Arrays
from jaxgemm._ops import arguments, fusing
from jaxgemm._planning.planner import Backend
from jaxgemm._product.options import sum_dtype
from jaxgemm._product.sharding import vary_together
from jaxgemm._product.spec import GATE, Labels, Spec

# One array, or one for the gate and one for the up projection.
Projections = ArrayLike | Sequence[ArrayLike]


class _Form(NamedTuple):
    """All about a call that is not an array."""

    activation: Activation
    gate_layout: Packing | None
    bias_name: str
    residual_name: str
    options: arguments.StaticOptions


def glu(
    x: ArrayLike,
    w_in: Projections,
    *,
    activation: Activation | None = "silu",
    gate_layout: Packing | None = None,
    bias: Projections | None = None,
    residual_name: str = RESIDUAL_NAME,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Computes `activation(x @ w_gate + b_gate) * (x @ w_up + b_up)` in one pass.

    Args:
      x: `[..., K]`.
      w_in: A pair `(w_gate, w_up)` of `[K, N]`, or one `[K, 2 * N]` array with a `gate_layout`.
        One `[K, N]` array with no layout gives the ungated `activation(x @ w_in + bias)`.
      activation: A name, such as `"gelu"`, or an elementwise function. One with two required
        arguments is called as `activation(gate, up)`, and its result is not multiplied again.
      gate_layout: `"halves"` has the gate first, and `"interleaved"` has it in the even columns.
      bias: Laid out like a row of `w_in`.
      residual_name: For remat policies, the name of what a gradient saves.
      precision: As in `matmul`, like `out_dtype`, `backend` and `config`.

    Returns:
      `[..., N]`.

    >>> w = jnp.array([[2.0, -1.0, 3.0, 5.0]])
    >>> jaxgemm.glu(jnp.ones((1, 1)), w, activation="relu", gate_layout="halves").tolist()
    [[6.0, 0.0]]
    """
    static = arguments.static_options(precision, out_dtype, backend, config)
    return _call(x, w_in, bias, [], _form(activation, gate_layout, "bias", residual_name, static))


def mlp(
    x: ArrayLike,
    w_in: Projections,
    w_out: ArrayLike,
    *,
    activation: Activation | None = "silu",
    gate_layout: Packing | None = None,
    b_in: Projections | None = None,
    b_out: ArrayLike | None = None,
    residual_name: str = RESIDUAL_NAME,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Computes `glu(x, w_in, bias=b_in) @ w_out + b_out`.

    In the backward pass, the activation's derivative and the gradient of `b_in` are the epilogue
    of the product with `w_out`, which two separate calls cannot arrange.

    Args:
      x: As in `glu`, like `w_in`, `b_in` and the keywords. `config` is for the first product.
      w_out: `[N, H]`.
      b_out: `[H]`.

    Returns:
      `[..., H]`.

    >>> jaxgemm.mlp(jnp.ones((5, 2)), jnp.ones((2, 8)), jnp.ones((8, 3)), activation="gelu").shape
    (5, 3)
    """
    static = arguments.static_options(precision, out_dtype, backend, config)
    last = [arguments.as_array("w_out", w_out), *([] if b_out is None else [arguments.as_array("b_out", b_out)])]
    return _call(x, w_in, b_in, last, _form(activation, gate_layout, "b_in", residual_name, static))


def _form(activation: Any, gate_layout: Any, bias_name: str, residual_name: Any, static: Any) -> _Form:
    if gate_layout is not None and gate_layout not in get_args(Packing):
        raise ValueError(f"gate_layout must be None, 'halves' or 'interleaved', got {gate_layout!r}")
    return _Form(activations.checked(activation), gate_layout, bias_name, fusing.checked_name(residual_name), static)


def _call(x: Any, w_in: Any, bias: Any, last: list[Any], form: _Form) -> Any:
    biases = [] if bias is None else _one_or_two(form.bias_name, bias)
    run = _cached_layers if isinstance(form.activation, str) else _layers
    return run((arguments.as_array("x", x), _one_or_two("w_in", w_in), biases, last), form)


def _one_or_two(name: str, given: Any) -> list[Any]:
    if not isinstance(given, tuple | list):
        return [arguments.as_array(name, given)]
    if len(given) != 2:
        raise ValueError(f"{name} must be an array or a pair (gate, up), got {len(given)} items")
    return [arguments.as_array(f"{name}[{i}]", x) for i, x in enumerate(given)]


def _layers(arrays: Any, form: _Form) -> Any:
    leaves, tree = jax.tree.flatten(arrays)
    x, weights, biases, last = jax.tree.unflatten(tree, vary_together(list(map(jnp.asarray, leaves))))
    _check(x, weights, biases, form)
    static = form.options
    out_dtype = fusing.result_dtype(static, x, weights[0], *last[:1])
    if static.out_dtype is None and not jnp.issubdtype(out_dtype, jnp.inexact):
        out_dtype = np.dtype(jnp.float32)
    first, factors = _first_layer(x, weights, biases, form, _hidden_dtype(x, weights[0], static) if last else out_dtype)
    if not last:
        return first.run(factors)

    (hidden,) = first.stage.result_avals([jax.typeof(array) for array in (*factors, *first.operands)])
    w_out, *b_out = last
    if w_out.ndim != 2 or len(w_out) != hidden.shape[-1]:
        raise ValueError(f"w_out must be [N, H] with N = {hidden.shape[-1]}, got shape {w_out.shape}")
    if b_out and b_out[0].shape != w_out.shape[1:]:
        raise ValueError(f"b_out must have shape {w_out.shape[1:]}, got {b_out[0].shape}")
    *rows, n = first.stage.space
    spec = Spec((*rows, n), (n, n + 1), (*rows, n + 1))
    second = fusing.fuse(
        "b_out",
        lambda acc, *bias: activations.saturate(_biased(acc, bias), out_dtype),
        spec,
        static._replace(config=None, out_dtype=out_dtype),
        Arrays([hidden, jax.typeof(w_out)], [], []),
        [(bias, spec.out[-1:]) for bias in b_out],
        residual_name=form.residual_name,
        rounds=False,
    )
    return fused([first.stage, second.stage], *factors, *first.operands, w_out, *second.operands)[0]


_cached_layers = jax.jit(_layers, static_argnums=1, inline=True)


def _hidden_dtype(x: jax.Array, w: jax.Array, static: arguments.StaticOptions) -> np.dtype:
    """What the operands promote to, where 8-bit ones and integers count as bfloat16, which has the range."""
    if static.precision in (lax.DotAlgorithmPreset.BF16_BF16_F32, "BF16_BF16_F32"):
        return np.dtype(jnp.bfloat16)
    wide = [own for own in (x, w) if own.dtype.itemsize > 1 and jnp.issubdtype(own.dtype, jnp.inexact)]
    return jnp.result_type(*wide or [jnp.bfloat16])


def _check(x: jax.Array, weights: Sequence[jax.Array], biases: Sequence[jax.Array], form: _Form) -> None:
    w = weights[0]
    if len(weights) == 2 and form.gate_layout:
        raise ValueError(f"gate_layout describes one array, but w_in is a pair and gate_layout={form.gate_layout!r}")
    if (w.shape, w.dtype) != (weights[-1].shape, weights[-1].dtype):
        came = " and ".join(f"{own.dtype}{list(own.shape)}" for own in weights)
        raise ValueError(f"the two arrays of w_in must have the same shape and dtype, got {came}")
    if not x.ndim or w.ndim != 2 or x.shape[-1] != len(w):
        raise ValueError(f"x must be [..., K] and w_in [K, N], got shapes {x.shape} and {w.shape}")
    if form.gate_layout and w.shape[1] % 2:
        raise ValueError(f"with a gate_layout, w_in must have an even number of columns, got shape {w.shape}")
    if biases and [bias.shape for bias in biases] != [w.shape[1:]] * len(weights):
        expected = (
            f"a pair of arrays of shape {w.shape[1:]}" if len(weights) == 2 else f"an array of shape {w.shape[1:]}"
        )
        came = " and ".join(str(bias.shape) for bias in biases)
        raise ValueError(f"like a row of w_in, {form.bias_name} must be {expected}, got {came}")


def _first_layer(
    x: jax.Array, weights: Sequence[jax.Array], biases: Sequence[jax.Array], form: _Form, dtype: np.dtype
) -> tuple[fusing.Fusion, list[jax.Array]]:
    *rows, k, n = range(x.ndim + 1)
    columns: Labels = {None: (n,), "halves": (GATE, n), "interleaved": (n, GATE)}[form.gate_layout]

    def unpacked(array: jax.Array) -> jax.Array:
        if not form.gate_layout:
            return array
        return array.reshape(*array.shape[:-1], *(2 if label == GATE else array.shape[-1] // 2 for label in columns))

    def function(*inputs: jax.Array) -> jax.Array:
        count = len(inputs) // 2 if biases else len(inputs)
        sums = [_biased(acc, inputs[count + i : count + i + 1]) for i, acc in enumerate(inputs[:count])]
        return activations.saturate(activations.activate(form.activation, *sums), dtype)

    factors = [x, *map(unpacked, weights)]
    spec, avals = Spec((*rows, k), (k, *columns), (*rows, *columns)), Arrays(list(map(jax.typeof, factors)), [], [])
    labelled = [(unpacked(bias), columns) for bias in biases]
    static = form.options._replace(out_dtype=dtype)
    fusion = fusing.fuse("activation", function, spec, static, avals, labelled, False, form.residual_name, rounds=False)
    if reductions := [result.reduction for result in fusion.stage.results if result.reduction]:
        raise ValueError(f"activation must be elementwise, but takes a {reductions[0]}")
    return fusion, factors


def _biased(acc: jax.Array, bias: Sequence[jax.Array]) -> jax.Array:
    """Adds `bias`, if it has an item, and makes floats of integers."""
    dtype = functools.reduce(sum_dtype, (x.dtype for x in (acc, *bias)), np.dtype(jnp.float32))
    return sum((x.astype(dtype) for x in bias), acc.astype(dtype))
