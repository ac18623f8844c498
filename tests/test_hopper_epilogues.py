"""Each kind of operand and result in each orientation of the Hopper kernel, forced by a config."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm import Config
from tests import oracle
from tests.conftest import has_hopper
from tests.oracle import APPROXIMATE, BF16, F32, assert_close, eighths, in_float64
from tests.test_layers import plain_glu, projections

# On a GPU, enough tiles that each block takes several.
M, N = (4300, 2120) if has_hopper() else (270, 200)
each = functools.partial(pytest.mark.parametrize, "config", ids=lambda config: config.name)


def everything(acc, scalar, col, row, full):
    y = (acc * scalar + col) * row + full + 1
    return y, (4 * y).astype(jnp.int8), y.sum(0), y.max(1), y.min()


def operands(m, n, dtype, *leading):
    return eighths(2, dtype=F32), eighths(3, *leading, 1, n), eighths(4, m, 1, dtype=F32), eighths(5, m, n, dtype=dtype)


@each(
    [
        Config(128, 256, stages=2, cluster_m=2),
        Config(128, 128, pingpong=True),
        Config(192, 128, stages=3, pingpong=True, swap=True),
        Config(24, 128, swap=True),
        Config(128, 64, split_k=2),
    ]
)
@pytest.mark.parametrize("dtype, n", [(BF16, N), (F32, N - 61)])
@pytest.mark.grid
def test_dense(hopper, config, dtype, n):
    m = M if config.block_m > 24 else 50
    arrays = eighths(0, m, 72), eighths(1, 72, n), *operands(m, n, dtype)
    config = config if dtype == BF16 else Config(**vars(config) | {"stages": 2})
    out = jaxgemm.matmul(*arrays[:2], epilogue=everything, operands=arrays[2:], config=config)
    assert_close(out, in_float64(lambda a, b, *rest: everything(a @ b, *rest), *arrays))


@pytest.mark.parametrize("dtype", [np.int8, pytest.param(np.uint8, marks=pytest.mark.slow)])
def test_a_transposed_operand_of_bytes_keeps_its_sign(hopper, dtype):
    a, b, full = eighths(0, 24, 8), eighths(1, 8, 128), np.arange(24 * 128).reshape(24, 128).astype(dtype)
    out = jaxgemm.matmul(a, b, epilogue=lambda acc: acc + full, out_dtype=F32, config=Config(24, 128, swap=True))
    assert_close(out, in_float64(lambda a, b: a @ b + full, a, b))


@each(
    [
        Config(128, 128, stages=3),
        Config(128, 128, stages=3, swap=True, row_step=32, cluster_n=2),
        Config(96, 128, stages=3, swap=True, pingpong=True, row_step=16),
        Config(128, 64, split_k=2),
    ]
)
@pytest.mark.grid
def test_ragged_rows(hopper, config):
    sizes = np.int32([5, 0, M // 2, 1, M // 3])
    group = np.repeat(np.arange(4), sizes[1:])
    live = slice(5, 5 + len(group))
    x, w, (scalar, bias, row, full) = eighths(0, M, 72), eighths(1, 4, 72, N), operands(M, N, BF16, 4)
    acc = oracle.ragged_m(sizes, 1)(x.astype(float), w.astype(float))
    want = list(in_float64(everything, acc[live], scalar, bias[group, 0], row[live], full[live]))
    for i in (0, 1, 3):
        want[i] = np.pad(want[i], [(5, M - live.stop)] + [(0, 0)] * (want[i].ndim - 1))
    out = jaxgemm.ragged_dot(
        x,
        w,
        sizes,
        None,
        None,
        1,
        epilogue=everything,
        operands=(scalar, bias, row, jnp.array(full)),
        in_place=True,
        config=config,
    )
    assert_close(list(out), want)


@each([Config(128, 128, stages=3), Config(64, 128, stages=3, swap=True)])
def test_ragged_contraction(hopper, config):
    sizes, x, y, rest = np.int32([70, 0, 21]), eighths(0, 100, 136), eighths(1, 100, 72), operands(136, 72, BF16, 3)
    out = jaxgemm.ragged_dot_general(
        x, y, sizes, oracle.WEIGHT_GRADIENT, epilogue=everything, operands=rest, config=config
    )
    assert_close(out, in_float64(everything, oracle.ragged_k(sizes)(x.astype(float), y.astype(float)), *rest))


@each(
    [
        Config(128, 256, stages=3, cluster_m=2),
        Config(128, 128, pingpong=True),
        Config(192, 128, pingpong=True, swap=True, cluster_n=2),
        Config(64, 256, stages=3, swap=True),
        Config(128, 128, split_k=2),
    ]
)
@pytest.mark.parametrize("layout", ["pair", "halves", "interleaved"])
@pytest.mark.grid
def test_gates(hopper, config, layout):
    arrays = eighths(0, M, 72), projections(1, layout, 72, N), projections(3, layout, N)

    def f(x, w, bias):
        return jaxgemm.glu(x, w, bias=bias, gate_layout=None if layout == "pair" else layout, config=config)

    if layout == "interleaved" and config.swap:
        with pytest.raises(ValueError, match="swap=False"):
            f(*arrays)
        return
    want = in_float64(functools.partial(plain_glu, layout, jax.nn.silu), *arrays)
    alone, (saving, _) = f(*arrays), jax.vjp(f, *arrays)
    assert_close(alone, want, APPROXIMATE)
    np.testing.assert_array_equal(alone, saving)


@each([Config(128, 128, cluster_m=2), Config(192, 128, pingpong=True, swap=True), Config(128, 64, split_k=2)])
@pytest.mark.grid
def test_tf32(hopper, config):
    a, b = eighths(0, M, 100, dtype=F32), eighths(1, 100, N, dtype=F32)
    np.testing.assert_array_equal(jaxgemm.matmul(a, b, config=config), a @ b)


def test_ragged_tf32_with_its_gradients(hopper):
    sizes, x, w, ct = (
        np.int32([3, 33, 0, 64, 1]),
        eighths(0, 110, 20, dtype=F32),
        eighths(1, 4, 20, 9, dtype=F32),
        eighths(2, 110, 9, dtype=F32),
    )
    x[:3] = x[101:] = ct[:3] = ct[101:] = np.nan
    f = functools.partial(jaxgemm.ragged_dot, group_offset=1, backend=hopper)
    oracle.assert_ragged(oracle.value_and_grads(f, x, w, ct, sizes), x, w, ct, sizes, 1)


def test_a_config_that_leaves_no_room_for_the_epilogue_raises(hopper):
    a, full = eighths(0, 128, 64), eighths(1, 128, 128, dtype=F32)
    with pytest.raises(ValueError, match="from 2 to 3 for this tile and what its epilogue stores"):
        jaxgemm.gemm(a, a, full, trans_b=True, return_aux=True, aux_dtype=BF16, config=Config(128, 256))
