"""The contract of ragged_dot and ragged_dot_general, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm
from tests import oracle
from tests.oracle import BF16, F16, F32, WEIGHT_GRADIENT, assert_product, assert_ragged, normal, value_and_grads


def operands(m, groups, k, n, dtype=BF16):
    return normal(0, m, k, dtype=dtype), normal(1, groups, k, n, dtype=dtype), normal(2, m, n, dtype=dtype)


def run(backend, x, w, ct, sizes, offset=None, **options):
    def f(x, w, sizes, offset):
        return jaxgemm.ragged_dot(x, w, sizes, group_offset=offset, backend=backend, **options)

    return value_and_grads(f, x, w, ct, np.asarray(sizes, np.int32), offset)


@pytest.mark.parametrize(
    "m, k, n, sizes",
    [
        pytest.param(16, 64, 32, [8, 0, 8, 0], id="empty groups", marks=pytest.mark.quick),
        pytest.param(0, 224, 256, [0, 0, 0, 0], id="no rows"),
        pytest.param(40, 64, 64, [0, 0, 0], id="all groups empty"),
        pytest.param(8, 16, 16, [], id="no groups"),
        pytest.param(64, 64, 64, [16, 16], id="dead tail"),
        pytest.param(512, 64, 160, [257, 255], id="partial column tile"),
        pytest.param(512, 64, 160, [256, 256], id="partial column tile, whole row tiles"),
        pytest.param(150, 32, 32, [0, 150, 0], id="one group has everything"),
        pytest.param(97, 61, 43, [30, 1, 59], id="unaligned widths", marks=pytest.mark.quick),
        pytest.param(50, 96, 176, [20, 30], id="tensor-parallel widths"),
        pytest.param(1, 1, 1, [1], id="ones"),
        pytest.param(1, 64, 72, [0, 1], id="one row"),
        pytest.param(9, 0, 8, [4, 4], id="no K"),
        pytest.param(70, 16, 16, [20, -9, 30], id="negative size"),
        pytest.param(71, 16, 16, [50, 50, 50], id="sizes past the end"),
        pytest.param(70, 16, 16, [7, 2**31 - 1, 2**31 - 1, -(2**31), 5], id="sizes that overflow"),
    ],
)
@pytest.mark.grid
def test_value_and_gradients(backend, m, k, n, sizes):
    x, w, ct = operands(m, len(sizes), k, n)
    assert_ragged(run(backend, x, w, ct, sizes), x, w, ct, sizes)


@pytest.mark.parametrize("dtype, out_dtype", [(F16, F16), (BF16, F32), (F16, F32)])
@pytest.mark.grid
def test_dtypes(backend, dtype, out_dtype):
    (x, w, _), sizes = operands(100, 3, 72, 40, dtype), [37, 0, 51]
    ct = normal(2, 100, 40, dtype=out_dtype)
    ct[88:] = jnp.finfo(out_dtype).max  # Dead, so it must not set the scale of the live rows.
    results = run(backend, x, w, ct, sizes, preferred_element_type=out_dtype)
    assert [r.dtype for r in results] == [out_dtype, dtype, dtype]
    assert_ragged(results, x, w, ct, sizes, operand_error=float(jnp.finfo(dtype).eps) * (dtype != out_dtype))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_gradients_of_a_float32_weight_gradient(backend, dtype):
    (x, _, y), sizes = operands(40, 3, 16, 24, dtype), np.array([9, 0, 25])
    ct = normal(3, 3, 16, 24, dtype=F32) * np.float32([[[1e3]], [[1e38 / 8]], [[1e-2]]])

    def f(x, y):
        return jaxgemm.ragged_dot_general(x, y, sizes, WEIGHT_GRADIENT, preferred_element_type=F32, backend=backend)

    out, dx, dy = value_and_grads(f, x, y, ct)
    assert_product(out, oracle.ragged_k(sizes), x, y)
    assert_product(dx, oracle.ragged_m(sizes), y, ct.mT, operand_error=float(jnp.finfo(dtype).eps))
    assert_product(dy, oracle.ragged_m(sizes), x, ct, operand_error=float(jnp.finfo(dtype).eps))


def test_transposed_weights(backend):
    (x, w, ct), sizes = operands(100, 3, 72, 40), [37, 2, 51]
    out, dx, dw = run(backend, x, w.mT, ct, sizes, trans_rhs=True)
    assert_ragged((out, dx, dw.mT), x, w, ct, sizes)


@pytest.mark.quick
def test_nan_outside_a_group_reaches_nothing(backend):
    (x, w, ct), sizes = operands(256, 3, 128, 128), [100, 0, 30]
    x[130:] = ct[130:] = w[1] = np.nan
    assert_ragged(run(backend, x, w, ct, sizes), x, w, ct, sizes)


def test_nan_in_one_group_stays_there(backend):
    (x, w, ct), sizes = operands(100, 3, 64, 64), [13, 20, 67]
    x[13:33] = ct[13:33] = np.nan
    out, dx, dw = map(np.array, run(backend, x, w, ct, sizes))
    for poisoned in (out[13:33], dx[13:33], dw[1], x[13:33], ct[13:33]):
        assert np.isnan(poisoned.astype(F32)).all()
        poisoned[:] = 0
    assert_ragged((out, dx, dw), x, w, ct, sizes)


def test_dead_rows_are_written_on_every_call(backend):
    (x, w, ct), sizes = operands(64, 2, 64, 64), [16, 16]
    for _ in range(2):
        dirty = [jnp.full(a.shape, jnp.nan, BF16).block_until_ready() for a in (x, w, ct) * 4]
        del dirty
        assert_ragged(run(backend, x, w, ct, sizes), x, w, ct, sizes)


def test_rows_at_a_boundary_get_their_own_group(backend):
    w = np.broadcast_to(np.arange(1, 4)[:, None, None], (3, 128, 128)).astype(BF16)
    out = jaxgemm.ragged_dot(np.ones((323, 128), BF16), w, np.array([128, 130, 65]), backend=backend)
    np.testing.assert_array_equal(out.astype(F32).T, np.tile(np.repeat([128, 256, 384], [128, 130, 65]), (128, 1)))


def test_float32_weight_gradient_is_not_rounded_on_the_way(backend):
    ones = np.ones((257, 128), BF16)
    dw = jaxgemm.ragged_dot_general(ones, ones, np.array([257]), WEIGHT_GRADIENT, None, F32, backend=backend)
    np.testing.assert_array_equal(dw + 1, np.full((1, 128, 128), 258))


@pytest.mark.parametrize("offset", [np.int32(1), np.array([2]), np.int32(3), np.int32(-1), np.int32(2**31 - 1)])
@pytest.mark.grid
def test_traced_group_offset(backend, offset):
    (x, w, ct), sizes = operands(10, 2, 64, 64), [1, 2, 3, 4]
    assert_ragged(run(backend, x, w, ct, sizes, offset), x, w, ct, sizes, offset.item())


def test_weight_gradient_of_local_groups(backend):
    (x, _, y), sizes = operands(10, 0, 16, 24), np.array([1, 2, 3, 4])
    out = jaxgemm.ragged_dot_general(x, y, sizes, WEIGHT_GRADIENT, group_offset=1, num_groups=2, backend=backend)
    assert_product(out, oracle.ragged_k(sizes, 2, 1), x, y)


@pytest.mark.parametrize("sizes", [np.uint8([200, 90]), np.int8([-3, 127]), np.uint32([5, 2**32 - 1]), [3, 2**32 + 1]])
def test_sizes_of_any_integer_type(sizes):
    x, w, _ = operands(300, 2, 8, 8)
    assert_product(jaxgemm.ragged_dot(x, w, np.asarray(sizes)), oracle.ragged_m(sizes), x, w)


@pytest.mark.slow(backend="hopper")
def test_results_repeat_and_match_the_forward_pass_of_a_gradient(backend):
    (x, w, ct), sizes = operands(200, 3, 136, 72), [70, 1, 120]
    first, second = run(backend, x, w, ct, sizes), run(backend, x, w, ct, sizes)
    alone = jaxgemm.ragged_dot(x, w, np.array(sizes), backend=backend)
    for a, b in zip((*first, first[0]), (*second, alone), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def test_x64_mode(backend):
    (x, w, ct), sizes = operands(40, 2, 16, 16), [9, 25]
    with jax.enable_x64():
        f = functools.partial(jaxgemm.ragged_dot, backend=backend)
        assert_ragged(value_and_grads(f, x, w, ct, jnp.array(sizes, jnp.int64)), x, w, ct, sizes)


@pytest.mark.quick
def test_strict_promotion_modes(backend):
    (x, w, ct), sizes = operands(41, 2, 16, 16), [9, 25]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = run(backend, x, w, ct, sizes, np.int32(0))
    assert_ragged(results, x, w, ct, sizes)


def test_float32_weights_are_not_rounded(hopper):
    w = np.tile(np.float32([[1 + 2**-9], [-1]]), (1, 4, 8))
    out = jaxgemm.ragged_dot(np.ones((8, 8), BF16), w, np.array([8]), preferred_element_type=BF16)
    np.testing.assert_array_equal(out.astype(F32), 2**-7)


@pytest.mark.parametrize(
    "lhs, rhs, sizes, dimensions, ragged, grouped",
    [
        pytest.param((2, 9, 8), (3, 2, 8, 4), (2, 3), (((2,), (2,)), ((0,), (1,))), 1, [0], id="batch"),
        pytest.param((2, 9, 8), (3, 8, 4), (2, 3), (((2,), (1,)), ((), ())), 1, [0], id="outer rows"),
        pytest.param((9, 2, 8), (8, 3, 4, 2), (3,), (((2,), (0,)), ((), ())), 0, [1], id="inner rows, odd weights"),
        pytest.param((8, 9), (3, 8, 4), (3,), (((0,), (1,)), ((), ())), 1, [0], id="ragged minor axis"),
        pytest.param((8, 9), (9, 4), (3,), (((1,), (0,)), ((), ())), 1, [], id="contracting"),
        pytest.param((2, 9, 8), (2, 9, 4), (2, 3), (((1,), (1,)), ((0,), (0,))), 1, [], id="contracting, batch"),
        pytest.param((2, 9, 8), (2, 9, 4), (2, 3), (((0, 1), (0, 1)), ((), ())), 1, [], id="two contracting"),
        pytest.param((9, 5, 8), (9, 8, 4), (3,), (((2,), (1,)), ((0,), (0,))), 0, [], id="ragged batch"),
    ],
)
@pytest.mark.grid
def test_general_dimension_numbers(backend, lhs, rhs, sizes, dimensions, ragged, grouped):
    """Small integers make every result exact. The reference masks a dense product per group."""
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-2, 3, shape).astype(BF16) for shape in (lhs, rhs))
    sizes = np.array([[2, 0, 5], [3, 4, 1]] if len(sizes) == 2 else [2, 0, 5])
    member = (np.arange(9) >= (sizes.cumsum(-1) - sizes)[..., None]) & (np.arange(9) < sizes.cumsum(-1)[..., None])

    def reference(x, y):
        parts = []
        for g in range(3):
            mask = lax.broadcast_in_dim(member[..., g, :], lhs, (0, ragged)[-sizes.ndim :])
            own = lax.slice_in_dim(y, g, g + 1, axis=grouped[0]) if grouped else y
            parts.append(lax.dot_general(jnp.where(mask, x, 0), own, dimensions))
        return jnp.stack(parts) if ragged in dimensions[0][0] else sum(parts)

    numbers = lax.RaggedDotDimensionNumbers(dimensions, [ragged], grouped)
    shape = jax.eval_shape(lambda: lax.ragged_dot_general(x, y, sizes, numbers)).shape
    ct = rng.integers(-2, 3, shape).astype(BF16)
    got = value_and_grads(lambda x, y: jaxgemm.ragged_dot_general(x, y, sizes, numbers, backend=backend), x, y, ct)
    want = value_and_grads(lambda x, y: reference(x, y).reshape(shape), *(a.astype(F32) for a in (x, y, ct)))
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a.astype(F32), b, strict=True)


@pytest.mark.quick
def test_float32_empty_groups_get_no_gradient():
    (x, w, _), sizes = operands(32, 18, 64, 43, F32), [5, 6, 5, 6, 5, 5] + [0] * 12
    ct = np.ones((32, 43), F32)
    assert_ragged(run(None, x, w, ct, sizes, precision="highest"), x, w, ct, sizes)


@pytest.mark.parametrize(
    "lhs, rhs, out",
    [(BF16, jnp.int8, None), (BF16, F32, None), (jnp.int8, jnp.int8, jnp.int32), (jnp.int4, jnp.int4, F32)],
)
def test_other_dtypes_follow_lax(lhs, rhs, out):
    rng, sizes = np.random.default_rng(0), np.array([2, 0, 5])
    x, w = rng.integers(-3, 4, (9, 16)).astype(lhs), rng.integers(-3, 4, (3, 16, 8)).astype(rhs)
    got = jaxgemm.ragged_dot(x, w, sizes, preferred_element_type=out)
    assert got.dtype == jax.eval_shape(lambda: lax.ragged_dot(x, w, sizes, preferred_element_type=out)).dtype
    np.testing.assert_array_equal(np.asarray(got, np.float64), oracle.ragged_m(sizes)(x.astype(float), w.astype(float)))
