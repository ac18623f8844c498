"""Scaled copies, transposes, sums and reductions of matrices: portBLAS's extensions to BLAS.

Matrices are the last two axes, and leading axes are a batch that broadcasts. Floats narrower than
32 bits are computed in float32 and rounded once. Under `jax.jit`, donating an operand updates it in place.

>>> jaxgemm.blas.matadd(jnp.ones((5, 2, 3)), jnp.ones((3, 2)), trans_b=True).shape
(5, 2, 3)
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgemm._backends import xla
from jaxgemm._fused import odd
from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import Result, Stage
from jaxgemm._ops.arguments import as_array
from jaxgemm._product.options import Options
from jaxgemm._product.spec import Spec

__all__ = ["axpy", "matadd", "matcopy", "reduce", "transpose"]

Reduction = Literal["sum", "product", "max", "min", "abs_sum", "mean"]
_Shape = tuple[int, ...]


class _Term(NamedTuple):
    array: jax.Array
    scalar: jax.Array | None = None
    trans: bool = False
    conj: bool = False


def matcopy(
    a: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    trans: bool = False,
    conj: bool = False,
    inc: tuple[int, int] = (1, 1),
    out: ArrayLike | None = None,
    out_inc: tuple[int, int] = (1, 1),
) -> jax.Array:
    """Computes `alpha * op(a)`, as a new matrix or among the elements of `out`.

    Args:
      a: `[..., M, N]`.
      alpha: A scalar. It widens the result only to its own kind: integers to floats, floats to complex.
      trans: Transpose the matrices.
      conj: Conjugate the elements.
      inc: The steps between the rows and between the columns that are read, before any transpose.
      out: `[..., P, Q]`. Element `[i, j]` of the copy replaces `[i * out_inc[0], j * out_inc[1]]`.
      out_inc: The steps between the rows and between the columns that are written.

    Returns:
      `[..., M, N]`, or `[..., N, M]` with `trans`, less what `inc` skips. With `out`, an array of
      that shape and dtype, whose other elements are `out`'s.

    >>> jaxgemm.blas.matcopy(jnp.array([[1], [2]]), alpha=10, trans=True, out=jnp.full((1, 4), 7), out_inc=(1, 2))
    Array([[10,  7, 20,  7]], dtype=int32)
    """
    inc, out_inc = _increments("inc", inc), _increments("out_inc", out_inc)
    if out is None and out_inc != (1, 1):
        raise ValueError(f"out_inc={out_inc} needs an out array, for the elements in between, got out=None")
    out = None if out is None else as_array("out", out)
    return _matcopy(as_array("a", a), _scalar("alpha", alpha), out, bool(trans), bool(conj), inc, out_inc)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6), inline=True)
def _matcopy(
    a: jax.Array, alpha: jax.Array | None, out: jax.Array | None, trans: bool, conj: bool, inc: _Shape, out_inc: _Shape
) -> jax.Array:
    arrays = {"a": a} if out is None else {"a": a, "out": out}
    batch = _batch_shape(arrays, 2)
    working, dtype = _dtypes(arrays, {"alpha": alpha}, into=None if out is None else "out")
    a = lax.slice(a, (0,) * a.ndim, a.shape, (1,) * (a.ndim - 2) + inc)
    if out is None:
        return _sum([_Term(a, alpha, trans, conj)], working, dtype)
    a = _op(a, trans, conj)
    needed = tuple(map(_extent, a.shape[-2:], out_inc))
    if any(map(operator.gt, needed, out.shape[-2:])):
        raise ValueError(
            f"out must have matrices of at least {needed}, to hold {a.shape[-2:]} at out_inc={out_inc}, "
            f"got shape {out.shape}"
        )
    return _update(_broadcast(out, batch, 2), _broadcast(a, batch, 2), out_inc, lambda a, _: _scaled(a, alpha, working))


def transpose(a: ArrayLike, *, conj: bool = False) -> jax.Array:
    """Turns `[..., M, N]` of any dtype into `[..., N, M]`, and with `conj` conjugates it too.

    >>> jaxgemm.blas.transpose(jnp.ones((5, 2, 3))).shape
    (5, 3, 2)
    """
    return _transpose(as_array("a", a), bool(conj))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _transpose(a: jax.Array, conj: bool) -> jax.Array:
    _batch_shape({"a": a}, 2)
    return _sum([_Term(a, None, True, conj)], a.dtype, a.dtype)


def matadd(
    a: ArrayLike,
    b: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans_a: bool = False,
    trans_b: bool = False,
    conj_a: bool = False,
    conj_b: bool = False,
) -> jax.Array:
    """Computes `alpha * op(a) + beta * op(b)`. Unlike in a GEMM, a zero scalar does not hide a NaN.

    Args:
      a: `[..., M, N]`, or `[..., N, M]` with `trans_a`.
      b: `[..., M, N]`, or `[..., N, M]` with `trans_b`.
      alpha: A scalar. It widens the result only to its own kind: integers to floats, floats to complex.
      beta: The same for `b`.
      trans_a: Transpose the matrices of `a`.
      trans_b: The same for `b`.
      conj_a: Conjugate the elements of `a`.
      conj_b: The same for `b`.

    Returns:
      `[..., M, N]`, in the dtype that `a` and `b` promote to.

    >>> jaxgemm.blas.matadd(jnp.array([[1, 2]]), jnp.array([[3], [4]]), alpha=10, trans_b=True)
    Array([[13, 24]], dtype=int32)
    """
    scalars = _scalar("alpha", alpha), _scalar("beta", beta)
    return _matadd(as_array("a", a), as_array("b", b), *scalars, *map(bool, (trans_a, trans_b, conj_a, conj_b)))


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7), inline=True)
def _matadd(
    a: jax.Array,
    b: jax.Array,
    alpha: jax.Array | None,
    beta: jax.Array | None,
    trans_a: bool,
    trans_b: bool,
    conj_a: bool,
    conj_b: bool,
) -> jax.Array:
    batch = _batch_shape({"a": a, "b": b}, 2)
    working, dtype = _dtypes({"a": a, "b": b}, {"alpha": alpha, "beta": beta})
    left, right = _op(a, trans_a, conj_a), _op(b, trans_b, conj_b)
    if left.shape[-2:] != right.shape[-2:]:
        raise ValueError(
            f"a and b must have matrices of the same shape, got {left.shape[-2:]} and {right.shape[-2:]} from "
            f"a of shape {a.shape} (trans_a={trans_a}) and b of shape {b.shape} (trans_b={trans_b})"
        )
    a, b = _broadcast(a, batch, 2), _broadcast(b, batch, 2)
    return _sum([_Term(a, alpha, trans_a, conj_a), _Term(b, beta, trans_b, conj_b)], working, dtype)


def axpy(
    x: ArrayLike, y: ArrayLike, *, alpha: ArrayLike = 1, inc_x: int = 1, inc_y: int = 1, n: int | None = None
) -> jax.Array:
    """Adds `alpha` times `n` elements of `x` to `n` elements of `y`, for each vector of a batch.

    Args:
      x: `[..., X]`.
      y: `[..., Y]`.
      alpha: A scalar.
      inc_x: The step between the elements of `x`. As in BLAS, a negative step takes the same
        elements as the positive one, last first.
      inc_y: The same for `y`.
      n: How many elements. By default as many as each of `x` and `y` holds, which must agree.

    Returns:
      `[..., Y]` in the dtype of `y`, whose other elements are unchanged.

    >>> jaxgemm.blas.axpy(jnp.array([1, 2]), jnp.array([5, 5, 5]), alpha=10, inc_x=-1, inc_y=2)
    Array([25,  5, 15], dtype=int32)
    """
    inc_x, inc_y, n = _integer("inc_x", inc_x), _integer("inc_y", inc_y), None if n is None else _integer("n", n)
    for name, inc in (("inc_x", inc_x), ("inc_y", inc_y)):
        if inc == 0:
            raise ValueError(f"{name} must be positive or negative, got 0")
    if n is not None and n < 0:
        raise ValueError(f"n must be at least 0, got {n}")
    return _axpy(as_array("x", x), as_array("y", y), _scalar("alpha", alpha), inc_x, inc_y, n)


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _axpy(x: jax.Array, y: jax.Array, alpha: jax.Array | None, inc_x: int, inc_y: int, n: int | None) -> jax.Array:
    batch = _batch_shape({"x": x, "y": y}, 1)
    working, _ = _dtypes({"x": x, "y": y}, {"alpha": alpha}, into="y")
    in_x, in_y = len(range(0, x.shape[-1], abs(inc_x))), len(range(0, y.shape[-1], abs(inc_y)))
    came = f"{in_x} in x of shape {x.shape} (inc_x={inc_x}) and {in_y} in y of shape {y.shape} (inc_y={inc_y})"
    if n is None and in_x != in_y:
        raise ValueError(f"x and y must hold equally many elements unless n is given, got {came}")
    if n is not None and n > min(in_x, in_y):
        raise ValueError(f"x and y must each hold at least n={n} elements, got {came}")
    x = lax.slice_in_dim(x, 0, _extent(in_x if n is None else n, abs(inc_x)), abs(inc_x), axis=x.ndim - 1)
    if inc_x * inc_y < 0:  # Running both backwards pairs the same elements as running both forwards.
        x = jnp.flip(x, -1)
    x, y = _broadcast(x, batch, 1), _broadcast(y, batch, 1)
    if x.shape == y.shape:
        return _sum([_Term(x, alpha), _Term(y)], working, y.dtype)
    return _update(y, x, (abs(inc_y),), lambda x, y: _scaled(x, alpha, working) + y.astype(working))


def reduce(a: ArrayLike, op: Reduction, *, axis: int) -> jax.Array:
    """Reduces each row or each column to one value. Any NaN among its elements makes it NaN.

    Args:
      a: `[..., M, N]`.
      op: `"sum"`, `"product"`, `"max"`, `"min"`, `"abs_sum"` (of absolute values) or `"mean"`. Of no
        elements these give 0, 1, the lowest finite value, the largest finite value, 0 and NaN.
      axis: The axis that goes, as in NumPy: -1 for one value per row, and -2 for one per column.

    Returns:
      `[..., M]` or `[..., N]`. Floats keep their dtype, and integers widen as in `jax.numpy`.

    >>> jaxgemm.blas.reduce(jnp.array([[1, -2], [-3, 4]]), "abs_sum", axis=-1)
    Array([3, 7], dtype=int32)
    """
    if not isinstance(op, str) or op not in get_args(Reduction):
        raise ValueError(f"op must be one of {', '.join(map(repr, get_args(Reduction)))}, got {op!r}")
    return _reduce(as_array("a", a), op, _integer("axis", axis))


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _reduce(a: jax.Array, op: Reduction, axis: int) -> jax.Array:
    if not -a.ndim <= axis < a.ndim:
        raise ValueError(f"axis must be an axis of a, which has shape {a.shape}, got {axis}")
    axis %= a.ndim
    working, dtype = _dtypes({"a": a}, {})
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if op == "max" or op == "min":
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"a must be real for op={op!r}, got dtype {dtype}")
        found = _combined(lambda x, axis: xla.reduce(op, x, [axis]), a, axis).astype(dtype)
        # Starting every search from a finite value would make the maximum of -inf a number that is not in `a`.
        limits: Any = jnp.finfo(dtype) if is_float else jnp.iinfo(dtype)
        return found if a.shape[axis] else jnp.full_like(found, limits.min if op == "max" else limits.max)
    if jnp.issubdtype(dtype, jnp.integer):
        working = jax.eval_shape(jnp.sum, a).dtype  # Ahead of abs, since int8 has -128 but not 128.
    terms = jnp.abs(a.astype(working)) if op == "abs_sum" else a.astype(working)
    if op == "mean":
        result = _combined(jnp.sum, terms.astype(jnp.result_type(terms, 0.5)), axis) / a.shape[axis]
    else:
        result = _combined(jnp.prod if op == "product" else jnp.sum, terms, axis)
    return result.astype(dtype) if is_float else result


def _sum(terms: Sequence[_Term], working: np.dtype, dtype: np.dtype) -> jax.Array:
    scalars = [term.scalar for term in terms if term.scalar is not None]

    def function(*xs: jax.Array) -> list[jax.Array]:
        factors = iter(xs[len(terms) :])
        scaled = (
            _scaled(x, None if term.scalar is None else next(factors), working)
            for term, x in zip(terms, xs, strict=False)
        )
        return [functools.reduce(operator.add, scaled).astype(dtype)]

    arrays = [_op(term.array, term.trans, term.conj) for term in terms]
    if not (jnp.issubdtype(dtype, jnp.floating) and odd.is_odd(arrays[0].shape, any(term.trans for term in terms))):
        return function(*arrays, *scalars)[0]
    # As a stage, it may run on a kernel.
    axes = tuple(range(arrays[0].ndim))
    operands = [(term.array, (*axes[:-2], *axes[:-3:-1]) if term.trans else axes) for term in terms] + [
        (x, ()) for x in scalars
    ]
    stage = Stage.bare(Spec((), (), axes), Options(dtype, lax.Precision.DEFAULT, None, None, False), products=0)
    stage = stage.computing(function, [(labels, x.dtype) for x, labels in operands], [Result(axes, dtype)])
    return fused([stage], *(x for x, _ in operands))[0]


def _combined(combine: Callable[[jax.Array, int], jax.Array], x: jax.Array, axis: int) -> jax.Array:
    """`combine(x, axis)`. XLA reads odd rows slowly when it reduces columns, so it gets them four at a time."""
    *batch, m, n = (1, *x.shape)
    is_plain = jax.typeof(x).sharding.mesh.empty and not any(map(jax.export.is_symbolic_dim, x.shape))
    if axis == x.ndim - 2 and is_plain and m >= 1024 and n % 4:
        most, rest = x[..., : m - m % 4, :], x[..., m - m % 4 :, :]
        fours = combine(most.reshape(*batch[1:], m // 4, 4 * n), axis).reshape(*batch[1:], 4, n)
        x = jnp.concatenate([fours, rest.astype(fours.dtype)], axis)
    return combine(x, axis)


def _op(a: jax.Array, trans: bool, conj: bool) -> jax.Array:
    a = a.mT if trans else a
    return a.conj() if conj and jnp.iscomplexobj(a) else a


def _scaled(x: jax.Array, scalar: jax.Array | None, working: np.dtype) -> jax.Array:
    return x.astype(working) if scalar is None else scalar.astype(working) * x.astype(working)


def _broadcast(x: jax.Array, batch: _Shape, rank: int) -> jax.Array:
    return jnp.broadcast_to(x, batch + x.shape[-rank:])


def _extent(count: int, inc: int) -> int:
    """The length of an axis that just holds `count` elements, `inc` apart."""
    return max((count - 1) * inc + 1, 0)


def _update(
    old: jax.Array, new: jax.Array, incs: _Shape, combine: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """Replaces the elements of `old` that lie `incs` apart in its last axes by `combine(new, old)`.

    This pads and selects, which is one fused pass. `old.at[...].set` would be a copy and a scatter.
    """
    incs = (1,) * (old.ndim - len(incs)) + incs
    gaps = [(0, size - _extent(n, inc), inc - 1) for size, n, inc in zip(old.shape, new.shape, incs, strict=True)]
    combined = combine(lax.pad(new, np.zeros((), new.dtype), gaps), old).astype(old.dtype)
    return lax.select(lax.pad(jnp.ones(new.shape, bool), False, gaps), combined, old)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        raise TypeError(f"{name} must be an integer that is known while tracing, got {value!r}") from error


def _increments(name: str, value: Any) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a pair of integers, for rows and for columns, got {value!r}") from error
    if rows < 1 or columns < 1:
        raise ValueError(f"{name} must be positive, got {value!r}")
    return rows, columns


def _scalar(name: str, value: Any) -> Any:
    """None for the default of 1: a copy is then exact, where a complex infinity times 1 is NaN.

    Any other value is an operand of the jit, so that a new one does not compile again.
    """
    if type(value) is int and value == 1:
        return None
    value = as_array(name, value)
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}")
    return value


def _batch_shape(arrays: dict[str, jax.Array], rank: int) -> _Shape:
    """What the axes ahead of the last `rank` broadcast to."""
    for name, x in arrays.items():
        if x.ndim < rank:
            raise ValueError(f"{name} must have shape {'[..., M, N]' if rank == 2 else '[..., N]'}, got {x.shape}")
    try:
        return np.broadcast_shapes(*(x.shape[:-rank] for x in arrays.values()))
    except ValueError as error:
        came = " and ".join(str(x.shape) for x in arrays.values())
        raise ValueError(f"the batch axes of {' and '.join(arrays)} must broadcast, got shapes {came}") from error


def _dtypes(
    arrays: dict[str, jax.Array], scalars: dict[str, jax.Array | None], into: str | None = None
) -> tuple[np.dtype, np.dtype]:
    """The dtypes of the arithmetic and of the result, which `into` names an array to take from."""
    given = arrays | {name: x for name, x in scalars.items() if x is not None}
    for name, x in given.items():
        if not jnp.issubdtype(x.dtype, jnp.number):
            raise TypeError(f"{name} must have an integer, floating or complex dtype, got {x.dtype}")
    # A scalar counts as a Python number, so a float32 alpha leaves bfloat16 matrices in bfloat16.
    weak = [(0, 0.0, 0j)[_kind(x.dtype)] for name, x in given.items() if name in scalars]
    narrow = {name for name, x in arrays.items() if _kind(x.dtype) == 1 and x.dtype.itemsize < 4}
    came = ", ".join(f"{name} of {x.dtype}" for name, x in given.items())
    try:
        dtype = arrays[into].dtype if into else jnp.result_type(*arrays.values(), *weak)
        working = jnp.result_type(*(np.float32 if name in narrow else x for name, x in arrays.items()), *weak)
    except ValueError as error:
        raise TypeError(f"{' and '.join(given)} must promote to one dtype, got {came}") from error
    if _kind(working) > _kind(dtype):
        raise TypeError(f"{into} must have a dtype that can hold a result of {working}, got {came}")
    return working, dtype


def _kind(dtype: np.dtype) -> int:
    """0 for integers, 1 for floats and 2 for complex numbers: each holds those before it."""
    return jnp.issubdtype(dtype, jnp.inexact) + jnp.issubdtype(dtype, jnp.complexfloating)
