"""`gemm` against the definitions of hipBLASLt and rocBLAS."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.oracle import BF16, F16, F32, assert_close, assert_like, assert_product, eighths, in_float64, normal

M, N, K = 40, 48, 24
A, B, C = eighths(0, M, K), eighths(1, K, N), eighths(2, M, N)
E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz
NAN = np.float32("nan")


@pytest.mark.quick
@pytest.mark.parametrize("dtype, want", [(E4M3_FNUZ, 240), (E4M3, 288)])
def test_worked_example(backend, dtype, want):
    x, w = np.array([[1, 2], [3, 4]], BF16), np.array([[1, -1], [2, -3]], BF16)
    result = jaxgemm.gemm(
        x,
        w,
        np.ones((2, 2), F32),
        alpha=np.float32([2, 1]),
        beta=3,
        bias=np.float32([1, -2]),
        activation="relu",
        scale_a=0.5,
        scale_c=2,
        scale_out=16,
        return_aux=True,
        return_amax=True,
        aux_dtype=F32,
        out_dtype=dtype,
        backend=backend,
    )
    assert result.out.dtype == dtype and result.out.astype(F32).tolist() == [[192, 8], [want, 0]]
    assert result.aux.tolist() == [[12, 0.5], [18, -3.5]] and result.amax == 18


def test_every_term_and_its_gradient(backend):
    shapes = {
        "alpha": (N,),
        "beta": (),
        "bias": (N,),
        "scale_a": (M, 1),
        "scale_b": (N,),
        "scale_c": (),
        "scale_out": (),
        "scale_aux": (),
    }
    terms = {
        name: eighths(i, *shape, dtype=F32) + np.float32(0.5 + (not shape))
        for i, (name, shape) in enumerate(shapes.items())
    }
    assert 0 in terms["alpha"]

    def f(a, b, c, terms):
        return tuple(
            jaxgemm.gemm(
                a, b, c, activation="gelu", return_aux=True, return_amax=True, trans_b=True, backend=backend, **terms
            )
        )

    def reference(a, b, c, t):
        z = t["alpha"] * t["scale_a"] * t["scale_b"] * (a @ b.T) + t["beta"] * t["scale_c"] * c + t["bias"]
        return t["scale_out"] * jax.nn.gelu(z), t["scale_aux"] * z, jnp.abs(jax.nn.gelu(z)).max()

    assert_like(f, reference, eighths(0, 2, M, K), B.T, eighths(2, 2, M, N), terms)


@pytest.mark.parametrize("traced", [False, True])
def test_zero_alpha_and_beta_keep_out_nan(backend, traced):
    def f(a, c, alpha, beta):
        return jaxgemm.gemm(a, B, c, alpha=alpha, beta=beta, backend=backend)

    f = jax.jit(f) if traced else f
    np.testing.assert_array_equal(f(A * BF16(NAN), C, 0.0, 2.0), 2 * C)
    assert_close(f(A, C * BF16(NAN), 2.0, 0.0), in_float64(lambda a, b: 2 * a @ b, A, B))
    assert not f(A * BF16(NAN), C * BF16(NAN), 0.0, 0.0).any()
    assert jnp.isnan(f(A * BF16(NAN), C, 1e-30, 1.0)).all()


def test_a_static_zero_alpha_multiplies_nothing():
    f = functools.partial(jaxgemm.gemm, alpha=0)
    assert jaxgemm.explain(f, A, B, C, device="h100") == []
    da, dc = jax.grad(lambda a, c: f(a, B * BF16(NAN), c).sum(), (0, 1))(A, C)
    assert not da.any() and (dc == 1).all()


def test_an_empty_contraction_ignores_alpha(backend):
    out = jax.jit(lambda alpha: jaxgemm.gemm(A[:, :0], B[:0], C, alpha=alpha, beta=2, backend=backend))(NAN)
    np.testing.assert_array_equal(out, 2 * C)


def test_amax_of_nothing_is_zero(backend):
    assert jaxgemm.gemm(A[:0], B, return_amax=True, backend=backend).amax == 0


@pytest.mark.parametrize("dtype, largest", [(E4M3, 448), (E5M2, 57344), (E4M3_FNUZ, 240), (E5M2_FNUZ, 57344)])
@pytest.mark.grid
def test_fp8_saturates_what_is_finite(backend, dtype, largest):
    bias = np.float32([1e9, -1e9, 1, NAN, np.inf, -np.inf, 0, 0])
    out = jaxgemm.gemm(0 * A, B[:, :8], bias=bias, out_dtype=dtype, backend=backend)
    infinity = np.inf if dtype == E5M2 else NAN
    np.testing.assert_array_equal(out.astype(F32)[0], [largest, -largest, 1, NAN, infinity, -infinity, 0, 0])


def test_int8_rounds_to_even_and_saturates(backend):
    bias = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 127.5, -128.6, 1e20])
    out = jaxgemm.gemm(0 * A, B[:, :8], bias=bias, out_dtype=np.int8, backend=backend)
    assert out[0].tolist() == [0, 2, 2, 0, -2, 127, -128, 127]


def test_integers_are_exact():
    a, b = np.full((3, 2048), 127, np.int8), np.full((2048, 5), 127, np.int8)
    out = jaxgemm.gemm(
        a, b, np.ones((3, 5), np.int32), alpha=3.0, beta=2, bias=np.arange(5, dtype=np.int32), activation="relu"
    )
    assert out.dtype == np.int32 and out[0].tolist() == [3 * 2048 * 127 * 127 + 2 + i for i in range(5)]
    assert (jaxgemm.gemm(a, -b) == -128).all()
    assert (jaxgemm.gemm(a, b, scale_b=np.float32(2.0**-18)) == 126).all()


FP8 = [(x, y, out) for x in (E4M3, E5M2) for y in (E4M3, E5M2) for out in (F32, F16, BF16, E4M3, E5M2)]
MIXED = [(*pair, out) for pair in ((F16, E4M3), (E4M3, F16)) for out in (F16, F32, E4M3)]
WIDE = [(x, x, x) for x in (F32, np.float64, np.complex64, np.complex128)]


@pytest.mark.parametrize(
    "lhs, rhs, out",
    [
        (F16, F16, F16),
        (F16, F16, F32),
        (BF16, BF16, BF16),
        (BF16, BF16, F32),
        (np.int8, np.int8, F16),
        (E4M3_FNUZ, E5M2_FNUZ, BF16),
        *FP8,
        *MIXED,
        *WIDE,
    ],
)
def test_dtypes(lhs, rhs, out):
    twist = 1 + 0.5j if np.dtype(out).kind == "c" else 1
    a, b, c = ((8 * x.astype(float) * twist).astype(dtype) for x, dtype in ((A, lhs), (B, rhs), (C, out)))
    alpha = twist / 3
    with jax.enable_x64(out in (np.float64, np.complex128)):
        got = jaxgemm.gemm(a, b, c, alpha=alpha, beta=0.5, precision="highest")
    a, b, c = (x.astype(np.result_type(twist, float)) for x in (a, b, c))
    assert got.dtype == out
    assert_close(got, alpha * a @ b + 0.5 * c, 2.0**-48 if out in (np.float64, np.complex128) else 2.0**-20)


def test_complex_gradients():
    a, b = (normal(i, 5, 5, dtype=F32) + 1j * normal(i + 2, 5, 5, dtype=F32) for i in range(2))
    f = lambda a, b, alpha: jaxgemm.gemm(a.conj(), b, trans_a=True, alpha=alpha, activation="tanh", precision="highest")  # noqa: E731
    assert_like(
        f, lambda a, b, alpha: jnp.tanh(alpha * a.conj().T @ b), a, b, np.complex64(0.1 + 0.1j), gradient_error=1e-4
    )


@pytest.mark.parametrize("trans_a, trans_b", [(False, False), (False, True), (True, False)])
def test_float32_runs_on_the_kernel_as_tf32(hopper, trans_a, trans_b):
    a, b = normal(0, 70, 45, dtype=F32), normal(1, 45, 50, dtype=F32)
    out = jaxgemm.gemm(
        a.T if trans_a else a, b.T if trans_b else b, alpha=2, trans_a=trans_a, trans_b=trans_b, backend=hopper
    )
    assert_product(out, lambda a, b: 2 * a @ b, a, b, operand_error=2.0**-9)
    with pytest.raises(TypeError, match="tf32"):
        jaxgemm.gemm(a, b, alpha=2, precision="highest", backend=hopper)


@pytest.mark.parametrize(
    "activation",
    [functools.partial(jax.nn.leaky_relu, negative_slope=0.25), lambda z: jnp.clip(z, -0.3, 0.4), jax.nn.relu],
)
@pytest.mark.grid
def test_activations_with_parameters(backend, activation):
    assert_like(
        lambda a, b: jaxgemm.gemm(a, b, activation=activation, backend=backend), lambda a, b: activation(a @ b), A, B
    )


@pytest.mark.parametrize("options", [{}, {"in_place": True}])
def test_a_donated_c_is_overwritten_and_another_is_kept(backend, options):
    f = functools.partial(jaxgemm.gemm, beta=2, backend=backend, **options)
    want, c = in_float64(lambda a, b, c: a @ b + 2 * c, A, B, C), jnp.array(C, F32)
    assert_close(jax.jit(f)(A, B, c), want)
    np.testing.assert_array_equal(c, C)
    assert_close(jax.jit(f, donate_argnums=2)(A, B, c), want)
    assert c.is_deleted()


def test_a_new_alpha_does_not_compile(caplog):
    jaxgemm.gemm(A, B, alpha=0.3)
    jaxgemm.matmul(A, B, epilogue=lambda acc: acc + 1)
    with jax.log_compiles():
        jaxgemm.gemm(A, B, alpha=0.7)
        jaxgemm.matmul(A, B, epilogue=lambda acc: acc + 1)
        assert "Compiling" not in caplog.text
        jaxgemm.matmul(A, B, epilogue=lambda acc: acc + 1.75)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"beta": 2}, ValueError, "need c"),
        ({"scale_c": 2}, ValueError, "need c"),
        ({"scale_aux": 2}, ValueError, "need return_aux"),
        ({"bias": np.ones(M)}, ValueError, r"bias must broadcast .*\(40, 48\).*\(40,\)"),
        ({"c": np.ones((2, M, N))}, ValueError, "c must broadcast"),
        ({"alpha": "2"}, TypeError, "alpha must be an array"),
        ({"alpha": 1j}, TypeError, "alpha is complex"),
        ({"activation": "GELU"}, ValueError, "activation must be a function or one of .*gelu"),
        ({"activation": 3}, TypeError, "activation must be a name or a function"),
        ({"activation": lambda gate, up: gate}, TypeError, "activation must take one argument"),
        ({"activation": jax.nn.softmax}, ValueError, "activation must be elementwise"),
        ({"c": C[0], "in_place": True}, ValueError, "in_place needs"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jaxgemm.gemm(A, B, **options)


@pytest.mark.parametrize(
    "options, want",
    [
        ({"alpha": 1000.0, "out_dtype": F32}, 2.56e9),
        ({"alpha": 1000, "out_dtype": np.int8}, 127),
        ({"alpha": 2**40, "out_dtype": F32}, 2.56e6 * 2**40),
        ({"activation": "squared_relu", "out_dtype": F32}, 2.56e6**2),
        ({"activation": "silu", "out_dtype": np.int32}, 2.56e6),
    ],
)
def test_integer_sums_do_not_wrap_on_their_way_to_another_dtype(options, want):
    x = np.full((1, 256), 100, np.int8)
    np.testing.assert_allclose(jaxgemm.gemm(x, x.T, **options), want, rtol=2**-23)


@pytest.mark.parametrize("options", [{"alpha": 0.5}, {"alpha": 2}, {"activation": lambda z: jnp.where(z > 0, z, 0)}])
def test_python_numbers_fuse_under_x64(options):
    with jax.enable_x64():
        (plan,) = jaxgemm.explain(functools.partial(jaxgemm.gemm, **options), A, B, device="h100")
    assert plan.problem.epilogue


@pytest.mark.parametrize("m, n", [(4, 1), (1, 4), (1, 1)])
def test_in_place_with_an_axis_of_one(m, n):
    a, b, c = np.ones((m, 3), F32), np.ones((3, n), F32), np.ones((m, n), F32)
    np.testing.assert_array_equal(jaxgemm.gemm(a, b, c, alpha=2, in_place=True), 7 * c)
