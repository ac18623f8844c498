"""Evaluates an epilogue's program on a chunk of a tile, in registers.

Every value is held in 32 bits, or as a boolean, and is rounded to its own dtype after each step.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic
from jaxgemm._backends.hopper.instructions import LIBRARY, wide_dtype
from jaxgemm._core.epilogue import Epilogue, Step
from jaxgemm._core.integers import select

# log2(erfc(x)) / x, highest power first, fitted on [0, 10]. The relative error of erfc is 8e-5 up
# to 2.5 and 5e-4 up to 4, where erfc is 2e-8. It falls without bound, so x needs no limit.
_ERFC = (-9.7526852e-06, 3.0994975e-04, -4.1046583e-03, 3.0501376e-02, -0.14728813, -0.92060351, -1.6272582)

# The least magnitude that rounds past the largest finite value, and the bits of what it becomes.
_OVERFLOW = {
    np.dtype(jnp.float8_e4m3fn): (np.nextafter(np.float32(464), np.float32(480)), 0x7F),
    np.dtype(jnp.float8_e5m2): (np.float32(61440), 0x7C),
}


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    epilogue: Epilogue
    shape: tuple[int, int]
    interpreted: bool

    def run(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        program = self.epilogue.program
        inputs = [_convert(widen(x), wide_dtype(dtype)) for x, dtype in zip(inputs, program.inputs, strict=True)]
        return program.run(inputs, lambda value: self.fill(value.astype(wide_dtype(value.dtype))), self._apply)

    def fill(self, scalar: Any) -> jax.Array:
        if scalar.dtype.kind == "b":
            return self.fill(np.int32(scalar)) != 0
        return plgpu.layout_cast(lax.broadcast(scalar, self.shape), plgpu.Layout.WGMMA)

    def _apply(self, step: Step, *xs: jax.Array) -> jax.Array:
        if step.primitive.name == "convert_element_type":
            return widen(narrow(xs[0], step.dtype))
        return widen(narrow(self._compute(step, *xs), step.dtype))

    def _compute(self, step: Step, *xs: jax.Array) -> jax.Array:
        name, x, approximate = step.primitive.name, xs[0], self.epilogue.approximate
        match name:
            case "add_any":
                return x + xs[1]
            case "div":
                return self._instruction("div.full.f32", lax.div, *xs)
            case "erfc" if approximate:
                tail = self._exp2(jnp.abs(x) * _polynomial(_ERFC, jnp.abs(x)))
                return jnp.where(x < 0, 2 - tail, tail)
            case "exp":
                return self._exp2(x * math.log2(math.e))
            case "exp2":
                return self._exp2(x)
            case "integer_pow":
                power = dict(step.params)["y"]
                one = self.fill(np.ones((), x.dtype))
                size = lax.integer_pow(x, abs(power)) if abs(power) > 1 else x if power else one
                return self._instruction("div.full.f32", lax.div, one, size) if power < 0 else size
            case "is_finite":
                return jnp.abs(x) < np.inf
            case "logistic":
                return self._instruction("rcp.approx.ftz.f32", lax.reciprocal, 1 + self._exp2(x * -math.log2(math.e)))
            case "sign":
                return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))
            case "tanh" if approximate:
                return self._instruction("tanh.approx.f32", lax.tanh, x)
        if name in LIBRARY and not self.interpreted:
            return mosaic.library_function(LIBRARY[name], *(_convert(x, np.dtype(jnp.float32)) for x in xs))
        return step.primitive.bind(*xs, **dict(step.params))

    def _exp2(self, x: jax.Array) -> jax.Array:
        return self._instruction("ex2.approx.ftz.f32", lambda x: lax.pow(np.float32(2), x), x)

    def _instruction(self, name: str, meaning: Any, *xs: jax.Array) -> jax.Array:
        return meaning(*xs) if self.interpreted else mosaic.instruction(name, *xs)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    *higher, last = coefficients
    return _polynomial(higher, x) * x + last if higher else last


def widen(x: jax.Array) -> jax.Array:
    return x.astype(wide_dtype(x.dtype))


def narrow(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Converts a wide value as XLA would."""
    if jnp.issubdtype(dtype, jnp.integer) and x.dtype == jnp.float32 and dtype.itemsize < 4:
        x = jnp.clip(x, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    x = _convert(x, wide_dtype(dtype))
    if dtype not in _OVERFLOW:
        return x.astype(dtype)
    # The hardware saturates. Setting bits turns its largest value into NaN or infinity.
    limit, special = _OVERFLOW[dtype]
    bits = lax.bitcast_convert_type(x.astype(dtype), jnp.uint8).astype(jnp.int32)
    bits = jnp.where(jnp.abs(x) >= limit, bits & 0x80 | special, bits)
    return lax.bitcast_convert_type(bits.astype(jnp.uint8), dtype)


def _convert(x: jax.Array, wide: np.dtype) -> jax.Array:
    if x.dtype == wide:
        return x
    if x.dtype.kind == "b":  # For a cast from bool, Mosaic starts ptxas to ask its version.
        return jnp.where(x, np.float32(1), np.float32(0)) if wide.kind == "f" else select(x, 1, 0).astype(wide)
    return x != 0 if wide.kind == "b" else x.astype(wide)


def pack(low: jax.Array, high: jax.Array) -> jax.Array:
    """Two 16-bit values as one word."""
    low, high = (mosaic.with_bits(x, jnp.uint16).astype(jnp.uint32) for x in (low, high))
    return low | high << 16


def unpack(words: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    return [mosaic.with_bits(half.astype(jnp.uint16), dtype) for half in (words, words >> 16)]
