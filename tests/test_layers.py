"""`glu` and `mlp` in each gate layout, on both back ends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.oracle import BF16, F32, ROUNDED, assert_like, eighths

LAYOUTS = [None, "pair", "halves", "interleaved"]


def gpt_oss(gate, up):
    gate, up = jnp.minimum(gate, 0.7), jnp.clip(up, -0.7, 0.7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def projections(seed, layout, *shape, dtype=BF16):
    *leading, n = shape
    if layout == "pair":
        return eighths(seed, *shape, dtype=dtype), eighths(seed + 1, *shape, dtype=dtype)
    return eighths(seed, *leading, 2 * n if layout else n, dtype=dtype)


def plain_glu(layout, activation, x, w, bias=None):
    def apart(y):
        return y if layout == "pair" else jnp.split(y, 2, -1) if layout == "halves" else (y[..., ::2], y[..., 1::2])

    z = jax.tree.map(lambda w: x @ w, w)
    z = z if bias is None else jax.tree.map(jnp.add, z, bias)
    if layout is None:
        return activation(z)
    gate, up = apart(z)
    return activation(gate, up) if activation is gpt_oss else activation(gate) * up


def options(layout, backend, **more):
    return {"gate_layout": None if layout == "pair" else layout, "backend": backend, **more}


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n", [136, 35])
@pytest.mark.grid
def test_glu(backend, layout, n):
    def f(x, w, bias):
        return jaxgemm.glu(x, w, bias=bias, **options(layout, backend))

    arrays = eighths(0, 2, 35, 40), projections(1, layout, 40, n), projections(3, layout, n)
    assert_like(f, functools.partial(plain_glu, layout, jax.nn.silu), *arrays)


@pytest.mark.parametrize(
    "layout, activation",
    [
        (None, jax.nn.gelu),
        (None, jax.nn.relu),
        ("pair", jax.nn.silu),
        ("halves", jax.nn.gelu),
        ("interleaved", gpt_oss),
    ],
)
@pytest.mark.parametrize("n, dtype", [(136, BF16), (35, BF16), (72, F32)])
@pytest.mark.grid
@pytest.mark.slow(backend="hopper", n=72)
def test_mlp(backend, layout, activation, n, dtype):
    def f(x, w_in, b_in, w_out, b_out):
        return jaxgemm.mlp(x, w_in, w_out, b_in=b_in, b_out=b_out, activation=activation, **options(layout, backend))

    def reference(x, w_in, b_in, w_out, b_out):
        return plain_glu(layout, activation, x, w_in, b_in) @ w_out + b_out

    first = (
        eighths(0, 70, 24, dtype=dtype),
        projections(1, layout, 24, n, dtype=dtype),
        projections(3, layout, n, dtype=F32),
    )
    error = ROUNDED if dtype == BF16 else 2.0**-8  # tf32 has 11 bits.
    assert_like(
        f, reference, *first, eighths(5, n, 16, dtype=dtype), eighths(6, 16), error=error / 2, gradient_error=error
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("x, n", [((8,), 8), ((1, 8), 1), ((0, 8), 8), ((4, 0), 8), ((4, 8), 0)])
@pytest.mark.grid
def test_small_and_empty_shapes(backend, layout, x, n):
    def reference(x, w_in, w_out):
        return plain_glu(layout, jax.nn.silu, x, w_in) @ w_out

    arrays = eighths(0, *x), projections(1, layout, x[-1], n), eighths(5, n, 8)
    assert_like(functools.partial(jaxgemm.mlp, **options(layout, backend)), reference, *arrays, error=ROUNDED / 2)


def test_an_activation_with_learned_parameters(backend):
    def f(x, w_in, w_out, slope):
        return jaxgemm.mlp(x, w_in, w_out, activation=lambda z: jnp.where(z > 0, z, slope * z), backend=backend)

    def reference(x, w_in, w_out, slope):
        return jnp.where(x @ w_in > 0, x @ w_in, slope * (x @ w_in)) @ w_out

    assert_like(
        f, reference, eighths(0, 20, 8), eighths(1, 8, 24), eighths(2, 24, 8), eighths(3, 24), error=ROUNDED / 2
    )


def test_float32_weights_get_float32_gradients_from_bfloat16_products(backend):
    def loss(w_in, w_out):
        settings = {"precision": "BF16_BF16_F32", "out_dtype": BF16, "backend": backend}
        return jaxgemm.mlp(np.ones((257, 8), BF16), w_in, w_out, activation="relu", **settings).sum()

    w = np.full((8, 8), 1 / 8 + 2**-14, F32)  # Rounds to 1/8.
    for gradient in jax.grad(loss, (0, 1))(w, w):
        assert gradient.dtype == F32 and (gradient == 257).all()


X, W = np.ones((4, 8), BF16), np.ones((8, 6), BF16)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"gate_layout": "split"}, ValueError, "gate_layout must be"),
        ({"w_in": (W, W), "gate_layout": "halves"}, ValueError, "w_in is a pair"),
        ({"w_in": (W, W, W)}, ValueError, "w_in must be an array or a pair"),
        ({"w_in": (W, W[:, :4])}, ValueError, "same shape and dtype"),
        ({"w_in": W.T}, ValueError, r"x must be \[..., K\] and w_in \[K, N\]"),
        ({"w_in": W[:, :5], "gate_layout": "halves"}, ValueError, "even number of columns"),
        ({"w_in": (W, W), "b_in": W[0]}, ValueError, "b_in must be a pair"),
        ({"b_in": X[0]}, ValueError, r"b_in must be an array of shape \(6,\)"),
        ({"gate_layout": "halves"}, ValueError, r"w_out must be \[N, H\] with N = 3"),
        ({"b_out": W[0]}, ValueError, r"b_out must have shape \(8,\)"),
        ({"activation": gpt_oss}, TypeError, "two in a gated block"),
        ({"activation": jnp.sum}, ValueError, "activation must return one array"),
        ({"activation": lambda z: jnp.broadcast_to(z.sum(), z.shape)}, ValueError, "must be elementwise"),
        ({"x": [1.0]}, TypeError, "x must be an array"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxgemm.mlp(**{"x": X, "w_in": W, "w_out": W.T, **arguments})


@pytest.mark.parametrize(
    "x, w", [(jnp.float8_e4m3fn,) * 2, (jnp.float8_e4m3fn, jnp.float8_e5m2), (BF16, jnp.int4), (np.int8,) * 2]
)
def test_narrow_operands_do_not_overflow_in_between(x, w):
    x, w_in, w_out = jnp.full((1, 4096), 4, x), jnp.full((4096, 2), 4, w), jnp.ones((2, 1), w)
    assert jaxgemm.mlp(x, (w_in, w_in), w_out, out_dtype=F32) == 2.0**33
    assert (jaxgemm.glu(x, (w_in, w_in), activation=jnp.multiply, out_dtype=jnp.float8_e4m3fn).astype(F32) == 448).all()
