"""The values and gradients of `moe` on both back ends, against a loop over the experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.oracle import BF16, F16, F32, ROUNDED, assert_close, eighths, in_float64, normal, with_gradients
from tests.test_layers import gpt_oss, options, plain_glu, projections

slow = pytest.mark.slow
slow_if_interpreted = pytest.mark.slow(backend="hopper")
TOKENS, TOP_K, EXPERTS = 37, 3, 5


def plain_moe(x, ids, weights, w_in, w_out, b_in=None, b_out=None, *, layout="halves", activation=jax.nn.silu):
    def add_expert(total, expert):
        number, w_in, w_out, b_in, b_out = expert
        y = plain_glu(layout, activation, x, w_in, b_in) @ w_out + (0 if b_out is None else b_out)
        return total + jnp.where(ids == number, weights, 0).sum(-1, keepdims=True) * y, None

    zeros = jnp.zeros((*x.shape[:-1], w_out.shape[-1]))
    return jax.lax.scan(add_expert, zeros, (jnp.arange(len(w_out)), w_in, w_out, b_in, b_out))[0]


def choices(*shape, low=-1, high=EXPERTS + 1):
    """By default, some are of no expert."""
    return np.random.default_rng(shape).integers(low, high, shape, np.int32)


def inputs(shape=(TOKENS, TOP_K), experts=EXPERTS, h=24, n=40, layout="halves", dtype=BF16, biases=True):
    """The arguments that have gradients, by name, for ids of this `shape`."""
    arrays = {
        "x": eighths(0, *shape[:-1], h, dtype=dtype),
        "weights": eighths(7, *shape, dtype=F32, largest=8),
        "w_in": projections(1, layout, experts, h, n, dtype=dtype),
        "w_out": eighths(5, experts, n, h, dtype=dtype),
    }
    if biases:
        arrays |= {"b_in": projections(3, layout, experts, n, dtype=dtype), "b_out": eighths(6, experts, h, dtype=F32)}
    return arrays


def moe(x, ids, weights, **others):
    """Has the names of `plain_moe`, and its default layout."""
    return jaxgemm.moe(x, ids, weights, **{"gate_layout": "halves", **others})


def step(f, **settings):
    """Makes a function of the ids and the other arrays, which returns the result and all gradients."""
    return lambda ids, arrays: with_gradients(lambda arrays: f(ids=ids, **arrays, **settings))(arrays)


def assert_step(got, want, arrays, error=ROUNDED):
    # Each choice's row is rounded before the sum. So where a token's rows are large, those of its values that
    # cancel have the error of the token's typical value, and not of the whole array's.
    squares = np.asarray(want[0]) ** 2
    scale = np.sqrt(squares.mean(-1, keepdims=True) / squares.mean()) if squares.any() else 1
    assert_close(got[0], want[0], error / 2 * np.maximum(scale, 1))
    assert_close(got[1], want[1], error)
    assert jax.tree.map(lambda x: x.dtype, got[1]) == jax.tree.map(lambda x: x.dtype, (arrays,))


def check(ours, plain, ids, arrays, error=ROUNDED):
    got = jax.jit(ours)(ids, arrays)
    assert_step(got, in_float64(plain, ids, arrays), arrays, error)
    return got


def assert_same_bits(got, want):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.isfinite(np.asarray(y, F32)).all()
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


def transposed(f):
    """`f`, which takes its weights as PyTorch stores them, as a function of the usual ones."""

    def run(w_in, w_out, **others):
        w_in, w_out = jax.tree.map(jnp.matrix_transpose, (w_in, w_out))
        return f(w_in=w_in, w_out=w_out, trans_weights=True, **others)

    return run


@functools.cache
def common_step(backend):
    """Tests that vary only values share this, and so compile once."""
    return step(moe, backend=backend)


PLAIN_STEP = step(plain_moe)


@pytest.mark.parametrize(
    "layout, trans, biases, h, n",
    [
        pytest.param("pair", False, False, 24, 136, marks=[pytest.mark.quick, slow_if_interpreted]),
        pytest.param("pair", True, True, 72, 35, marks=slow),
        pytest.param("halves", False, False, 19, 35, marks=slow),
        pytest.param("halves", True, False, 136, 72, marks=slow),
        pytest.param("interleaved", False, True, 72, 136, marks=slow),
        pytest.param("interleaved", True, True, 19, 35, marks=slow_if_interpreted),
        pytest.param(None, False, True, 19, 35, marks=slow_if_interpreted),
        pytest.param(None, True, False, 24, 136, marks=slow),
    ],
)
def test_layouts(backend, layout, trans, biases, h, n):
    ours, arrays = transposed(moe) if trans else moe, inputs(h=h, n=n, layout=layout, biases=biases)
    check(step(ours, **options(layout, backend)), step(plain_moe, layout=layout), choices(TOKENS, TOP_K), arrays)


@pytest.mark.parametrize(
    "layout, activation, meaning",
    [
        pytest.param("interleaved", gpt_oss, gpt_oss, marks=slow),
        pytest.param("pair", "gelu", jax.nn.gelu, marks=slow),
        pytest.param("halves", None, lambda z: z, marks=slow),
        pytest.param(None, "squared_relu", lambda z: jnp.maximum(z, 0) ** 2, marks=slow),
    ],
)
def test_activations(backend, layout, activation, meaning):
    ours = step(moe, activation=activation, **options(layout, backend))
    check(ours, step(plain_moe, layout=layout, activation=meaning), choices(TOKENS, TOP_K), inputs(layout=layout))


@slow_if_interpreted
def test_an_activation_with_a_learned_scalar(backend):
    def learning(f):
        return lambda beta, **others: f(activation=lambda z: z * jax.nn.sigmoid(beta * z), **others)

    arrays = inputs(dtype=F16, biases=False) | {"beta": np.float32(1.5)}  # The scalar's terms mostly cancel.
    check(step(learning(moe), backend=backend), step(learning(plain_moe)), choices(TOKENS, TOP_K), arrays)


@pytest.mark.parametrize(
    "dtype, router_dtype, out_dtype, error",
    [
        pytest.param(F32, F32, None, 2.0**-7, marks=slow),  # tf32 truncates to 11 bits.
        pytest.param(F16, F16, None, 2.0**-8, marks=slow),
        pytest.param(BF16, BF16, F32, ROUNDED, marks=slow_if_interpreted),
        pytest.param(F16, F32, F32, 2.0**-8, marks=slow),
        pytest.param(F32, BF16, BF16, ROUNDED, marks=slow),
    ],
)
def test_dtypes(backend, dtype, router_dtype, out_dtype, error):
    arrays = inputs(dtype=dtype)
    arrays["weights"] = arrays["weights"].astype(router_dtype)
    out, _ = check(step(moe, out_dtype=out_dtype, backend=backend), PLAIN_STEP, choices(TOKENS, TOP_K), arrays, error)
    assert out.dtype == (out_dtype or dtype)


@pytest.mark.parametrize("dtype, want", [(np.int8, [127, 1, 100]), (jnp.float8_e4m3fn, [448, 0.8125, 96])])
def test_only_a_tokens_sum_is_rounded_and_saturated(dtype, want):
    w, weights = np.ones((1, 1, 1), F32), F32([[400, 400], [0.4, 0.4], [1000, -900]])
    out = jaxgemm.moe(np.ones((3, 1), F32), np.zeros((3, 2), int), weights, w, w, activation=None, out_dtype=dtype)
    assert out.dtype == dtype and out.ravel().tolist() == want


@slow
@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_few_tokens_of_another_dtype_than_the_weights(hopper, dtype):
    ids, arrays = choices(2, 2, high=256), inputs((2, 2), experts=256, h=256, n=128, biases=False)
    arrays["x"] = arrays["x"].astype(dtype)
    plans = jaxgemm.explain(lambda arrays: moe(ids=ids, **arrays), arrays, device="h100")
    assert plans[0].backend == "xla"
    check(step(moe), PLAIN_STEP, ids, arrays)


def test_float64():
    arrays = jax.tree.map(lambda x: x.astype(np.float64) / 3, inputs())
    with jax.enable_x64():
        out, _ = check(step(moe), PLAIN_STEP, choices(TOKENS, TOP_K).astype(np.int64), arrays, 1e-13)
    assert out.dtype == np.float64


@slow
def test_float32_weights_get_float32_gradients_from_bfloat16_products(backend):
    def loss(w_in, w_out):
        settings = {"activation": "relu", "precision": "BF16_BF16_F32", "out_dtype": BF16, "backend": backend}
        ids = np.zeros((257, 1), np.int32)
        return jaxgemm.moe(np.ones((257, 8), BF16), ids, np.ones((257, 1), F32), w_in, w_out, **settings).sum()

    w = np.full((1, 8, 8), 1 / 8 + 2**-14, F32)  # Rounds to 1/8.
    for gradient in jax.jit(jax.grad(loss, (0, 1)))(w, w):
        assert gradient.dtype == F32 and (gradient == 257).all()


ROUTINGS = {
    "all live": choices(TOKENS, TOP_K, low=0, high=EXPERTS),
    "sentinels": np.int32([0, 4, -1, -EXPERTS, EXPERTS, -(2**31), 2**31 - 1, 2])[choices(TOKENS, TOP_K, high=7)],
    "the same expert twice": choices(TOKENS, TOP_K)[:, [0, 1, 0]],
    "one expert": np.full((TOKENS, TOP_K), 3, np.int32),
    "no expert": np.full((TOKENS, TOP_K), -1, np.int32),
}


@slow(backend="hopper", name="all live")
@slow(backend="hopper", name="one expert")
@slow(backend="hopper", name="the same expert twice")
@pytest.mark.parametrize("name", ROUTINGS)
def test_routings(backend, name):
    ids = ROUTINGS[name]
    out, (gradients,) = jax.tree.map(np.asarray, check(common_step(backend), PLAIN_STEP, ids, inputs()))
    is_dead, is_unused = (ids < 0) | (ids >= EXPERTS), ~np.isin(np.arange(EXPERTS), ids)
    assert not out[is_dead.all(1)].any() and not gradients.pop("x")[is_dead.all(1)].any()
    assert not gradients.pop("weights")[is_dead].any()
    assert not any(x[is_unused].any() for x in gradients.values())


def poisoned(x, where):
    x = x.copy()
    x[where] = np.nan
    return x


@slow_if_interpreted
@pytest.mark.parametrize("layout", ["halves", pytest.param("pair", marks=slow)])
def test_nan_that_no_choice_uses_reaches_nothing(backend, layout):
    @jax.jit
    def run(arrays, cotangent):
        out, pull = jax.vjp(lambda arrays: moe(ids=ids, **arrays, **options(layout, backend)), arrays)
        return out, pull(cotangent)

    ids = np.int32([1, 3, -1, EXPERTS])[choices(TOKENS, TOP_K) % 4]
    arrays, cotangent = inputs(layout=layout), normal(0, TOKENS, 24)
    ids[[0, 20, -1]] = -1  # An index that is clamped would land on the first token or the last.
    is_dead = (ids != 1) & (ids != 3)
    bad = jax.tree.map(lambda x: poisoned(x, [0, 2, 4]), arrays)
    bad |= {"x": poisoned(arrays["x"], is_dead.all(1)), "weights": poisoned(arrays["weights"], is_dead)}
    assert_same_bits(run(bad, poisoned(cotangent, is_dead.all(1))), run(arrays, cotangent))


@slow_if_interpreted
def test_nan_in_a_token_stays_with_it_and_its_experts(backend):
    ids, arrays = ROUTINGS["all live"].copy(), inputs()
    ids[7] = 2
    clean, bad = (
        jax.jit(common_step(backend))(ids, arrays | {"x": x}) for x in (arrays["x"], poisoned(arrays["x"], 7))
    )

    def untouched(out, gradients):
        named = {"out": out, **gradients[0]}
        return [np.delete(np.asarray(x), 7 if len(x) == TOKENS else 2, 0) for x in named.values()]

    assert jnp.isnan(bad[0][7]).all()
    assert_same_bits(untouched(*bad), untouched(*clean))


@slow_if_interpreted
def test_the_same_bits_twice_and_with_no_gradient(backend):
    ids, arrays = choices(TOKENS, TOP_K), jax.tree.map(lambda x: normal(0, *x.shape, dtype=x.dtype), inputs())
    first, second = (jax.jit(common_step(backend))(ids, arrays) for _ in range(2))
    assert_same_bits(first, second)
    assert_same_bits(moe(ids=ids, **arrays, backend=backend), first[0])


@pytest.mark.parametrize(
    "shape, experts, h, n",
    [
        pytest.param((0, 2), 3, 8, 8, id="no tokens"),
        pytest.param((4, 0), 3, 8, 8, id="no choices"),
        pytest.param((4, 2), 0, 8, 8, id="no experts"),
        pytest.param((4, 2), 3, 0, 8, id="no width", marks=slow),
        pytest.param((4, 2), 3, 8, 0, id="no hidden width", marks=slow),
        pytest.param((2, 3, 1), 2, 1, 1, id="leading axes and ones", marks=slow_if_interpreted),
        pytest.param((4,), 3, 8, 8, id="one token with no axis", marks=slow),
        pytest.param((8, 8), 128, 256, 64, id="decode", marks=slow),
        pytest.param((1100, 2), 3, 200, 328, id="many tiles", marks=slow),
    ],
)
def test_shapes(backend, shape, experts, h, n):
    ids = choices(*shape, low=0, high=experts + 1)
    check(step(moe, backend=backend), PLAIN_STEP, ids, inputs(shape, experts, h, n))


@slow_if_interpreted
def test_a_traced_offset(backend):
    @jax.jit
    def ours(ids, arrays, offset):
        return step(moe, expert_offset=offset, backend=backend)(ids, arrays)

    ids, arrays = choices(TOKENS, TOP_K, low=-3, high=12), inputs()
    for offset in (0, 4, 9, 12, -2):  # A negative id is a sentinel under any offset.
        want = in_float64(PLAIN_STEP, np.where(ids < 0, -1, ids - offset), arrays)
        assert_step(ours(ids, arrays, np.int32([offset])), want, arrays)


@pytest.mark.parametrize(
    "ids, offset",
    [
        (np.int8([1, -128, 127, 0]), None),
        (np.uint8([201, 255, 1, 200]), np.uint8(200)),
        (np.uint32([1, 2**32 - 1, 2**31, 0]), None),
        (np.int64([6, 2**32 + 5, 5 - 2**32, 5]), 5),
    ],
    ids=lambda x: str(getattr(x, "dtype", x)),
)
def test_ids_of_any_integer_dtype_never_wrap(ids, offset):
    x, w_in, w_out = np.ones((4, 1), F32), np.ones((2, 1, 1), F32), F32([[[2]], [[4]]])
    out = jaxgemm.moe(x, ids[:, None], x, w_in, w_out, activation="relu", expert_offset=offset, backend="xla")
    assert out.ravel().tolist() == [4, 0, 0, 2]


X, IDS, W = np.ones((4, 8), BF16), np.zeros((4, 2), np.int32), np.ones((3, 8, 6), BF16)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"x": [1.0]}, TypeError, "x must be an array"),
        ({"x": X[:3]}, ValueError, r"x must be \[..., H\] and expert_ids \[..., top_k\]"),
        ({"x": X[:, :7]}, ValueError, r"w_in \[E, K, N\]"),
        ({"expert_ids": IDS.astype(F32)}, TypeError, "expert_ids must hold integers"),
        ({"expert_ids": IDS == 0}, TypeError, "expert_ids must hold integers"),
        ({"expert_ids": 0}, ValueError, r"expert_ids must be \[..., top_k\]"),
        ({"router_weights": X[:, :1]}, ValueError, "router_weights must have the shape of expert_ids"),
        ({"expert_offset": 1.0}, TypeError, "expert_offset must hold integers"),
        ({"expert_offset": IDS[0]}, ValueError, r"expert_offset must have shape \(\) or \(1,\)"),
        ({"w_in": W[0]}, ValueError, r"w_in \[E, K, N\]"),
        ({"trans_weights": True}, ValueError, r"w_in \[E, N, K\]"),
        ({"w_in": (W, W[:2])}, ValueError, "same shape and dtype"),
        ({"w_out": W.swapaxes(1, 2)[:2]}, ValueError, r"w_out must be \[E, N, H\] with E = 3 and N = 6"),
        ({"gate_layout": "halves"}, ValueError, "with E = 3 and N = 3"),
        ({"gate_layout": "split"}, ValueError, "gate_layout must be"),
        ({"b_in": W[0, 0]}, ValueError, r"b_in must be an array of shape \(3, 6\)"),
        ({"b_out": X[0]}, ValueError, r"b_out must have shape \(3, 8\)"),
        ({"activation": "swiglu"}, ValueError, "activation must be a function or one of"),
        ({"activation": gpt_oss}, TypeError, "two in a gated block"),
        ({"activation": lambda z: z * jnp.arange(8.0)[:, None]}, ValueError, "a value per row"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    good = {"x": X, "expert_ids": IDS, "router_weights": X[:, :2], "w_in": W, "w_out": W.swapaxes(1, 2)}
    with pytest.raises(error, match=message):
        jaxgemm.moe(**good | arguments)
