"""The operations of `jaxgemm.blas`, as workloads. Memory bounds them, so their only peer is the copy rate."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp

from jaxgemm import blas
from tuning.workload import Contender, Function, Operand, Workload, traffic

_ALPHA, _BETA = 0.75, -1.5
REDUCTIONS: dict[blas.Reduction, Function] = {
    "sum": jnp.sum,
    "product": jnp.prod,
    "max": jnp.max,
    "min": jnp.min,
    "abs_sum": lambda a, axis: jnp.abs(a).sum(axis),
    "mean": jnp.mean,
}


def workload(name: str, shape: tuple[int, ...], dtype: str) -> Workload:
    """One of `WORKLOADS` on matrices of `shape`."""
    # Drawn in bfloat16 there are so few values that every row would have the same maximum.
    return WORKLOADS[name](Operand(shape, dtype, drawn_in="float32"))


def _copy(trans: bool, a: Operand) -> Workload:
    return _workload(lambda a: blas.matcopy(a, alpha=_ALPHA, trans=trans), lambda a: _ALPHA * (a.mT if trans else a), a)


def _strided_read(a: Operand) -> Workload:
    whole = _workload(lambda a: blas.matcopy(a, alpha=_ALPHA, inc=(2, 2)), lambda a: _ALPHA * a[..., ::2, ::2], a)
    # Memory is read in sectors of 32 bytes or more. Skipped rows are saved, but skipped columns are not.
    skipped = a.nbytes // a.shape[-2] * (a.shape[-2] // 2)
    return dataclasses.replace(whole, least_bytes=whole.least_bytes - skipped)


def _strided_write(out: Operand) -> Workload:
    *batch, m, n = out.shape
    return _workload(
        lambda a, out: blas.matcopy(a, alpha=_ALPHA, out=out, out_inc=(2, 2)),
        lambda a, out: out.at[..., ::2, ::2].set(_ALPHA * a),
        dataclasses.replace(out, shape=(*batch, math.ceil(m / 2), math.ceil(n / 2))),
        out,
    )


def _add(trans_b: bool, a: Operand) -> Workload:
    *batch, m, n = a.shape
    return _workload(
        lambda a, b: blas.matadd(a, b, alpha=_ALPHA, beta=_BETA, trans_b=trans_b),
        lambda a, b: _ALPHA * a + _BETA * (b.mT if trans_b else b),
        a,
        dataclasses.replace(a, shape=(*batch, n, m)) if trans_b else a,
    )


def _axpy(inc_x: int, inc_y: int, y: Operand) -> Workload:
    return _workload(
        lambda x, y: blas.axpy(x, y, alpha=_ALPHA, inc_x=inc_x, inc_y=inc_y),
        lambda x, y: y.at[..., ::inc_y].add(_ALPHA * x[..., ::inc_x]),
        dataclasses.replace(y, shape=(*y.shape[:-1], math.ceil(y.shape[-1] / inc_y))),
        y,
    )


def _reduce(op: blas.Reduction, axis: int, a: Operand) -> Workload:
    if op == "product":  # A long product of normal values is zero, which would check nothing.
        a = dataclasses.replace(a, mean=1.0, scale=a.shape[axis] ** -0.5)
    return _workload(lambda a: blas.reduce(a, op, axis=axis), lambda a: REDUCTIONS[op](a, axis), a)


def _workload(ours: Function, plain: Function, *operands: Operand) -> Workload:
    return Workload(operands, plain, [Contender("jaxgemm", ours)], 0, traffic(plain, operands))


WORKLOADS: dict[str, Callable[[Operand], Workload]] = {
    "copy": functools.partial(_copy, False),
    "transpose": functools.partial(_copy, True),
    "strided-read": _strided_read,
    "strided-write": _strided_write,
    "add": functools.partial(_add, False),
    "add-transposed": functools.partial(_add, True),
    "axpy": functools.partial(_axpy, 1, 1),
    "axpy-strided": functools.partial(_axpy, -1, 2),
    **{f"row-{op}": functools.partial(_reduce, op, -1) for op in REDUCTIONS},
    **{f"column-{op}": functools.partial(_reduce, op, -2) for op in REDUCTIONS},
}
