"""`sort_by_expert`, `dispatch` and `combine`. The sort has kernels only on a real GPU, and is XLA's elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.oracle import BF16, F16, F32, assert_close, assert_like, eighths, in_float64, normal, with_gradients
from tests.test_moe import EXPERTS, PLAIN_STEP, TOKENS, TOP_K, check, choices, inputs, poisoned, slow, step
from tests.test_residuals import saved


def assert_sorted(routing, ids, experts):
    keys = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = np.argsort(keys, kind="stable")
    want = (
        np.bincount(keys, minlength=experts + 1)[:experts],
        np.where(keys[order] < experts, order // max(ids.shape[-1], 1), np.prod(ids.shape[:-1], dtype=int)),
        np.where(keys < experts, np.argsort(order), ids.size).reshape(ids.shape),
    )
    for x, y in zip(routing, want, strict=True):
        np.testing.assert_array_equal(x, y.astype(np.int32), strict=True)


def distributions(shape, experts):
    rng = np.random.default_rng(experts)
    even = rng.integers(0, experts, shape)
    yield even
    yield np.minimum(rng.zipf(1.5, shape), experts) - 1
    yield np.where(rng.random(shape) < 0.2, even, rng.choice([-1, experts, -(2**31), 2**31 - 1], shape))
    yield np.sort(even, None)[::-1].reshape(shape)
    yield np.full(shape, experts - 1)
    yield np.full(shape, -1)


# One kernel sorts up to 1024 choices, and two sort more. Past what `limits.can_sort` allows, XLA does.
@pytest.mark.parametrize(
    "shape, experts",
    [
        ((1, 1), 1),
        pytest.param((43, 3), 129, marks=pytest.mark.quick),
        ((2, 5, 8), 2049),
        ((683, 3), 8),
        *[pytest.param((256, 8), experts, marks=slow) for experts in (1, 128, 2048)],
        *[pytest.param((8192, 8), experts, marks=slow) for experts in (2, 128, 512)],
        *[pytest.param((200001, 1), experts, marks=slow) for experts in (1, 257, 2048)],
        pytest.param((1, 8), 128, marks=slow),
        pytest.param((3, 1000), 33, marks=slow),
        pytest.param((13108, 10), 512, marks=slow),
        pytest.param((2**18, 8), 256, marks=slow),
        pytest.param((2**22 + 1, 1), 8, marks=slow),
    ],
    ids=str,
)
def test_the_sort_is_stable(shape, experts):
    for ids in distributions(shape, experts):
        assert_sorted(jaxgemm.sort_by_expert(ids.astype(np.int32), experts), ids, experts)


@pytest.mark.parametrize("shape, experts", [((0, 2), 3), ((4, 0), 3), ((4, 2), 0), ((3,), 4)], ids=str)
def test_empty_shapes_and_a_lone_token(shape, experts):
    ids, x = choices(*shape), np.ones((*shape[:-1], 2), F32)
    routing = jaxgemm.sort_by_expert(ids, experts)
    assert_sorted(routing, ids, experts)
    out = jaxgemm.combine(jaxgemm.dispatch(x, routing), routing, np.ones(shape, F32))
    np.testing.assert_array_equal(out, x * ((ids >= 0) & (ids < experts)).sum(-1, keepdims=True))


@pytest.mark.parametrize("dtype", [np.int8, np.uint32])
def test_a_traced_offset_and_other_integers(dtype):
    ids = choices(50, 4, low=-128, high=128).astype(dtype)
    sort = jax.jit(lambda ids, offset: jaxgemm.sort_by_expert(ids, 60, expert_offset=offset))
    for offset in (0, 100, -20, 2**31 - 1, -(2**31)):
        assert_sorted(sort(ids, np.int32(offset)), np.where(ids < 0, -1, ids.astype(np.int64) - offset), 60)


def test_a_mapped_sort():
    ids = choices(2, 9, 3)
    routings = jax.vmap(lambda ids: jaxgemm.sort_by_expert(ids, EXPERTS))(ids)
    for i, own in enumerate(ids):
        assert_sorted([np.asarray(x)[i] for x in routings], own, EXPERTS)


IDS = choices(2, 9, 3, low=-3)
IDS[0, 0] = -1
IS_LIVE = (IDS >= 0) & (IDS < EXPERTS)


@pytest.fixture(scope="module")
def routing():
    return jax.device_get(jaxgemm.sort_by_expert(IDS, EXPERTS))


def plain_combine(rows, routing, weights):
    return jnp.einsum("...k,...kr,rh->...h", weights, jax.nn.one_hot(routing.positions, len(rows)), rows)


@pytest.mark.quick
def test_dispatch(routing):
    def reference(x):
        return jax.nn.one_hot(routing.tokens, 18) @ x.reshape(18, 5)

    assert_like(lambda x: jaxgemm.dispatch(x, routing), reference, normal(0, 2, 9, 5), error=0, gradient_error=0)


@pytest.mark.parametrize("dtype, weights_dtype", [(BF16, F32), pytest.param(F16, F16, marks=slow), (BF16, None)])
def test_combine_rounds_once(routing, dtype, weights_dtype):
    weights = [normal(1, *IDS.shape, dtype=weights_dtype)] if weights_dtype else []
    out, _ = assert_like(
        lambda rows, *weights: jaxgemm.combine(rows, routing, *weights),
        lambda rows, *weights: plain_combine(rows, routing, *weights or [np.ones(IDS.shape)]),
        normal(0, IDS.size, 5, dtype=dtype),
        *weights,
        error=2.0**-18,
        gradient_error=2.0**-18,
    )
    assert out.dtype == dtype


def test_combine_widens_small_integers(routing):
    out = jaxgemm.combine(np.full((IDS.size, 1), 100, np.int8), routing)
    np.testing.assert_array_equal(out, 100 * IS_LIVE.sum(-1, np.int32, keepdims=True), strict=True)


def test_combine_saves_no_wide_copy_of_the_rows(routing):
    arrays = normal(0, IDS.size, 5), normal(1, *IDS.shape, dtype=F32)
    kept = saved(lambda rows, weights: jaxgemm.combine(rows, routing, weights), *arrays)
    assert [dtype for shape, dtype in kept if shape[-1:] == (5,)] == ["bfloat16"]


def test_nan_in_what_no_expert_uses_reaches_nothing(routing):
    @jax.jit
    def run(x, rows, weights):
        def f(x, rows, weights):
            return jaxgemm.dispatch(x, routing), jaxgemm.combine(rows, routing, weights), jaxgemm.combine(rows, routing)

        out, pull = jax.vjp(f, x, rows, weights)
        return out, pull((rows, x, x))

    arrays = eighths(0, 2, 9, 4), eighths(1, IDS.size, 4), eighths(2, *IDS.shape)
    bad = map(poisoned, arrays, [~IS_LIVE.any(-1), slice(IS_LIVE.sum(), None), ~IS_LIVE])
    assert_close(run(*bad), jax.device_get(run(*arrays)), 0)


def round_trip(x, weights):
    routing = jaxgemm.sort_by_expert(IDS, EXPERTS)
    return jaxgemm.combine(jnp.sin(jaxgemm.dispatch(x, routing)), routing, weights)


def plain_round_trip(x, weights):
    return jnp.sin(x) * (weights * IS_LIVE).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: lambda *xs: jax.jvp(with_gradients(f), xs, xs), id="jvp of grad"),
        pytest.param(lambda f: with_gradients(with_gradients(f)), id="grad of grad", marks=slow),
        pytest.param(lambda f: lambda x, w: jax.vmap(with_gradients(f), (0, None))(jnp.stack([x, -x]), w), id="vmap"),
    ],
)
def test_transforms(transform):
    arrays = eighths(0, 2, 9, 4, dtype=F32), eighths(1, *IDS.shape, dtype=F32)
    assert_close(jax.jit(transform(round_trip))(*arrays), in_float64(transform(plain_round_trip), *arrays))


def test_no_gradient_scatters(routing):
    def f(x, weights):
        return jaxgemm.combine(jaxgemm.dispatch(x, routing), routing, weights)

    assert "scatter" not in jax.jit(with_gradients(f)).lower(normal(0, 2, 9, 4), normal(1, *IDS.shape)).as_text()


@slow
def test_the_pieces_make_a_layer(backend):
    def layer(x, ids, weights, w_in, w_out):
        routing = jaxgemm.sort_by_expert(ids, EXPERTS)
        z = jaxgemm.ragged_dot(jaxgemm.dispatch(x, routing), w_in, routing.group_sizes, backend=backend)
        gate, up = jnp.split(z, 2, 1)
        rows = jaxgemm.ragged_dot(jax.nn.silu(gate) * up, w_out, routing.group_sizes, backend=backend)
        return jaxgemm.combine(rows, routing, weights)

    check(step(layer), PLAIN_STEP, choices(TOKENS, TOP_K), inputs(biases=False))


X, ROWS = np.ones((2, 9, 4), BF16), np.ones((IDS.size, 4), BF16)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda _: jaxgemm.sort_by_expert(X, 3), TypeError, "expert_ids must hold integers"),
        (lambda _: jaxgemm.sort_by_expert(1, 3), ValueError, r"expert_ids must be \[..., top_k\]"),
        (lambda _: jaxgemm.sort_by_expert(IDS, -1), ValueError, "num_experts must be a static integer"),
        (lambda _: jax.jit(jaxgemm.sort_by_expert)(IDS, 3), ValueError, "num_experts must be a static integer"),
        (lambda _: jaxgemm.sort_by_expert(IDS, 3, expert_offset=IDS), ValueError, "expert_offset must have shape"),
        (lambda _: jaxgemm.sort_by_expert(IDS, 3, backend="hopper"), ValueError, "backend must be None or"),
        (lambda routing: jaxgemm.dispatch(X, tuple(routing)), TypeError, "routing must be what sort_by_expert"),
        (lambda routing: jaxgemm.dispatch(X[0], routing), ValueError, r"for tokens of shape \(2, 9\)"),
        (lambda routing: jaxgemm.combine(ROWS[1:], routing), ValueError, "with 54 rows"),
        (lambda routing: jaxgemm.combine(ROWS, routing, X), ValueError, "weights must have the shape of expert_ids"),
    ],
)
def test_bad_arguments(routing, call, error, message):
    with pytest.raises(error, match=message):
        call(routing)
