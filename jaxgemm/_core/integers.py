"""Index arithmetic that reads the same on Python ints, on arrays and inside a kernel.

Whatever is divided is non-negative. That allows truncating division, which unlike `//` costs a
kernel no sign correction, and constants fold while tracing.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

# A Python int or an int32 array. Which one is the caller's business.
Int = Any


def div(a: Int, b: Int) -> Int:
    if isinstance(b, int) and (b == 1 or isinstance(a, int)):
        return a // b if b > 1 else a
    if isinstance(b, int) and b.bit_count() == 1:
        return lax.shift_right_logical(jnp.int32(a), jnp.int32(b.bit_length() - 1))
    return lax.div(jnp.int32(a), jnp.int32(b))


def rem(a: Int, b: Int) -> Int:
    if isinstance(b, int) and (b == 1 or isinstance(a, int)):
        return a % b if b > 1 else 0
    if isinstance(b, int) and b.bit_count() == 1:
        return a & (b - 1)
    return lax.rem(jnp.int32(a), jnp.int32(b))


def cdiv(a: Int, b: Int) -> Int:
    return div(a + (b - 1), b)


def maximum(a: Int, b: Int) -> Int:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else jnp.maximum(a, b)


def minimum(a: Int, b: Int) -> Int:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else jnp.minimum(a, b)


def select(condition: Any, a: Int, b: Int) -> Int:
    """`jnp.where`, which in a kernel is unsigned if `a` is a scalar. Only a conversion restores the sign."""
    a, b = (jnp.int32(x).astype(jnp.uint32) for x in (a, b))
    return jnp.where(condition, a, b).astype(jnp.int32)
