"""The chain of stages of a block: a first layer that may be gated, and perhaps a second."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgemm._core.epilogue import Packing
from jaxgemm._epilogue import activations
from jaxgemm._epilogue.activations import Activation
from jaxgemm._fused.stage import Arrays, Stage, unpacked, width
from jaxgemm._ops import arguments, fusing
from jaxgemm._product.options import sum_dtype
from jaxgemm._product.sharding import vary_together
from jaxgemm._product.spec import GATE, GROUP, ROW, Labels, Spec

# One array, or one for the gate and one for the up projection.
Projections = ArrayLike | Sequence[ArrayLike]


class Form(NamedTuple):
    """All about a call that is not an array."""

    activation: Activation
    gate_layout: Packing | None
    bias_name: str
    residual_name: str
    options: arguments.StaticOptions
    trans_weights: bool = False
    skips_dead_rows: bool = False  # See `Problem`.

    @classmethod
    def of(cls, activation: Any, gate_layout: Any, bias_name: str, residual_name: Any, *rest: Any) -> "Form":
        if gate_layout is not None and gate_layout not in get_args(Packing):
            raise ValueError(f"gate_layout must be None, 'halves' or 'interleaved', got {gate_layout!r}")
        return cls(activations.checked(activation), gate_layout, bias_name, fusing.checked_name(residual_name), *rest)

    def stored(self, summed: Sequence[Any], columns: Sequence[Any]) -> tuple[Any, ...]:
        """Something about a weight matrix's axes, in their order."""
        return (*columns, *summed) if self.trans_weights else (*summed, *columns)


class Block(NamedTuple):
    """The parameters. Each list has no array, one, or a gate and an up projection."""

    w_in: list[Any]
    b_in: list[Any]
    w_out: list[Any]
    b_out: list[Any]

    @classmethod
    def of(cls, form: Form, w_in: Any, b_in: Any, w_out: Any = None, b_out: Any = None) -> "Block":
        return cls(
            _one_or_two("w_in", w_in),
            [] if b_in is None else _one_or_two(form.bias_name, b_in),
            [] if w_out is None else [w_out],
            [] if b_out is None else [arguments.as_array("b_out", b_out)],
        )


def _one_or_two(name: str, given: Any) -> list[Any]:
    if not isinstance(given, tuple | list):
        return [arguments.as_array(name, given)]
    if len(given) != 2:
        raise ValueError(f"{name} must be an array or a pair (gate, up), got {len(given)} items")
    return [arguments.as_array(f"{name}[{i}]", x) for i, x in enumerate(given)]


def cached(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function(form, x, *pytrees)` JAX arrays, and traces a named activation only once.

    Inside `shard_map`, x is marked to vary over every axis that any of them does.
    """

    @functools.wraps(function)
    def on_arrays(form: Form, *trees: Any) -> Any:
        arrays = jax.tree.map(jnp.asarray, trees)
        return function(form, vary_together(jax.tree.leaves(arrays))[0], *arrays[1:])

    jitted = jax.jit(on_arrays, static_argnums=0, inline=True)
    return lambda form, *trees: (jitted if isinstance(form.activation, str) else on_arrays)(form, *trees)


def chain(form: Form, x: jax.Array, block: Block, router: jax.Array | None = None) -> tuple[list[Stage], list[Any]]:
    """Returns the stages, and the arrays that they take from the block and the activation, not yet `unpacked`.

    With a `router`'s weights, the block has a leading axis of experts, and each weight scales a ragged row.
    """
    layers, static = _Layers(form, x, router), form.options
    layers.check(block)
    out_dtype = result_dtype(form, x, block)
    hidden_dtype = _hidden_dtype(x, block.w_in[0], static) if block.w_out else out_dtype
    first, arrays = layers.first(block, hidden_dtype)
    if not block.w_out:
        return [first.stage], arrays
    second, more = layers.second(block, first.result, out_dtype)
    return [first.stage, second.stage], arrays + more


def result_dtype(form: Form, x: jax.Array, block: Block) -> np.dtype:
    dtype = fusing.result_dtype(form.options, x, block.w_in[0], *block.w_out)
    return dtype if form.options.out_dtype is not None or jnp.issubdtype(dtype, jnp.inexact) else np.dtype(jnp.float32)


class _Layer(NamedTuple):
    stage: Stage
    result: Any  # Its type.


@dataclasses.dataclass(frozen=True)
class _Layers:
    form: Form
    x: jax.Array
    router: jax.Array | None

    def check(self, block: Block) -> None:
        form, x, w, count = self.form, self.x, block.w_in[0], len(block.w_in)
        if count == 2 and form.gate_layout:
            raise ValueError(
                f"gate_layout describes one array, but w_in is a pair and gate_layout={form.gate_layout!r}"
            )
        if (w.shape, w.dtype) != (block.w_in[-1].shape, block.w_in[-1].dtype):
            came = " and ".join(f"{own.dtype}{list(own.shape)}" for own in block.w_in)
            raise ValueError(f"the two arrays of w_in must have the same shape and dtype, got {came}")
        if not x.ndim or w.ndim != 2 + len(self._groups) or x.shape[-1] != self._sizes(w)[0]:
            raise ValueError(
                f"x must be [..., K] and w_in {self._spelled('K', 'N')}, got shapes {x.shape} and {w.shape}"
            )
        experts, (_, n) = w.shape[:-2], self._sizes(w)
        if form.gate_layout and n % 2:
            raise ValueError(f"with a gate_layout, w_in must have an even number of columns, got shape {w.shape}")
        if block.b_in and [bias.shape for bias in block.b_in] != [(*experts, n)] * count:
            expected = f"{'a pair of arrays' if count == 2 else 'an array'} of shape {(*experts, n)}"
            came = " and ".join(str(bias.shape) for bias in block.b_in)
            raise ValueError(f"like a row of w_in, {form.bias_name} must be {expected}, got {came}")
        n //= 2 if form.gate_layout else 1
        for w_out in block.w_out:
            if w_out.ndim != w.ndim or w_out.shape[:-2] != experts or self._sizes(w_out)[0] != n:
                sizes = "".join(f"E = {e} and " for e in experts) + f"N = {n}"
                raise ValueError(f"w_out must be {self._spelled('N', 'H')} with {sizes}, got shape {w_out.shape}")
            if block.b_out and block.b_out[0].shape != (shape := (*experts, self._sizes(w_out)[1])):
                raise ValueError(f"b_out must have shape {shape}, got {block.b_out[0].shape}")

    def first(self, block: Block, dtype: np.dtype) -> tuple[_Layer, list[Any]]:
        form, x, k, n = self.form, jax.typeof(self.x), self.x.ndim - 1, self.x.ndim
        columns: Labels = {None: (n,), "halves": (GATE, n), "interleaved": (n, GATE)}[form.gate_layout]

        def function(sums: Sequence[jax.Array], biases: Sequence[jax.Array], scale: Sequence[jax.Array]) -> jax.Array:
            hidden = activations.activate(form.activation, *(_biased(x, biases[i : i + 1]) for i, x in enumerate(sums)))
            return _scaled(hidden, scale)

        lhs = x if self.router is None else self._like_x((self.router.size, x.shape[-1]), x.dtype)
        static = form.options._replace(out_dtype=dtype)
        return self._layer("activation", function, lhs, block.w_in, block.b_in, k, columns, static, is_scaled=True)

    def second(self, block: Block, hidden: Any, dtype: np.dtype) -> tuple[_Layer, list[Any]]:
        def function(sums: Sequence[jax.Array], biases: Sequence[jax.Array], scale: Sequence[jax.Array]) -> jax.Array:
            return _biased(sums[0], [_scaled(bias, scale) for bias in biases])

        static, n = self.form.options._replace(config=None, out_dtype=dtype), self.x.ndim
        return self._layer("b_out", function, hidden, block.w_out, block.b_out, n, (n + 1,), static, bool(block.b_out))

    def _layer(
        self,
        name: str,
        function: Callable[..., jax.Array],
        lhs: Any,
        weights: Sequence[jax.Array],
        biases: Sequence[jax.Array],
        k: int,
        columns: Labels,
        static: Any,
        is_scaled: bool,
    ) -> tuple[_Layer, list[Any]]:
        """`function` gets the sums, as many biases or none, and the router's weight if the layer `is_scaled`."""
        rows = (ROW,) if self._groups else tuple(range(lhs.ndim - 1))
        spec = Spec((*rows, k), (*self._groups, *self.form.stored([k], columns)), (*rows, *columns))
        by_column = (*self._groups, *columns)
        labelled = [(unpacked(bias, by_column), by_column) for bias in biases]
        bounds, sums = [], len(weights) * width(columns)
        if self.router is not None:
            bounds = [self._like_x((len(weights[0]) + 1,), np.dtype(np.int32))]
            by_row = self._like_x(lhs.shape[:1], sum_dtype(self.router.dtype, self.router.dtype))
            labelled += [(by_row, rows)] * is_scaled

        def of_inputs(*inputs: jax.Array) -> jax.Array:
            end = sums * (1 + bool(biases))
            return activations.saturate(function(inputs[:sums], inputs[sums:end], inputs[end:]), static.out_dtype)

        avals = Arrays([lhs, *(jax.typeof(unpacked(w, spec.rhs)) for w in weights)], [], bounds)
        stage, operands, _ = fusing.fuse(
            name, of_inputs, spec, static, avals, labelled, False, self.form.residual_name, rounds=False
        )
        if reductions := [result.reduction for result in stage.results if result.reduction]:
            raise ValueError(f"activation must be elementwise, but takes a {reductions[0]}")
        if any(ROW in labels for labels in stage.operands[len(labelled) :]):
            raise ValueError("activation must not use an array with a value per row, since the rows are reordered")
        types = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in operands]
        (result,) = stage.result_avals([*avals.factors, *types, *bounds])
        options = dataclasses.replace(stage.options, skips_dead_rows=self.form.skips_dead_rows)
        stage = dataclasses.replace(stage, options=options)
        return _Layer(stage, result), [*weights, *biases, *operands[len(labelled) :]]

    def _like_x(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """The type of an array that an expert layer makes."""
        like = jax.typeof(self.x)
        return like.update(shape=shape, dtype=dtype, sharding=like.sharding.update(spec=jax.P()))

    @property
    def _groups(self) -> Labels:
        return () if self.router is None else (GROUP,)

    def _sizes(self, w: jax.Array) -> tuple[int, ...]:
        """The lengths of the summed axis and of the other."""
        return self.form.stored(w.shape[-2:-1], w.shape[-1:])

    def _spelled(self, summed: str, columns: str) -> str:
        return f"[{', '.join((*'E' * len(self._groups), *self.form.stored(summed, columns)))}]"


def _hidden_dtype(x: jax.Array, w: jax.Array, static: arguments.StaticOptions) -> np.dtype:
    """What the operands promote to, where 8-bit ones and integers count as bfloat16, which has the range."""
    if static.precision in (lax.DotAlgorithmPreset.BF16_BF16_F32, "BF16_BF16_F32"):
        return np.dtype(jnp.bfloat16)
    wide = [own for own in (x, w) if own.dtype.itemsize > 1 and jnp.issubdtype(own.dtype, jnp.inexact)]
    return jnp.result_type(*wide or [jnp.bfloat16])


def _biased(acc: jax.Array, bias: Sequence[jax.Array]) -> jax.Array:
    """Adds `bias`, if it has an item, and makes floats of integers."""
    dtype = functools.reduce(sum_dtype, (x.dtype for x in (acc, *bias)), np.dtype(jnp.float32))
    return sum((x.astype(dtype) for x in bias), acc.astype(dtype))


def _scaled(x: jax.Array, scale: Sequence[jax.Array]) -> jax.Array:
    return math.prod((_biased(own, ()) for own in scale), start=_biased(x, ())) if scale else x
