"""The expert layer of a mixture-of-experts model."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._core.epilogue import Packing
from jaxgemm._epilogue.activations import Activation, saturate
from jaxgemm._experts.layer import layer
from jaxgemm._fused.stage import RESIDUAL_NAME
from jaxgemm._ops import arguments, blocks, routing
from jaxgemm._ops.blocks import Block, Form, Projections
from jaxgemm._planning.planner import Backend
from jaxgemm._product.options import sum_dtype
from jaxgemm._product.sharding import check_local


def moe(
    x: ArrayLike,
    expert_ids: ArrayLike,
    router_weights: ArrayLike,
    w_in: Projections,
    w_out: ArrayLike,
    *,
    activation: Activation | None = "silu",
    gate_layout: Packing | None = None,
    b_in: Projections | None = None,
    b_out: ArrayLike | None = None,
    expert_offset: ArrayLike | None = None,
    trans_weights: bool = False,
    residual_name: str = RESIDUAL_NAME,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Sends each token through the `mlp` of each expert that it chose, and adds up the weighted results.

    Args:
      x: `[..., H]`.
      expert_ids: `[..., top_k]` integers. An id that is not a local expert's contributes nothing,
        costs no product, and gives its router weight a gradient of zero.
      router_weights: `[..., top_k]`.
      w_in: As in `glu`, like `activation`, `gate_layout` and `b_in`, with a leading axis of E experts.
      w_out: `[E, N, H]`.
      b_out: `[E, H]`.
      expert_offset: The id of the first local expert, an integer of shape `()` or `(1,)` that may be traced.
      trans_weights: The last two axes of `w_in` and `w_out` are exchanged, as PyTorch stores them.
      residual_name: For remat policies, the name of what a gradient saves: the routing and the pre-activation.
      precision: As in `mlp`, like `out_dtype`, `backend` and `config`.

    Returns:
      `[..., H]`.

    >>> w_in, w_out = jnp.ones((2, 1, 1)), jnp.array([[[10.0]], [[100.0]]])
    >>> ids, weights = jnp.array([[0, 1], [1, -1]]), jnp.full((2, 2), 0.5)
    >>> jaxgemm.moe(jnp.ones((2, 1)), ids, weights, w_in, w_out, activation="relu").tolist()
    [[55.0], [50.0]]
    """
    static = arguments.static_options(precision, out_dtype, backend, config)
    is_watched = jax.config.jax_debug_nans or jax.config.jax_debug_infs  # They would look at unwritten rows.
    form = Form.of(activation, gate_layout, "b_in", residual_name, static, bool(trans_weights), not is_watched)
    block = Block.of(form, w_in, b_in, arguments.as_array("w_out", w_out), b_out)
    weights = arguments.as_array("router_weights", router_weights)
    return _run(form, arguments.as_array("x", x), routing.Choices.of(expert_ids, expert_offset), weights, block)


@blocks.cached
def _run(form: Form, x: jax.Array, choices: routing.Choices, weights: jax.Array, block: Block) -> Any:
    check_local("moe", x, choices, weights, block)
    ids, shape = choices.local(), choices.ids.shape
    if x.shape[:-1] != shape[:-1] or not x.ndim:
        raise ValueError(f"x must be [..., H] and expert_ids [..., top_k], got shapes {x.shape} and {shape}")
    weights = routing.checked_weights("router_weights", weights, shape).reshape(ids.shape)
    dtype = blocks.result_dtype(form, x, block)
    if dtype.itemsize == 1 or not jnp.issubdtype(dtype, jnp.inexact):  # Only a token's sum may round and saturate.
        form = form._replace(options=form.options._replace(out_dtype=sum_dtype(x.dtype, np.dtype(jnp.float32))))
    stages, arrays = blocks.chain(form, x, block, weights)
    out = layer(stages, x.reshape(math.prod(shape[:-1]), x.shape[-1]), ids, weights, *arrays)
    return saturate(out, dtype).reshape(*shape[:-1], out.shape[1])
