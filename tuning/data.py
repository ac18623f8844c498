"""A case's random operands, and the check of a contender's results against them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tuning.cases import Case

# Rounding to bfloat16 gives about 0.01 at worst. One missing K step of 64 in 65536 gives 0.1.
MAX_ERROR = 0.03


class Operands(NamedTuple):
    x: jax.Array
    w: jax.Array
    sizes: jax.Array
    cotangent: jax.Array


def shapes(case: Case) -> Operands:
    groups = (case.groups,) if case.groups else ()
    x, w, y = (case.m, case.k), (*groups, case.k, case.n), (case.m, case.n) if case.gradients else (0,)
    types = ((x, jnp.bfloat16), (w, jnp.bfloat16), (case.group_sizes.shape, jnp.int32), (y, jnp.bfloat16))
    return Operands._make(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types)  # type: ignore[misc]


@functools.partial(jax.jit, static_argnums=0)
def generate(case: Case) -> Operands:
    """Normal values. Zeros would draw less power, and so run at a higher clock."""
    like, keys = shapes(case), jax.random.split(jax.random.key(0, impl="rbg"), 3)
    x, w, y = (jax.random.normal(k, a.shape, a.dtype) for k, a in zip(keys, like[:2] + like[3:], strict=True))
    return Operands(x, w, jnp.asarray(case.group_sizes), y)


@functools.partial(jax.jit, static_argnums=0)
def error(case: Case, operands: Operands, results: Sequence[jax.Array]) -> jax.Array:
    """The worst row's error, relative to a typical row, after multiplying by a random vector.

    That covers every element without the cost of a reference product, and uses no GEMM.
    """
    x, w, y = (a.astype(jnp.float32) for a in (operands.x, operands.w, operands.cotangent))
    w = w.reshape(-1, case.k, case.n)
    group = jnp.repeat(jnp.arange(len(w)), operands.sizes, total_repeat_length=case.m)
    u, v = (np.random.default_rng(0).standard_normal(size, np.float32) for size in (case.k, case.n))
    checks = [(v, (x * (w * v).sum(2)[group]).sum(1))]
    if case.gradients:
        checks.append((u, (y * (w * u[:, None]).sum(1)[group]).sum(1)))
        checks.append((v, jax.ops.segment_sum(x * (y * v).sum(1, keepdims=True), group, len(w))))
    errors = [
        jnp.abs((got.astype(jnp.float32) * vector).sum(-1) - want).max() / jnp.sqrt((want**2).sum() / (want != 0).sum())
        for got, (vector, want) in zip(results, checks, strict=True)
    ]
    return jnp.stack(errors).max()
