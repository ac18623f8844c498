"""Gated linear units and two-layer perceptrons."""

from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._core.epilogue import Packing
from jaxgemm._epilogue.activations import Activation
from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import RESIDUAL_NAME, chain_labels, unpacked
from jaxgemm._ops import arguments, blocks
from jaxgemm._ops.blocks import Block, Form, Projections
from jaxgemm._planning.planner import Backend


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
    form = Form.of(activation, gate_layout, "bias", residual_name, static)
    return _run(form, arguments.as_array("x", x), Block.of(form, w_in, bias))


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
    form = Form.of(activation, gate_layout, "b_in", residual_name, static)
    return _run(form, arguments.as_array("x", x), Block.of(form, w_in, b_in, arguments.as_array("w_out", w_out), b_out))


@blocks.cached
def _run(form: Form, x: jax.Array, block: Block) -> Any:
    stages, arrays = blocks.chain(form, x, block)
    return fused(stages, *map(unpacked, [x, *arrays], chain_labels(stages)))[0]
