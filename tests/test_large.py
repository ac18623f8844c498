"""Arrays past 2^31 elements, and sizes that only a real GPU finishes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests import oracle
from tests.oracle import assert_close, assert_product, assert_ragged, eighths, in_float64, normal, value_and_grads
from tests.test_layers import options, plain_glu, projections
from tests.test_moe import choices, inputs, moe, plain_moe

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("large")]  # One at a time, to fit in memory.


@functools.partial(jax.jit, static_argnums=1)
def ending_in(tail, length):
    """Ones, except at the end, so that an offset which wraps reads the wrong values."""
    return jnp.pad(tail, [(length - len(tail), 0)] + [(0, 0)] * (tail.ndim - 1), constant_values=1)


def ragged(backend, x, w, ct, sizes):
    return value_and_grads(functools.partial(jaxgemm.ragged_dot, backend=backend), x, w, ct, np.int32(sizes))


def test_weight_offset(backend):
    x, w, ct = normal(0, 8, 4096), normal(1, 1, 4096, 2048), normal(2, 8, 2048)
    out, dx, dw = ragged(backend, x, ending_in(w, 512), ct, [0] * 511 + [8])
    assert_ragged((out, dx, dw[511:]), x, w, ct, [8])
    assert not jax.jit(lambda dw: dw[:511].any())(dw)


@pytest.mark.parametrize("m, k, n", [(524416, 4096, 128), (131200, 64, 16384)], ids=["rows", "output"])
def test_row_offset(backend, m, k, n):
    x, w, ct = normal(0, 100, k), normal(1, 2, k, n), normal(2, 100, n)
    out, dx, dw = ragged(backend, ending_in(x, m), w, ending_in(ct, m), [m - 100, 100])
    assert_ragged((out[-100:], dx[-100:], dw[1:]), x, w[1:], ct, [100])


def test_unaligned_output_offset(hopper):
    a, b = normal(0, 100, 64), normal(1, 64, 16385)
    assert_product(jaxgemm.matmul(ending_in(a, 131200), b, backend=hopper)[-100:], np.matmul, a, b)


@pytest.mark.parametrize("m, groups, k, n", [(64, 8, 2816, 704), (6000, 4096, 256, 32), (20000, 24, 512, 1160)])
def test_model_widths_and_many_groups(backend, m, groups, k, n):
    sizes = np.random.default_rng(0).multinomial(m - 9, np.random.default_rng(1).dirichlet(np.full(groups, 0.3)))
    x, w, ct = normal(0, m, k), normal(1, groups, k, n), normal(2, m, n)
    first = ragged(backend, x, w, ct, sizes)
    assert_ragged(first, x, w, ct, sizes)
    assert all(map(jnp.array_equal, first, ragged(backend, x, w, ct, sizes)))


def test_twenty_runs_give_the_same_bits(hopper):
    x, w, sizes = normal(0, 30000, 256), normal(1, 9, 256, 512), np.random.default_rng(0).integers(0, 6000, 9)
    x, w = jnp.asarray(x), jnp.asarray(w)
    first, *others = (jaxgemm.ragged_dot(x, w, sizes, backend=hopper) for _ in range(20))
    assert_product(first, oracle.ragged_m(sizes), x, w)
    assert all(jnp.array_equal(first, other) for other in others)


def test_epilogue_offsets(hopper):
    a, b, c = eighths(0, 100, 64), eighths(1, 64, 16384), eighths(2, 100, 16384)

    @functools.partial(jax.jit, donate_argnums=1)
    def f(a, c):
        out, sums = jaxgemm.matmul(a, b, epilogue=lambda acc: (acc + c, (acc + c).sum(1)), backend=hopper)
        return out, out[-100:], sums[-100:]

    want = a.astype(float) @ b.astype(float) + c.astype(float)
    assert_close(f(ending_in(a, 131200), ending_in(c, 131200))[1:], (want, want.sum(1)))


@pytest.mark.parametrize("layout", [None, "pair", "halves", "interleaved"])
def test_an_mlp_of_many_tiles_is_right_and_repeats(hopper, layout):
    def f(x, w_in, b_in, w_out):
        return jaxgemm.mlp(x, w_in, w_out, b_in=b_in, activation="gelu", **options(layout, None))

    def reference(x, w_in, b_in, w_out):
        return plain_glu(layout, jax.nn.gelu, x, w_in, b_in) @ w_out

    arrays = (
        eighths(0, 6000, 200, largest=2),
        projections(1, layout, 200, 1544),
        projections(3, layout, 1544),
        eighths(5, 1544, 72),
    )
    first = oracle.assert_like(f, reference, *arrays, error=oracle.ROUNDED / 2)
    again = jax.jit(oracle.with_gradients(f))
    assert all(jax.tree.all(jax.tree.map(jnp.array_equal, first, again(*arrays))) for _ in range(10))


def layer_step(f, ids, arrays, cotangent):
    out, pull = jax.vjp(lambda arrays: f(ids=ids, **arrays), arrays)
    return {"out": out, **pull(cotangent)[0]}


def assert_sample(got, ids, arrays, cotangent, tokens, experts, names):
    """Compares these results with those of a layer that has only some of the tokens and experts."""

    def sample(named):
        return {name: x[experts if name in ("w_in", "w_out") else tokens] for name, x in named.items()}

    own = np.asarray(ids)[tokens]
    own = np.where(np.isin(own, experts), np.searchsorted(experts, own), -1)
    want = in_float64(functools.partial(layer_step, plain_moe), own, sample(arrays), cotangent[tokens])
    assert_close(sample({name: got[name] for name in names}), {name: want[name] for name in names}, oracle.ROUNDED)


@pytest.mark.parametrize("h, n", [(4096, 64), (64, 2048)], ids=["result", "pre-activation"])
def test_sorted_row_offsets(hopper, h, n):
    """The last 100 tokens have the last two experts to themselves, and their rows start past 2^31 elements."""
    count, arrays = 131200, inputs((100, 4), experts=4, h=h, n=n, biases=False)
    arrays |= {name: ending_in(arrays[name], count) for name in ("x", "weights")}
    ids, cotangent = ending_in(choices(100, 4, low=2, high=4), count), ending_in(eighths(9, 100, h), count)
    got = jax.jit(functools.partial(layer_step, functools.partial(moe, backend=hopper)))(ids, arrays, cotangent)
    assert_sample(got, ids, arrays, cotangent, np.arange(count - 100, count), np.arange(2, 4), list(got))


def test_a_layer_of_qwen3_30b_is_right_and_repeats(hopper):
    count, top_k, experts, h, n = 16384, 8, 128, 2048, 768

    @jax.jit
    def draw():
        def random(seed, *shape):
            return jax.random.normal(jax.random.key(seed), shape)

        logits, ids = jax.lax.top_k(random(0, count, experts) + random(1, experts) / 4, top_k)
        arrays = {"x": random(2, count, h), "w_in": random(3, experts, h, 2 * n) / h**0.5}
        arrays |= {"w_out": random(4, experts, n, h) / n**0.5}
        arrays, cotangent = jax.tree.map(lambda x: x.astype(oracle.BF16), (arrays, random(5, count, h)))
        return ids, arrays | {"weights": jax.nn.softmax(logits)}, cotangent

    arguments, run = draw(), jax.jit(functools.partial(layer_step, functools.partial(moe, backend=hopper)))
    got, ids = run(*arguments), np.asarray(arguments[0])
    tokens, some = np.array([0, 5001, count // 2, count - 1]), np.array([0, experts - 1])
    assert_sample(got, *arguments, tokens, np.unique(ids[tokens]), ["out", "x", "weights"])
    assert_sample(got, *arguments, np.flatnonzero(np.isin(ids, some).any(1)), some, ["w_in", "w_out"])
    assert all(jax.tree.all(jax.tree.map(jnp.array_equal, got, run(*arguments))) for _ in range(20))
