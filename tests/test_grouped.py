"""Independent products in one launch, against the same products one by one in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm import Config
from jaxgemm._backends.hopper.geometry import Geometry
from tests.oracle import APPROXIMATE, BF16, F16, F32, assert_close, assert_like, eighths, normal, with_gradients

slow = pytest.mark.slow
slow_if_interpreted = pytest.mark.slow(backend="hopper")

SIZES = [(70, 136, 72), (130, 16, 200), (1, 64, 8)]  # M, N and K.
SMALL = [(64 * (1 + i % 7), 128 * (1 + i % 5), 256 * (1 + i % 3)) for i in range(32)]


def factors(sizes, dtype=BF16, make=eighths):
    xs = [make(i, m, k, dtype=dtype) for i, (m, _, k) in enumerate(sizes)]
    return xs, [make(100 + i, k, n, dtype=dtype) for i, (_, n, k) in enumerate(sizes)]


def struct(_, *shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def check(xs, ws, trans_a=False, trans_b=False, **options):
    """Sums of eighths are exact, so each result is rounded once."""

    def plain(xs, ws):
        return [(x.mT if trans_a else x) @ (w.mT if trans_b else w) for x, w in zip(xs, ws, strict=True)]

    ours = functools.partial(jaxgemm.grouped_matmul, trans_a=trans_a, trans_b=trans_b, **options)
    return assert_like(ours, plain, xs, ws, error=0, gradient_error=0)


def check_epilogue(epilogue, xs, ws, operands, error=APPROXIMATE, **options):
    def ours(xs, ws, operands):
        return jaxgemm.grouped_matmul(xs, ws, epilogue=epilogue, operands=operands, **options)

    def plain(xs, ws, operands):
        return [epilogue(x @ w, *own) for x, w, own in zip(xs, ws, operands, strict=True)]

    return assert_like(ours, plain, xs, ws, operands, error=error)


def members(f, *args):
    """For each launch on an H100, how many products share it, or 0 for a product on its own."""
    return [len(plan.problem.members) for plan in jaxgemm.explain(f, *args, device="h100")]


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(SIZES, marks=pytest.mark.quick),
        pytest.param([(5, 7, 3), (0, 8, 8), (8, 0, 8), (8, 8, 0), (67, 129, 65)], marks=slow_if_interpreted),
        pytest.param([(1100, 2100, 136), (3, 8, 4104), (700, 24, 520), (264, 264, 264)], marks=slow),
        pytest.param(SMALL, marks=pytest.mark.large),
        pytest.param([(8 + i, 8 * (1 + i % 9), 8 * (1 + i % 11)) for i in range(70)], marks=pytest.mark.large),
    ],
    ids=["few", "odd and empty", "mixed", "32 small", "too many for a launch"],
)
def test_sizes(backend, sizes):
    check(*factors(sizes), backend=backend)


def test_none_or_one():
    assert jaxgemm.grouped_matmul([], []) == jaxgemm.grouped_matmul((), (), epilogue=jnp.abs, operands=[]) == []
    check(*factors(SIZES[:1]))


@slow_if_interpreted
@pytest.mark.parametrize("trans_a, trans_b", [(True, False), (False, True), pytest.param(True, True, marks=slow)])
def test_transposes(backend, trans_a, trans_b):
    xs, ws = factors(SIZES)
    check([x.T if trans_a else x for x in xs], [w.T if trans_b else w for w in ws], trans_a, trans_b, backend=backend)


@slow_if_interpreted
def test_each_has_its_own_batch(backend):
    shapes = [
        ((3, 9, 16), (3, 16, 24)),
        ((9, 8), (2, 8, 72)),
        ((2, 2, 70, 8), (8, 16)),
        ((16,), (16, 8)),
        ((0, 8, 8),) * 2,
    ]
    check([eighths(1, *a) for a, _ in shapes], [eighths(2, *b) for _, b in shapes], backend=backend)


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=slow), F32])
def test_operands_that_are_copied_together(hopper, dtype):
    """Odd rows and tf32 need copies. A tile then reads past its own matrix, into one that may hold NaN."""
    shapes = [((2, 5, 7), (2, 7, 3)), ((3, 9), (9, 67)), ((2, 66, 13), (13, 5)), ((4, 515), (515, 8))]
    xs, ws = ([eighths(i, *own[i], dtype=dtype) for own in shapes] for i in (0, 1))
    xs[1][:], ws[1][:] = np.nan, np.nan
    got = jaxgemm.grouped_matmul(xs, ws, backend=hopper)
    assert_close(got, [x.astype(float) @ w.astype(float) for x, w in zip(xs, ws, strict=True)], 0)


@slow_if_interpreted
@pytest.mark.parametrize("out_dtype", [None, pytest.param(F32, marks=slow)])
def test_each_has_its_own_dtype(backend, out_dtype):
    dtypes = [BF16, F32, F16, F32, BF16, F16]
    xs, ws = ([x.astype(dtype) for x, dtype in zip(own, dtypes, strict=True)] for own in factors(SIZES * 2))
    out, _ = check(xs, ws, out_dtype=out_dtype, backend=backend)
    assert [x.dtype for x in out] == [out_dtype or dtype for dtype in dtypes]


def test_dtypes_that_no_kernel_takes():
    xs, ws = ([np.arange(6).reshape(shape).astype(t) for t in (np.int32, np.complex64)] for shape in ((2, 3), (3, 2)))
    for got, x, w in zip(jaxgemm.grouped_matmul(xs, ws), xs, ws, strict=True):
        np.testing.assert_array_equal(got, x @ w, strict=True)


@slow
@pytest.mark.parametrize(
    "config",
    [
        Config(128, 256, cluster_m=2),
        Config(256, 128, swap=True, cluster_n=2),
        Config(128, 192, pingpong=True),
        Config(16, 64, pingpong=True, swap=True),
        Config(128, 64, split_k=2),
    ],
    ids=lambda config: config.name,
)
def test_configs(hopper, config):
    xs, ws = factors([(300, 520, 136), *SIZES])
    f = functools.partial(jaxgemm.grouped_matmul, config=config)
    assert_close(f(xs, ws), [x.astype(float) @ w.astype(float) for x, w in zip(xs, ws, strict=True)], 0)
    assert {plan.config for plan in jaxgemm.explain(f, xs, ws)} == {config}


def blas(z, c, bias, alpha, beta):
    return jax.nn.gelu(alpha * z + beta * c + bias)


def blas_operands(sizes, make=eighths):
    return [
        (make(i, m, n), make(i, n), np.float32(1 + i / 4), np.float32(i / 8 - 1)) for i, (m, n, _) in enumerate(sizes)
    ]


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([(70, 80, 72), (9, 16, 136)], marks=pytest.mark.quick),
        pytest.param([(300, 272, 72), (0, 8, 8), (8, 8, 0), (1, 16, 8), (67, 129, 65), (130, 9, 8)], marks=slow),
    ],
    ids=["few", "odd and empty"],
)
def test_each_has_its_own_alpha_beta_and_operands(backend, sizes):
    check_epilogue(blas, *factors(sizes), blas_operands(sizes), backend=backend)


@slow
def test_operands_of_different_kinds_and_batches(backend):
    xs = [eighths(i, *shape) for i, shape in enumerate([(2, 70, 8), (9, 16), (3, 9, 8), (20, 8)])]
    ws = [eighths(i, *shape) for i, shape in enumerate([(2, 8, 16), (16, 80), (3, 8, 32), (8, 48)])]
    operands = [(eighths(i, *shape),) for i, shape in enumerate([(2, 1, 16), (80,), (32,), (20, 1)])]
    check_epilogue(lambda z, scale: jnp.tanh(z * scale), xs, ws, operands, backend=backend)


@slow
def test_reductions_and_several_results(backend):
    def epilogue(z):
        y = jnp.tanh(z)
        return {"y": y, "rows": (y * y).sum(-1), "columns": (y * y).sum(-2), "all": y.sum()}

    sizes = [(70, 136, 72), (128, 64, 200), (200, 24, 8)]
    check_epilogue(epilogue, *factors(sizes), [()] * 3, error=8 * APPROXIMATE, backend=backend)


@slow_if_interpreted
def test_nan_stays_in_its_product(backend):
    def first(xs, ws):
        return jaxgemm.grouped_matmul(xs, ws, backend=backend)[0]

    xs, ws = factors(SIZES)
    xs[1][:], ws[2][:] = np.nan, np.nan
    assert [bool(np.isnan(y).any()) for y in jaxgemm.grouped_matmul(xs, ws, backend=backend)] == [False, True, True]
    _, (dxs, dws) = with_gradients(first)(xs, ws)
    assert np.isfinite(dxs[0]).all() and not any(x.any() for x in dxs[1:] + dws[1:])


@slow
@pytest.mark.parametrize("wanted", [3, 1])
def test_the_same_bits_twice_and_in_a_gradient(hopper, wanted):
    sizes = [(70, 80, 520), (9, 16, 136), (130, 272, 1032)]
    (xs, ws), operands = factors(sizes, make=normal), blas_operands(sizes)

    def f(some):
        return jaxgemm.grouped_matmul(xs, some + ws[wanted:], epilogue=blas, operands=operands)

    for first, second, third in zip(f(ws[:wanted]), f(ws[:wanted]), jax.vjp(f, ws[:wanted])[0], strict=True):
        assert first.tobytes() == second.tobytes() == third.tobytes()


def test_a_gradient_of_some_products_keeps_the_order_of_all_sums():
    def forward(differentiate, xs, ws):
        def f(w):
            return jaxgemm.grouped_matmul(xs, [w, *ws[1:]], epilogue=lambda z: jnp.tanh(z).sum(0))

        return jax.vjp(f, ws[0]) if differentiate else f(ws[0])

    arrays = factors([(64, 256, 256), (256, 1024, 256), (16, 64, 64)], make=struct)
    alone, under = (jaxgemm.explain(functools.partial(forward, own), *arrays, device="h100") for own in (False, True))
    assert (len(alone), len(under)) == (1, 2)
    assert len({Geometry(plan.problem, plan.config).summing_order for plan in alone + under}) == 1


def test_small_products_share_a_launch_and_so_do_their_gradients():
    xs, ws = factors(SMALL, make=struct)
    assert members(jaxgemm.grouped_matmul, xs, ws) == [32]
    assert (
        members(
            lambda *args: jax.vjp(jaxgemm.grouped_matmul, *args[:2])[1](args[2]),
            xs,
            ws,
            jax.eval_shape(jaxgemm.grouped_matmul, xs, ws),
        )
        == [32] * 2
    )


def test_python_numbers_and_batches_do_not_split_a_launch():
    def f(xs, ws):
        return jaxgemm.grouped_matmul(xs, ws, epilogue=jnp.multiply, operands=[(i + 0.5,) for i in range(4)])

    xs, ws = factors(SMALL[:4], make=struct)
    assert (
        members(f, xs, ws)
        == members(f, [struct(0, 3, *xs[0].shape), *xs[1:]], [struct(0, 3, *ws[0].shape), *ws[1:]])
        == [4]
    )


@pytest.mark.parametrize("other", [(8192, 8192, 8192), (256, 256, 65536), (0, 8, 8)], ids=["large", "long", "empty"])
def test_a_product_that_is_faster_alone_runs_alone(other):
    assert members(jaxgemm.grouped_matmul, *factors([other, *SMALL[:8]], make=struct)) == [8, 0]


def test_unused_products_do_not_run():
    assert members(lambda xs, ws: jaxgemm.grouped_matmul(xs, ws)[2:], *factors(SMALL[:8], make=struct)) == [6]


X, W = np.ones((2, 3)), np.ones((3, 4))


@pytest.mark.parametrize(
    "lhs, rhs, keywords, error, message",
    [
        (X, [W], {}, TypeError, "lhs_list must be a list with an item for each product, got ndarray"),
        ([X, X], [W], {}, ValueError, "rhs_list must have an item for each of the 2 in lhs_list, got 1"),
        ([X, [1]], [W, W], {}, TypeError, r"lhs_list\[1\] must be an array, got list"),
        ([X, X], [W, X], {}, ValueError, r"for lhs_list\[1\] and rhs_list\[1\]: .* same K, got 3 and 2"),
        ([X], [W], {"operands": [(1,)]}, ValueError, "need an epilogue"),
        ([X], [W], {"epilogue": jnp.add, "operands": []}, ValueError, "operands must have an item for each"),
        ([X], [W], {"epilogue": jnp.add, "operands": [W]}, TypeError, r"operands\[0\] must be a tuple"),
        ([X], [W], {"epilogue": jnp.add, "operands": [(W,)]}, ValueError, r"lhs_list\[0\].* must broadcast"),
        ([X.astype(np.int8)] * 2, [W.astype(np.int8)] * 2, {"backend": "hopper"}, TypeError, "cannot run"),
        ([X] * 2, [W] * 2, {"config": Config(100, 64)}, ValueError, "block_m must be a multiple"),
    ],
)
def test_bad_arguments(lhs, rhs, keywords, error, message):
    with pytest.raises(error, match=message):
        jaxgemm.grouped_matmul(lhs, rhs, **keywords)
