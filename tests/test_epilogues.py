"""`epilogue=` on both back ends: what a function may do, and what it may not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm._backends.hopper import instructions
from jaxgemm._epilogue.activations import _BY_NAME
from tests import oracle
from tests.oracle import APPROXIMATE, BF16, F16, F32, assert_close, assert_like, eighths, in_float64

M, N, K = 70, 72, 40
A, B = eighths(0, M, K), eighths(1, K, N)
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def is_fused(f, *args):
    return all(plan.problem.epilogue for plan in jaxgemm.explain(f, *args, device="h100"))


def check(backend, epilogue, *operands, a=A, b=B, **options):
    def f(a, b, *operands):
        return jaxgemm.matmul(a, b, epilogue=epilogue, operands=operands, backend=backend, **options)

    assert backend == "xla" or is_fused(f, a, b, *operands)
    return assert_like(f, lambda a, b, *operands: epilogue(a @ b, *operands), a, b, *operands)[0]


def through_identity(backend, epilogue, x, **options):
    """`epilogue(x)` for any float32 `x`, NaN included, as an operand of a product of zeros."""
    a, b = np.zeros((len(x), 8), BF16), np.zeros((8, x.shape[1]), BF16)
    f = functools.partial(
        jaxgemm.matmul, epilogue=lambda acc, x: epilogue(jnp.where(acc == 0, x, acc)), backend=backend
    )
    assert backend == "xla" or is_fused(lambda x: f(a, b, operands=(x,), **options), x)
    return f(a, b, operands=(x,), **options)


@pytest.mark.quick
def test_operands_of_every_shape(backend):
    operands = [
        eighths(2, *shape, dtype=dtype) for shape, dtype in [((), F32), ((N,), BF16), ((M, 1), F32), ((M, N), F16)]
    ]
    out = check(backend, lambda acc, s, col, row, full: jax.nn.silu(acc * s + col) * row + full, *operands)
    assert out.dtype == BF16


def test_batches_and_operands_that_broadcast_over_some_of_them(backend):
    operands = [eighths(2, *shape) for shape in [(2, 1, 1, 24), (3, 9, 1), (9, 24)]]
    epilogue = lambda acc, x, y, z: (jnp.tanh(acc + x) * y + z, acc.sum((0, 2)))  # noqa: E731
    check(backend, epilogue, *operands, a=eighths(0, 2, 3, 9, 16), b=eighths(1, 16, 24))


@pytest.mark.parametrize("a, b", [((K,), (K, N)), ((M, K), (K,)), ((K,), (K,)), ((1, K), (K, 1))])
@pytest.mark.grid
def test_vectors(backend, a, b):
    check(
        backend,
        lambda acc, s: (jnp.tanh(acc) * s, acc.sum()),
        eighths(2, dtype=F32),
        a=eighths(0, *a),
        b=eighths(1, *b),
    )


@pytest.mark.parametrize("m, n, k", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
@pytest.mark.grid
def test_empty_axes(backend, m, n, k):
    def f(a, b, bias):
        return jaxgemm.matmul(a, b, epilogue=lambda acc: (acc + bias, (acc + bias).sum(0)), backend=backend)

    assert_like(
        f, lambda a, b, bias: (a @ b + bias, (a @ b + bias).sum(0)), eighths(0, m, k), eighths(1, k, n), eighths(2, n)
    )


def test_closures_and_whatever_is_done_to_operands_alone(backend):
    def epilogue(acc, table, scale):
        causal = lax.broadcasted_iota(jnp.int32, acc.shape, 0) >= jnp.arange(N)
        return jnp.where(causal, acc * jnp.cumsum(scale.astype(acc.dtype))[:, None] + table[ids][None, :], -1)

    def f(a, b, table, scale):
        return jaxgemm.matmul(a, b, epilogue=lambda acc: epilogue(acc, table, scale), backend=backend)

    ids = np.arange(N) % 5
    assert_like(f, lambda a, b, *rest: epilogue(a @ b, *rest), A, B, eighths(2, 5, dtype=F32), eighths(3, M, dtype=F32))


def test_a_captured_array_is_never_stale():
    def epilogue(acc):
        return acc + bias

    for value in (1.0, 2.0):
        bias = jnp.full(N, value)
        np.testing.assert_array_equal(jaxgemm.matmul(0 * A, B, epilogue=epilogue), np.full((M, N), value))


def test_one_vector_along_both_axes(backend):
    check(backend, lambda acc, v: acc * v[:, None] + v, eighths(2, N), a=eighths(0, N, K))


def test_operands_and_results_of_any_dtype(backend):
    rng = np.random.default_rng(0)
    operands = [
        rng.integers(0, 3, shape).astype(dtype)
        for shape, dtype in [
            ((M, N), bool),
            ((N,), bool),
            ((M, N), np.uint8),
            ((M, 1), np.int8),
            ((M, N), E4M3),
            ((), np.int32),
        ]
    ]

    def epilogue(acc, keep, column, byte, row, small, step):
        y = jnp.where(keep | column, acc * 64, byte.astype(acc.dtype) * row) + small.astype(acc.dtype) + step
        return {"wide": y, "half": y.astype(F16), "byte": (y / 8).astype(jnp.int8), "sign": y > 0}

    out = jaxgemm.matmul(A, B, epilogue=epilogue, operands=operands, backend=backend)
    assert {name: x.dtype for name, x in out.items()} == {"wide": BF16, "half": F16, "byte": np.int8, "sign": bool}
    assert_close(out, in_float64(lambda a, b, *rest: epilogue(a @ b, *rest), A, B, *operands), 0)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, np.int8, np.uint8, np.int16, np.int32, F16])
@pytest.mark.grid
def test_conversions_overflow_as_in_jax(backend, dtype):
    edges = [0, 0.5, 1.5, 2e-3, 127.6, 255.9, 448, 464, 464.1, 4e4, 57344, 61439, 61440, 7e4, 3e9, np.inf, np.nan]
    x = np.resize(np.float32([*edges, *np.negative(edges)]), (8, 48))
    with jax.default_device(jax.devices("cpu")[0]):
        want = np.asarray(jnp.asarray(x).astype(dtype))
    np.testing.assert_array_equal(
        np.asarray(through_identity(backend, lambda x: x.astype(dtype), x)).astype(float), want.astype(float)
    )


def test_result_dtypes():
    def dtypes(epilogue, a=A, b=B, **options):
        return [
            x.dtype for x in jax.tree.leaves(jax.eval_shape(lambda: jaxgemm.matmul(a, b, epilogue=epilogue, **options)))
        ]

    assert dtypes(lambda acc: (acc, acc.astype(F16), acc.sum(0))) == [BF16, F16, F32]
    assert dtypes(lambda acc: (acc, acc.astype(BF16)), out_dtype=F32) == [F32, BF16]
    assert dtypes(lambda acc: acc.astype(F16), out_dtype=F32) == [F32]
    assert dtypes(lambda acc: (acc > 0, acc), out_dtype=F32) == [bool, F32]
    assert dtypes(lambda acc: acc * 0.5, A.astype(np.int8), B.astype(np.int8)) == [F32]
    assert dtypes(lambda acc: acc * 0.5, A.astype(np.int8), B.astype(np.int8), out_dtype=BF16) == [BF16]


def test_the_epilogue_sees_unrounded_sums(backend):
    ones = np.ones((8, 257), BF16)
    assert (jaxgemm.matmul(ones, ones, trans_b=True, epilogue=lambda acc: acc - 256, backend=backend) == 1).all()


def test_reductions(backend):
    def epilogue(acc, bias):
        y = acc + bias + 3  # So that padding would be noticed.
        return y, y.sum(0), y.mean(1, keepdims=True), lax.rsqrt(jnp.sum(y * y)), jnp.abs(y).max(), y.min(0), (-y).max(1)

    check(backend, epilogue, eighths(2, N))


def test_a_reduction_alone(backend):
    check(backend, lambda acc, target: jnp.mean((acc - target) ** 2), eighths(2, M, N))


def test_transposed_output(backend):
    def f(a, b, bias):
        return jaxgemm.matmul(a, b, trans_out=True, epilogue=jnp.add, operands=(bias,), backend=backend)

    assert_like(f, lambda a, b, bias: (a @ b).T + bias, A, B, eighths(2, M))
    assert_close(jaxgemm.matmul(A, B, trans_out=True, backend=backend), in_float64(lambda a, b: (a @ b).T, A, B))


GRID = np.concatenate([np.linspace(-9, 9, 505), [-100, -30, -1e-4, 0, 1e-4, 30, 100]]).astype(F32).reshape(8, 64)


@pytest.mark.parametrize("name", [*_BY_NAME, "log1mexp"])
@pytest.mark.grid
def test_every_activation_fuses_with_its_derivative(backend, name):
    x = np.abs(GRID) + 0.01 if name == "log1mexp" else GRID
    activation, exact = _BY_NAME.get(name, jax.nn.log1mexp), getattr(jax.nn, name, _BY_NAME.get(name))

    def both(f):
        return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))

    out = through_identity(backend, both(activation), x, out_dtype=F32)
    for got, want in zip(out, in_float64(both(exact), x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["gelu", "gelu_exact", "tanh", "mish", "silu"])
@pytest.mark.grid
def test_activations_in_16_bits(backend, name):
    got, want = through_identity(backend, _BY_NAME[name], GRID, out_dtype=F16), in_float64(_BY_NAME[name], GRID)
    np.testing.assert_allclose(np.asarray(got).astype(float), want, rtol=2**-11 + APPROXIMATE, atol=5e-5)


OPERATIONS = {
    "compare": lambda x: [x < 1, x <= 1, x > 1, x >= 1, x == 1, x != 1, (x < 1) ^ ~(x > 0), jnp.isfinite(x) & (x > 0)],
    "round": lambda x: [jnp.floor(x), jnp.ceil(x), jnp.round(x), lax.round(x), jnp.sign(x), lax.clamp(-1.0, x, 1.0)],
    "power": lambda x: [lax.integer_pow(x, y) for y in (-2, 0, 3)] + [jnp.abs(x) ** 1.5, 1 / x, jnp.square(x)],
    "root": lambda x: [jnp.sqrt(x), lax.rsqrt(x), jnp.cbrt(x), jnp.maximum(x, 0), jnp.minimum(x, 0)],
    "exponential": lambda x: [jnp.exp(x), jnp.exp2(x), jnp.expm1(x), jnp.log(x), jnp.log1p(x), lax.logistic(x)],
    "circular": lambda x: [
        jnp.sin(x),
        jnp.cos(x),
        jnp.tan(x),
        lax.asin(x),
        lax.acos(x),
        lax.atan(x),
        lax.atan2(x, 2.0),
    ],
    "hyperbolic": lambda x: [jnp.sinh(x), jnp.cosh(x), jnp.tanh(x), lax.asinh(x), lax.acosh(x), lax.atanh(x)],
    "error": lambda x: [lax.erf(x), lax.erfc(x)],
    "integer": lambda x: [
        (jnp.abs(-(i := jnp.nan_to_num(x, posinf=9, neginf=-9).astype(jnp.int32))) * 3 - i & 7 | 16),
        jnp.maximum(i, 2) ** 2,
        jnp.minimum((x > 0).astype(jnp.int32) - 2, i),
        (i.astype(jnp.uint32) > 5).astype(jnp.int32),
    ],
}


@pytest.mark.parametrize("kind", OPERATIONS)
@pytest.mark.grid
def test_operations(backend, kind):
    x = np.resize(np.float32([0, 1e-5, 0.3, 0.5, 1, 1.5, 2.5, 7, 20, np.inf, np.nan]), (8, 32)) * np.float32(
        [[1], [-1]] * 4
    )
    got = through_identity(backend, OPERATIONS[kind], x, out_dtype=None if kind in ("compare", "integer") else F32)
    for i, (own, want) in enumerate(zip(got, in_float64(OPERATIONS[kind], x), strict=True)):
        np.testing.assert_allclose(own, want, rtol=1e-5, atol=1e-37, err_msg=str(i))


def test_those_cover_the_math_library():
    program = str(jax.make_jaxpr(lambda x: [f(x) for f in OPERATIONS.values()])(1.0))
    assert all(f"= {name} " in program or f"= {name}[" in program for name in instructions.LIBRARY)


def test_what_the_kernel_lacks_is_left_to_xla(backend):
    def f(a, b):
        return jaxgemm.matmul(a, b, epilogue=lambda acc: lax.lgamma(acc * acc + 1), backend=backend)

    assert_like(f, lambda a, b: lax.lgamma((a @ b) ** 2 + 1), A, B)
    (plan,) = jaxgemm.explain(f, A, B, device="h100")
    assert plan.backend == backend and (backend == "xla" or "lgamma" in plan.reason)


@pytest.mark.parametrize(
    "epilogue, message",
    [
        (jax.nn.softmax, "uses reduce_max"),
        (lambda acc: acc - acc.mean(0), "uses reduce_sum"),
        (jnp.cumsum, "uses reshape"),
        (lambda acc: jnp.cumsum(acc, 1), "uses cumsum"),
        (jnp.transpose, "uses transpose"),
        (lambda acc: acc[::-1], "uses rev"),
        (lambda acc: acc[:, :4], "uses slice"),
        (lambda acc: acc @ acc.T, "uses transpose"),
        (lambda acc: acc.argmax(1), "uses argmax"),
        (jax.nn.logsumexp, "uses reduce_max"),
        (lambda acc: acc + jnp.ones((2, 1, 1)), "must keep the product's shape"),
        (lambda acc: (jax.debug.print("{}", acc), acc)[1], "side effects"),
        (lambda acc: None, "must return or reduce arrays"),
    ],
)
def test_a_function_that_is_not_elementwise_raises(epilogue, message):
    with pytest.raises(ValueError, match=message):
        jaxgemm.matmul(A, B, epilogue=epilogue)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"epilogue": "gelu"}, TypeError, "epilogue must be a function"),
        ({"operands": (A,)}, ValueError, "need an epilogue"),
        ({"epilogue": jnp.add, "operands": np.ones(N)}, TypeError, "operands must be a tuple"),
        ({"epilogue": jnp.add, "operands": ([1.0],)}, TypeError, r"operands\[0\] must be an array"),
        (
            {"epilogue": jnp.add, "operands": (np.ones(M),)},
            ValueError,
            r"operands\[0\] must broadcast .*\(70, 72\).*\(70,\)",
        ),
        ({"epilogue": jnp.add, "operands": (np.ones(N),), "in_place": True}, ValueError, "in_place needs an operand"),
        ({"epilogue": jnp.tanh, "residual_name": 1}, TypeError, "residual_name must be a string"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jaxgemm.matmul(A, B, **options)


SIZES, OFFSET = np.int32([3, 20, 0, 41]), 1  # Rows 3 to 64 are live.
GROUP_OF_ROW = np.repeat([0, 2], [20, 41])
W = eighths(1, 3, K, N)


def poisoned(x):
    x = x.copy()
    x[:3] = x[64:] = np.nan
    return x


def ragged_reference(epilogue, per_group):
    """Applies `epilogue` to the live rows alone, and pads what has rows with zeros."""

    def live(i, x):
        return x.reshape(3, -1)[GROUP_OF_ROW] if i in per_group else x[3:64] if x.shape[:1] == (M,) else x

    def reference(x, w, *operands):
        out = epilogue(jnp.einsum("mk,mkn->mn", x[3:64], w[GROUP_OF_ROW]), *(live(*own) for own in enumerate(operands)))
        return jax.tree.map(
            lambda y: jnp.pad(y, [(3, M - 64)] + [(0, 0)] * (y.ndim - 1)) if y.shape[:1] == (61,) else y, out
        )

    return reference


@pytest.mark.quick
def test_ragged_operands_and_dead_rows(backend):
    def epilogue(acc, bias, scale, col, row, full):
        return jax.nn.gelu(acc * scale + bias + col) / (row + 1) + full + 1

    def f(x, w, *operands):
        return jaxgemm.ragged_dot(
            x, w, SIZES, group_offset=OFFSET, epilogue=epilogue, operands=operands, backend=backend
        )

    w, bias = W.copy(), eighths(2, 3, N)
    w[1] = bias[1] = np.nan  # The empty group's.
    operands = (
        bias,
        eighths(3, 3, 1, 1, dtype=F32),
        eighths(4, N),
        poisoned(eighths(5, M, 1, dtype=F32)),
        poisoned(eighths(6, M, N)),
    )
    assert_like(f, ragged_reference(epilogue, {0, 1}), poisoned(A), w, *operands)


def test_ragged_reductions_skip_dead_rows(backend):
    def epilogue(acc, bias):
        y = acc + bias - 9
        return y.sum(0), y.max(1), y.max(), y.sum()

    def f(x, w, bias):
        return jaxgemm.ragged_dot(
            x, w, SIZES, group_offset=OFFSET, epilogue=epilogue, operands=(bias,), backend=backend
        )

    assert_like(f, ragged_reference(epilogue, {0}), poisoned(A), W, eighths(2, 3, 1, N))


@pytest.mark.parametrize(
    "scale",
    [lambda r, t: r[:, :1] * t, lambda r, t: jax.nn.sigmoid(r[:, 0] * t).reshape(-1, 1), lambda r, t: r[:, ::-1] * t],
)
def test_dead_rows_of_a_rearranged_operand_reach_no_gradient(scale):
    def f(r, t):
        return jaxgemm.ragged_dot(A, W, SIZES, group_offset=OFFSET, epilogue=lambda acc: acc * scale(r, t))

    reference = functools.partial(
        ragged_reference(lambda acc, r, t: acc * scale(r, t), ()), A.astype(F32), W.astype(F32)
    )
    assert_like(f, reference, poisoned(eighths(2, M, N, dtype=F32)), np.float32(2))


def test_a_dropout_mask_arrives_as_booleans():
    def f(key):
        return jaxgemm.matmul(A, B, epilogue=lambda acc: jnp.where(jax.random.bernoulli(key, 0.5, acc.shape), acc, 0))

    key = jax.random.key(0)
    assert_close(f(key), np.asarray(jax.random.bernoulli(key, 0.5, (M, N))) * in_float64(jnp.matmul, A, B))
    assert [port.dtype for port in jaxgemm.explain(f, key, device="h100")[0].problem.epilogue.operands] == [bool]


def test_as_many_rows_as_groups(backend):
    x, w, sizes, values = np.zeros((3, 8), BF16), np.zeros((3, 8, 8), BF16), np.int32([0, 3, 0]), eighths(0, 3, 8)
    f = functools.partial(jaxgemm.ragged_dot, x, w, sizes, epilogue=jnp.add, backend=backend)
    with pytest.raises(ValueError, match=r"\(1, 3, 8\) for rows, or to \(3, 1, 8\) for groups"):
        f(operands=(values,))
    np.testing.assert_array_equal(f(operands=(values[None],)), values)
    np.testing.assert_array_equal(f(operands=(values[:, None],)), values[[1, 1, 1]])


@pytest.mark.quick
def test_weight_gradient_added_to_a_float32_buffer(backend):
    def accumulate(buffer, x, sizes):
        return jaxgemm.ragged_dot_general(
            x, x, sizes, oracle.WEIGHT_GRADIENT, None, F32, epilogue=jnp.add, operands=(buffer,), backend=backend
        )

    out = jax.jit(accumulate, donate_argnums=0)(jnp.ones((2, 128, 128)), np.ones((257, 128), BF16), np.int32([257, 0]))
    assert (out[0] == 258).all() and (out[1] == 1).all()
