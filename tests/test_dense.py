"""The contract of matmul and dot_general, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm
from tests.oracle import BF16, F16, F32, assert_product, normal, value_and_grads


@pytest.mark.quick
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.grid
def test_transposes_and_their_gradients(backend, trans_a, trans_b):
    a, b, ct = normal(0, 136, 72), normal(1, 72, 200), normal(2, 136, 200)
    f = functools.partial(jaxgemm.matmul, trans_a=trans_a, trans_b=trans_b, backend=backend)
    out, da, db = value_and_grads(f, a.T if trans_a else a, b.T if trans_b else b, ct)
    assert_product(out, np.matmul, a, b)
    assert_product(da.T if trans_a else da, np.matmul, ct, b.T)
    assert_product(db.T if trans_b else db, np.matmul, a.T, ct)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("out_dtype", [None, BF16, F16, F32])
@pytest.mark.grid
def test_sums_are_float32_whatever_the_output(backend, dtype, out_dtype):
    a, b = normal(0, 24, 1000, dtype=dtype), normal(1, 1000, 40, dtype=dtype)
    out = jaxgemm.matmul(a, b, out_dtype=out_dtype, backend=backend)
    assert out.dtype == (out_dtype or dtype)
    assert_product(out, np.matmul, a, b)


@pytest.mark.parametrize(
    "m, n, k", [(1, 1, 1), (1, 257, 64), (131, 1, 67), (5, 3, 1), (67, 131, 61), (0, 8, 8), (8, 0, 8), (8, 8, 0)]
)
@pytest.mark.grid
def test_any_size(backend, m, n, k):
    a, b = normal(0, m, k), normal(1, k, n)
    assert_product(jaxgemm.matmul(a, b, backend=backend), np.matmul, a, b)


@pytest.mark.parametrize(
    "a_shape, b_shape",
    [
        ((16,), (16,)),
        ((16,), (3, 16, 8)),
        ((3, 8, 16), (16,)),
        ((3, 8, 16), (16, 24)),
        ((8, 16), (3, 16, 24)),
        ((3, 8, 16), (3, 16, 24)),
        ((2, 1, 8, 16), (3, 16, 24)),
        ((1, 3, 8, 16), (2, 3, 16, 24)),
        ((0, 8, 16), (1, 16, 24)),
    ],
)
@pytest.mark.grid
def test_broadcasts_like_numpy(backend, a_shape, b_shape):
    a, b = normal(0, *a_shape), normal(1, *b_shape)
    assert_product(jaxgemm.matmul(a, b, backend=backend), np.matmul, a, b)


@pytest.mark.parametrize(
    "subscripts, dimensions",
    [
        ("btk,khd->bthd", (((2,), (0,)), ((), ()))),
        ("bthd,hdk->btk", (((2, 3), (0, 1)), ((), ()))),
        ("bthd,dhk->btk", (((3, 2), (0, 1)), ((), ()))),
        ("bthd,bkhd->bhtk", (((3,), (3,)), ((0, 2), (0, 2)))),
        ("bkt,kd->btd", (((1,), (0,)), ((), ()))),
        ("t,d->td", (((), ()), ((), ()))),
    ],
)
@pytest.mark.grid
def test_dot_general_and_its_gradients(backend, subscripts, dimensions):
    x, y, z = subscripts.replace("->", ",").split(",")
    a, b, ct = (normal(i, *({"b": 2, "t": 5, "k": 16, "h": 3, "d": 8}[c] for c in s)) for i, s in enumerate((x, y, z)))
    f = functools.partial(jaxgemm.dot_general, dimension_numbers=dimensions, backend=backend)
    out, da, db = value_and_grads(f, a, b, ct)
    assert_product(out, functools.partial(np.einsum, subscripts), a, b)
    assert_product(da, functools.partial(np.einsum, f"{z},{y}->{x}"), ct, b)
    assert_product(db, functools.partial(np.einsum, f"{x},{z}->{y}"), a, ct)


@pytest.mark.parametrize("dtype, scale", [(BF16, 1.0), (F16, 2.0**20), (F16, 2.0**-28)])
def test_float32_cotangent_may_lie_outside_the_operands_range(backend, dtype, scale):
    size = np.float32(2.0**-10 if scale > 1 else 2.0**12)
    a, b = ((normal(i, 16, 16, dtype=F32) * size).astype(dtype) for i in range(2))
    ct = normal(2, 16, 16, dtype=F32) * np.float32(scale)
    _, da, db = value_and_grads(functools.partial(jaxgemm.matmul, out_dtype=F32, backend=backend), a, b, ct)
    assert da.dtype == db.dtype == dtype
    assert_product(da, np.matmul, ct, b.T, operand_error=float(jnp.finfo(dtype).eps))
    assert_product(db, np.matmul, a.T, ct, operand_error=float(jnp.finfo(dtype).eps))


@pytest.mark.quick
@pytest.mark.parametrize(
    "lhs, rhs, out",
    [
        (F32, F32, None),
        (BF16, F32, None),
        (F16, BF16, None),
        (F32, F32, BF16),
        (BF16, jnp.int8, None),
        (jnp.int8, jnp.int8, jnp.int32),
        (jnp.int4, jnp.int4, jnp.int32),
        (jnp.uint4, jnp.int8, F32),
        (jnp.uint8, jnp.uint8, jnp.uint32),
        (jnp.complex64, F32, None),
        (jnp.float8_e4m3fn, jnp.float8_e4m3fn, F32),
        (jnp.bool_, jnp.bool_, None),
    ],
)
def test_other_dtypes_follow_jax_numpy(lhs, rhs, out):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 4, (8, 16)).astype(lhs), rng.integers(0, 4, (16, 8)).astype(rhs)
    got = jaxgemm.matmul(a, b, out_dtype=out)
    assert got.dtype == (out or jnp.result_type(lhs, rhs))
    np.testing.assert_array_equal(got, (a.astype(np.complex128) @ b.astype(np.complex128)).real.astype(got.dtype))


def test_float64():
    a, b = normal(0, 9, 33, dtype=np.float64), normal(1, 33, 7, dtype=np.float64)
    with jax.enable_x64():
        np.testing.assert_allclose(jaxgemm.matmul(a, b), a @ b, atol=1e-13)


def test_real_operand_of_a_complex_product_has_a_real_gradient():
    a, b = normal(0, 4, 4, dtype=F32), (normal(1, 4, 4, dtype=F32) * (1 + 2j)).astype(np.complex64)
    got, want = (
        jax.grad(lambda a, b, f=f: jnp.abs(f(a, b, precision="highest")).sum(), (0, 1))(a, b)
        for f in (jaxgemm.matmul, jnp.matmul)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), got, want)


def test_precision_is_resolved_as_lax_does():
    x = jax.ShapeDtypeStruct((8, 8), F32)

    def precision(**kwargs):
        return jaxgemm.explain(lambda x: jaxgemm.matmul(x, x, **kwargs), x)[0].problem.precision

    assert precision() == lax.Precision.DEFAULT
    assert precision(precision="tensorfloat32") == lax.Precision.HIGH
    with jax.default_matmul_precision("highest"):
        assert precision() == lax.Precision.HIGHEST
        assert precision(precision="default") == lax.Precision.DEFAULT
        assert "HIGHEST" in jax.jit(jaxgemm.matmul).lower(x, x).as_text()
