"""jaxgemm.blas against NumPy loops in double precision."""

import doctest
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxgemm
from jaxgemm import blas
from tests import absent_gpu, oracle

DTYPES = ["float32", "bfloat16", "float16", "complex64", "int32"]
REDUCTIONS = {
    "sum": sum,
    "product": math.prod,
    "max": max,
    "min": min,
    "abs_sum": lambda values: sum(map(abs, values)),
    "mean": lambda values: sum(values) / len(values),
}
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def random(shape, dtype="float32", seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    values = {"complex64": real + 1j * imaginary, "int32": np.round(3 * real)}.get(dtype, real)
    return jnp.asarray(values.astype(jnp.dtype(dtype)))


def scalars(dtype):
    return {"complex64": (0.5 - 2j, 1j), "int32": (3, -2)}.get(dtype, (0.3, -1.7))


def double(x):
    return np.asarray(x).astype(np.complex128 if jnp.iscomplexobj(x) else np.float64)


def assert_close(got, want, dtype):
    """Allows float32 arithmetic and one rounding to `dtype`, but not two."""
    assert (got.shape, got.dtype) == (want.shape, jnp.dtype(dtype))
    rounding = float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.inexact) else 0
    np.testing.assert_allclose(double(got), want, rtol=rounding + 1e-6, atol=2e-6)


def element(a, index, trans=False, conj=False):
    *batch, i, j = index
    value = a[(*batch, j, i) if trans else (*batch, i, j)]
    return np.conj(value) if conj else value


@each_dtype
@pytest.mark.parametrize(("trans", "conj"), list(itertools.product([False, True], repeat=2)))
def test_matcopy(dtype, trans, conj):
    a, (alpha, _) = random((2, 5, 7), dtype), scalars(dtype)
    want = np.zeros((2, 7, 5) if trans else (2, 5, 7), double(a).dtype)
    for index in np.ndindex(want.shape):
        want[index] = alpha * element(double(a), index, trans, conj)
    assert_close(blas.matcopy(a, alpha=alpha, trans=trans, conj=conj), want, dtype)


@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.parametrize(
    ("inc", "out_inc"), [((2, 3), (1, 1)), ((1, 1), (2, 1)), ((3, 2), (2, 3)), ((9, 9), (50, 50)), ((1, 1), (1, 1))]
)
def test_matcopy_increments(trans, inc, out_inc):
    a, out = random((5, 7)), random((2, 13, 11), seed=1).at[:, 1::2].set(jnp.nan)
    rows, columns = range(0, 5, inc[0]), range(0, 7, inc[1])
    alone, among = np.zeros((len(columns), len(rows)) if trans else (len(rows), len(columns))), double(out)
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        p, q = (j, i) if trans else (i, j)
        alone[p, q] = among[:, p * out_inc[0], q * out_inc[1]] = 0.3 * double(a)[row, column]
    assert_close(blas.matcopy(a, alpha=0.3, trans=trans, inc=inc), alone, "float32")
    assert_close(blas.matcopy(a, alpha=0.3, trans=trans, inc=inc, out=out, out_inc=out_inc), among, "float32")


@pytest.mark.parametrize("dtype", [*DTYPES, "bool", "float8_e4m3fn"])
@pytest.mark.parametrize("conj", [False, True])
def test_transpose(dtype, conj):
    a, want = random((2, 3, 5), dtype), np.zeros((2, 5, 3), complex)
    for index in np.ndindex(want.shape):
        want[index] = element(double(a), index, True, conj)
    assert_close(blas.transpose(a, conj=conj), want, dtype)


def test_an_unscaled_copy_is_exact():
    a = jnp.array([[complex(np.inf, 1), complex(2, -np.inf)]])
    assert blas.matcopy(a).tolist() == a.tolist()


@each_dtype
@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product([False, True], repeat=2)))
def test_matadd(dtype, trans_a, trans_b):
    a, b = random((2, 1, 5, 4) if trans_a else (2, 1, 4, 5), dtype), random((3, 5, 4) if trans_b else (3, 4, 5), dtype)
    (alpha, beta), want = scalars(dtype), np.zeros((2, 3, 4, 5), double(a).dtype)
    for p, q, i, j in np.ndindex(want.shape):
        left = element(double(a), (p, 0, i, j), trans_a, conj=trans_b)
        want[p, q, i, j] = alpha * left + beta * element(double(b), (q, i, j), trans_b, conj=trans_a)
    got = blas.matadd(a, b, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b, conj_a=trans_b, conj_b=trans_a)
    assert_close(got, want, dtype)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "constant under jit"])
def test_a_zero_scalar_propagates_nan(wrap):
    good, bad = jnp.ones((1, 3)), jnp.array([[jnp.nan, jnp.inf, 1]])
    for f in (
        lambda good, bad: blas.matadd(bad, good, alpha=0),
        lambda good, bad: blas.matadd(good, bad, beta=0.0),
        lambda good, bad: blas.axpy(bad, good, alpha=0),
    ):
        np.testing.assert_array_equal(wrap(f)(good, bad), [[np.nan, np.nan, 1]])


def axpy_loop(x, y, alpha, inc_x, inc_y, n):
    """The reference BLAS's loop, in which a negative increment starts at the far end."""
    x, y = double(x), double(y)
    i, j = (0 if inc > 0 else (1 - n) * inc for inc in (inc_x, inc_y))
    for step in range(n):
        y[..., j + step * inc_y] += alpha * x[..., i + step * inc_x]
    return y


@pytest.mark.parametrize(("inc_x", "inc_y"), list(itertools.product([1, -1, 3, -3], [1, 2, -2])))
@pytest.mark.parametrize("n", [None, 0, 3])
def test_axpy_increments(inc_x, inc_y, n):
    x, y = random((2, 5 * abs(inc_x))), random((2, 5 * abs(inc_y)), seed=1)
    want = axpy_loop(x, y, 0.3, inc_x, inc_y, 5 if n is None else n)
    assert_close(blas.axpy(x, y, alpha=0.3, inc_x=inc_x, inc_y=inc_y, n=n), want, "float32")


@each_dtype
def test_axpy_broadcasts(dtype):
    x, y, (alpha, _) = random((2, 1, 9), dtype), random((3, 9), dtype, seed=1), scalars(dtype)
    assert_close(blas.axpy(x, y, alpha=alpha), axpy_loop(x, jnp.stack([y, y]), alpha, 1, 1, 9), dtype)


def test_skipped_elements_stay_out():
    x, y = jnp.array([1, jnp.nan, 2]), jnp.array([1, -0.0, 1])
    got = blas.axpy(x, y, alpha=jnp.inf, inc_x=2, inc_y=2)
    assert got.tolist() == [np.inf, 0, np.inf] and np.signbit(got[1])
    assert jax.grad(lambda alpha: blas.axpy(x, y, alpha=alpha, inc_x=2, inc_y=2).sum())(1.0) == 3


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(
    ("op", "dtype"), [(op, d) for op in REDUCTIONS for d in DTYPES if (op, d[0]) not in (("max", "c"), ("min", "c"))]
)
def test_reduce(op, dtype, axis):
    a = random((2, 5, 7), dtype)
    want = np.apply_along_axis(lambda values: REDUCTIONS[op](list(values)), axis, double(a))
    becomes_float = (op, dtype) in (("mean", "int32"), ("abs_sum", "complex64"))
    assert_close(blas.reduce(a, op, axis=axis), want, "float32" if becomes_float else dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint32"])
def test_reduce_of_nothing(dtype):
    limits = jnp.iinfo(dtype) if "int" in dtype else jnp.finfo(dtype)
    initial = {"sum": 0, "product": 1, "max": limits.min, "min": limits.max, "abs_sum": 0, "mean": np.nan}
    for op, value in initial.items():
        np.testing.assert_array_equal(double(blas.reduce(jnp.zeros((0, 2), dtype), op, axis=0)), [float(value)] * 2)
        assert blas.reduce(jnp.zeros((0, 2), dtype), op, axis=1).shape == (0,)


@pytest.mark.parametrize("size", [3, 300])  # XLA has other code for large reductions.
@pytest.mark.parametrize("axis", [0, 1])
def test_reduce_of_infinities_and_nan(size, axis):
    assert (blas.reduce(jnp.full((size, size), -jnp.inf), "max", axis=axis) == -np.inf).all()
    assert (blas.reduce(jnp.full((size, size), jnp.inf), "min", axis=axis) == np.inf).all()
    nan_in_each_place = jnp.where(jnp.eye(size), jnp.nan, 1).at[0, 0].set(1)
    for op in REDUCTIONS:
        assert jnp.isnan(blas.reduce(nan_in_each_place, op, axis=axis)).tolist() == [False] + [True] * (size - 1), op


def test_narrow_types_do_not_overflow_on_the_way():
    assert blas.reduce(jnp.full((1, 4096), 60000, jnp.float16), "mean", axis=1)[0] == 60000
    assert blas.reduce(jnp.array([[1024, 1024, 1 / 1024, 1 / 1024]], jnp.float16), "product", axis=1)[0] == 1
    assert blas.reduce(jnp.ones((4096, 1), jnp.bfloat16), "abs_sum", axis=0)[0] == 4096
    assert blas.reduce(jnp.full((1, 3), -128, jnp.int8), "abs_sum", axis=1)[0] == 384
    large = jnp.full((1, 1), 60000, jnp.float16)
    assert blas.matadd(large, large, alpha=3, beta=-2)[0, 0] == 60000


def test_empty_matrices():
    nothing, out = jnp.zeros((0, 3)), random((2, 5))
    assert blas.matcopy(nothing, trans=True, inc=(2, 2)).shape == (2, 0)
    assert blas.matadd(nothing, nothing.T, trans_b=True).shape == (0, 3)
    np.testing.assert_array_equal(blas.matcopy(nothing, out=out, out_inc=(2, 2)), out)


def test_result_dtypes():
    ones = functools.partial(jnp.ones, (2, 2))
    assert blas.matcopy(ones("bfloat16"), alpha=jnp.float32(2)).dtype == "bfloat16"
    assert blas.matcopy(ones("int8"), alpha=jnp.int32(2)).dtype == "int8"
    assert blas.matcopy(ones("int8"), alpha=1.0).dtype == "float32"
    assert blas.matcopy(ones("bfloat16"), alpha=1j).dtype == "complex64"
    assert blas.matcopy(ones("bfloat16"), out=ones("float8_e4m3fn")).dtype == "float8_e4m3fn"
    assert blas.matadd(ones("bfloat16"), ones("float32")).dtype == "float32"
    assert blas.axpy(ones("float32"), ones("bfloat16")).dtype == "bfloat16"
    with jax.enable_x64():
        assert blas.matcopy(ones("float64"), alpha=0.1)[0, 0].item() == 0.1


# Each takes a matrix [4, 4], a matrix [4, 4] and a scalar.
CALLS = {
    "matcopy": lambda a, b, s: blas.matcopy(a, alpha=s, trans=True, inc=(2, 1), out=b, out_inc=(1, 3)),
    "transpose": lambda a, b, s: blas.transpose(a, conj=True),
    "matadd": lambda a, b, s: blas.matadd(a, b, alpha=s, beta=2 * s, trans_a=True, conj_b=True),
    "axpy": lambda a, b, s: blas.axpy(a, b, alpha=s, inc_x=-2, inc_y=3),
    **{op: lambda a, b, s, op=op: blas.reduce(a, op, axis=-2) for op in REDUCTIONS},
}


@pytest.mark.parametrize("name", CALLS)
def test_transformations(name):
    f, batches = CALLS[name], (random((3, 4, 4)), random((3, 4, 4), seed=1), random((3,), seed=2))
    one_by_one = np.stack([double(f(*args)) for args in zip(*batches, strict=True)])
    assert_close(jax.jit(jax.vmap(f))(*batches), one_by_one, "float32")
    with jax.enable_x64():
        check_grads(f, [jnp.asarray(double(x[0])) for x in batches], order=1, eps=1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_a_new_scalar_does_not_compile_again(name, caplog):
    a = random((4, 4), "float16")

    def compilations(scalar):
        caplog.clear()
        with jax.log_compiles():
            CALLS[name](a, a, scalar)
        return sum(record.getMessage().startswith("Compiling") for record in caplog.records)

    assert [compilations(2.0), compilations(3.0)] == [1, 0]


@pytest.mark.parametrize(
    "update",
    [
        lambda target, other: blas.matcopy(target, alpha=3.0),
        lambda target, other: blas.matcopy(other, inc=(2, 2), out=target, out_inc=(2, 2)),
        lambda target, other: blas.matadd(target, other, beta=2.0, trans_b=True),
        lambda target, other: blas.axpy(other, target, alpha=2.0, inc_x=-2, inc_y=2),
    ],
    ids=["matcopy", "matcopy into out", "matadd", "axpy"],
)
def test_donation_works_in_place(update):
    target, other = random((3, 64, 64)) + 1, random((3, 64, 64), seed=1)
    want, address = double(update(target, other)), target.unsafe_buffer_pointer()
    compiled = jax.jit(update, donate_argnums=0).lower(target, other).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < target.nbytes
    got = compiled(target, other)
    assert target.is_deleted() and got.unsafe_buffer_pointer() == address
    assert_close(got, want, "float32")


A = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: blas.matcopy([[1.0]]), TypeError, "a must be an array, got list"),
        (lambda: blas.matcopy(A[0]), ValueError, r"a must have shape \[..., M, N\], got \(3,\)"),
        (lambda: blas.transpose(1.0), ValueError, r"a must have shape \[..., M, N\], got \(\)"),
        (lambda: blas.matcopy(A > 0), TypeError, "a must have an integer, floating or complex dtype, got bool"),
        (lambda: blas.matcopy(A, alpha=A[0]), ValueError, r"alpha must be a scalar, got shape \(3,\)"),
        (lambda: blas.matcopy(A, inc=2), TypeError, "inc must be a pair of integers.*got 2"),
        (lambda: blas.matcopy(A, inc=(1, 0)), ValueError, r"inc must be positive, got \(1, 0\)"),
        (lambda: blas.matcopy(A, out_inc=(1, 2)), ValueError, "out_inc.*needs an out array"),
        (lambda: blas.matcopy(A, out=A, out_inc=(1, 2)), ValueError, r"out must.*at least \(2, 5\).*\(2, 3\)"),
        (lambda: blas.matcopy(A, out=A, alpha=1j), TypeError, "out must.*complex64.*out of float32"),
        (lambda: blas.matadd(A, A, beta=None), TypeError, "beta must be an array, got NoneType"),
        (lambda: blas.matadd(A, A, trans_b=True), ValueError, r"same shape, got \(2, 3\) and \(3, 2\)"),
        (lambda: blas.matadd(A, A[:1]), ValueError, r"same shape, got \(2, 3\) and \(1, 3\)"),
        (lambda: blas.matadd(np.stack([A] * 2), np.stack([A] * 3)), ValueError, "batch axes of a and b"),
        (lambda: blas.matadd(A, A.astype(jnp.float8_e5m2)), TypeError, "a and b must promote.*b of float8_e5m2"),
        (lambda: blas.axpy(A, A, inc_y=0), ValueError, "inc_y must be positive or negative, got 0"),
        (lambda: blas.axpy(A, A, inc_x=1.0), TypeError, "inc_x must be an integer.*got 1.0"),
        (lambda: jax.jit(lambda n: blas.axpy(A, A, n=n))(1), TypeError, "n must be an integer that is known"),
        (lambda: blas.axpy(A, A, inc_x=2), ValueError, "equally many.*got 2 in x.*and 3 in y"),
        (lambda: blas.axpy(A, A, n=4), ValueError, "at least n=4 elements, got 3 in x"),
        (lambda: blas.axpy(A, A, n=-1), ValueError, "n must be at least 0, got -1"),
        (lambda: blas.axpy(A, A.astype(np.int32)), TypeError, "y must.*float32.*y of int32"),
        (lambda: blas.reduce(A, "prod", axis=0), ValueError, "op must be one of 'sum', 'product'.*got 'prod'"),
        (lambda: blas.reduce(A, "sum", axis=2), ValueError, r"axis must be an axis of a.*\(2, 3\), got 2"),
        (lambda: blas.reduce(A, "sum", axis=None), TypeError, "axis must be an integer.*got None"),
        (lambda: blas.reduce(A * 1j, "max", axis=0), TypeError, "a must be real for op='max', got dtype complex64"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("owner", [blas, *(getattr(blas, name) for name in blas.__all__)], ids=lambda f: f.__name__)
def test_docstring(owner):
    names = {"jax": jax, "jnp": jnp, "jaxgemm": jaxgemm}
    test = doctest.DocTestParser().get_doctest(owner.__doc__, names, owner.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


ODD_SUMS = {
    "copy": (lambda a, b: blas.matcopy(a, alpha=2.0), lambda a, b: 2 * a),
    "transpose": (lambda a, b: blas.transpose(b), lambda a, b: b.mT),
    "add": (lambda a, b: blas.matadd(a, b, alpha=2.0, beta=-0.5, trans_b=True), lambda a, b: 2 * a - 0.5 * b.mT),
    "axpy": (lambda a, b: blas.axpy(b.reshape(a.shape), a, alpha=3.0), lambda a, b: 3 * b.reshape(a.shape) + a),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", ODD_SUMS)
@pytest.mark.parametrize("shape, dtype", [((1031, 1027), oracle.BF16), ((3, 130, 2701), oracle.F32)])
def test_large_odd_sizes_have_a_kernel(name, shape, dtype):
    ours, plain = ODD_SUMS[name]
    a, b = oracle.eighths(0, *shape, dtype=dtype), oracle.eighths(1, *shape, dtype=dtype).mT.copy()
    oracle.assert_like(ours, plain, a, b, error=0, gradient_error=0)
    oracle.assert_close(jax.jit(ours, donate_argnums=0)(jnp.array(a), b), oracle.in_float64(plain, a, b), 0)
    assert "jaxgemm_unaligned" in absent_gpu.lower(ours, a, b).as_text()


@pytest.mark.parametrize("op, plain", [("sum", np.sum), ("mean", np.mean), ("max", np.max), ("product", np.prod)])
def test_long_columns_in_odd_rows(op, plain):
    a = 1 + oracle.eighths(0, 2, 1027, 5, dtype=oracle.F32) / 8
    a[:, -1] = 3
    np.testing.assert_allclose(blas.reduce(a, op, axis=-2), plain(a.astype(float), -2), rtol=1e-5)
