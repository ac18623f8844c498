"""The copies that XLA makes of operands which the kernel cannot read as they are."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxgemm._backends.hopper.traits import F32, PANEL_BYTES, SLAB, block_k, is_addressable, is_tf32, operand_dtype
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Problem
from jaxgemm._schedules.groups import group_of_rows

Factors = tuple[Problem, jax.Array, Sequence[jax.Array], Sequence[jax.Array]]


def factors(p: Problem, lhs: jax.Array, rhs: Sequence[jax.Array], bounds: Sequence[jax.Array]) -> Factors:
    """Returns stacks of matrices that TMA can address, and the problem that says how they are laid out.

    A gated rhs is then one array with its columns in the kernel's order, or else two, which may be the same.
    """
    lhs, *rhs = (x.reshape(-1, *x.shape[-2:]).astype(operand_dtype(p)) for x in (lhs, *rhs))
    if p.epilogue and p.epilogue.gated and p.epilogue.packing != "interleaved":
        if p.trans_rhs or (is_addressable(p.out_n, lhs.dtype) and not is_tf32(p)):
            rhs = [rhs[0], rhs[-1]]
        else:
            rhs = [_alternated(rhs if len(rhs) == 2 else jnp.split(rhs[0], 2, axis=2))]
    if is_tf32(p) and p.structure == "ragged_k" and not p.run:  # Runs are whole steps already.
        p, lhs, rhs, bounds = _with_whole_steps(p, lhs, rhs, bounds)
    rhs = [readable(x, x.dtype, k_minor=p.trans_rhs) for x in rhs]
    return as_read(p), readable(lhs, lhs.dtype, k_minor=not p.trans_lhs), rhs, bounds


def readable(x: jax.Array, dtype: np.dtype, *, k_minor: bool) -> jax.Array:
    """wgmma reads 32-bit operands only with K as their minor axis."""
    return with_aligned_rows(x.astype(dtype) if k_minor or dtype != F32 else _transposed(x.astype(dtype)))


def as_read(p: Problem) -> Problem:
    return dataclasses.replace(p, trans_lhs=False, trans_rhs=True) if is_tf32(p) else p


def with_aligned_rows(x: jax.Array) -> jax.Array:
    # A copy that is made anyway may as well align the rows to whole cache lines.
    more = 0 if is_addressable(x.shape[-1], x.dtype) else -x.shape[-1] % (PANEL_BYTES // x.dtype.itemsize)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)]) if more else x


def _alternated(pair: Sequence[jax.Array]) -> jax.Array:
    stack, k, n = pair[0].shape
    panels = [jnp.pad(x, ((0, 0), (0, 0), (0, -n % SLAB))).reshape(stack, k, -1, SLAB) for x in pair]
    return jnp.stack(panels, -2).reshape(stack, k, -1)


def _transposed(x: jax.Array) -> jax.Array:
    """It rounds to tf32 on the way, where the tensor cores would truncate."""
    return lax.reduce_precision(x, 8, 10).mT


def _with_whole_steps(p: Problem, lhs: jax.Array, rhs: Sequence[jax.Array], bounds: Sequence[jax.Array]) -> Factors:
    """Pads each group of a ragged K with zeros, since TMA cannot start or stop anywhere along a minor axis."""
    (old,), step = bounds, block_k(p)
    rows = (p.k // step + min(p.groups, p.k)) * step
    new = jnp.pad(jnp.cumsum(cdiv(jnp.diff(old), step) * step, axis=1), ((0, 0), (1, 0)))
    group = group_of_rows(new, rows)
    start, end, moved = (
        jnp.take_along_axis(*pair, 1, mode="clip") for pair in ((old, group), (old, group + 1), (new, group))
    )
    source = start + jnp.arange(rows) - moved
    source = jnp.where(source < end, source, p.k)
    lhs, *rhs = (jnp.take_along_axis(x, source[: len(x), :, None], 1, mode="fill", fill_value=0) for x in (lhs, *rhs))
    # Fused with the transposition that follows, these reads would be scattered.
    lhs, rhs = jax.tree.map(lambda x: with_layout_constraint(x, Layout((0, 1, 2))), (lhs, rhs))
    return dataclasses.replace(p, k=rows), lhs, rhs, [new]
