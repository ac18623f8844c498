"""Activations by name, how a gated block applies one, and the rounding that follows."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Activation = str | Callable[..., Any]

_JAX_NAMES = """
    celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log_sigmoid mish relu relu6 selu
    sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus swish tanh
"""


_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@jax.custom_jvp
def _gelu(x: jax.Array) -> jax.Array:
    """`jax.nn.gelu`, arranged as multiply-adds. After a short K, every instruction shows in the time."""
    return x * (0.5 * jnp.tanh(x * (_CUBIC * jnp.square(x) + _LINEAR)) + 0.5)


@_gelu.defjvp
def _(primals: Any, tangents: Any) -> Any:
    """10 instructions, where JAX's derivative of the above has 16."""
    (x,), (dx,) = primals, tangents
    t = jnp.tanh(x * (_CUBIC * jnp.square(x) + _LINEAR))
    slope = x * (1.5 * _CUBIC * jnp.square(x) + 0.5 * _LINEAR) * (1 - t * t) + (0.5 * t + 0.5)
    return _gelu(x), slope * dx


_BY_NAME: dict[str, Callable[..., Any]] = {name: getattr(jax.nn, name) for name in _JAX_NAMES.split()} | {
    "gelu": _gelu,
    "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False),
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
}


def keeps_integers(activation: Activation) -> bool:
    return not isinstance(activation, str) or activation in ("identity", "relu", "relu6", "hard_tanh")


def checked(activation: Any) -> Activation:
    """Returns a name where there is one, since a name cannot capture arrays and so may key a cache."""
    if activation is None:
        return "identity"
    if isinstance(activation, str):
        if activation not in _BY_NAME:
            raise ValueError(
                f"activation must be a function or one of {', '.join(sorted(_BY_NAME))}, got {activation!r}"
            )
        return activation
    if not callable(activation):
        raise TypeError(f"activation must be a name or a function, got {activation!r}")
    return next((name for name in _JAX_NAMES.split() if activation is getattr(jax.nn, name)), activation)


def activate(activation: Activation, *inputs: jax.Array) -> jax.Array:
    """`activation(x)`, or for a gate and an up projection, `activation(gate) * up` or `activation(gate, up)`."""
    function = _BY_NAME[activation] if isinstance(activation, str) else activation
    count = 1 if isinstance(activation, str) else _required_arguments(function)
    if count > len(inputs):
        expected = "one argument, or two in a gated block"
        raise TypeError(f"activation must take {expected}, got {function!r}, which needs {count}")
    out = function(*inputs[:count])
    if not isinstance(out, jax.Array) or out.shape != inputs[0].shape:
        raise ValueError(f"activation must return one array of shape {inputs[0].shape}, got {out!r}")
    return out * inputs[1] if count < len(inputs) else out


def _required_arguments(function: Callable[..., Any]) -> int:
    if isinstance(function, jnp.ufunc):
        return function.nin
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return max(sum(p.default is p.empty for p in positional), 1)


def saturate(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Converts, but keeps what is finite within the range of an integer or an 8-bit float."""
    if jnp.issubdtype(dtype, jnp.integer):
        if jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.round(x).astype(dtype)  # This conversion saturates.
        own, limits = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        return jnp.clip(x, max(own.min, limits.min), min(own.max, limits.max)).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)
    return x.astype(dtype)
