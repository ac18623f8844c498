"""Each feature of the Hopper kernel, forced by a config, under each schedule."""

import functools

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm import Config
from tests import oracle
from tests.conftest import has_hopper
from tests.oracle import BF16, F32, WEIGHT_GRADIENT, assert_product, normal

COMMON = [
    Config(128, 256),
    Config(128, 64, stages=2, raster_width=2),
    Config(128, 192, stages=5, pingpong=True),
    Config(64, 64, stages=3, pingpong=True, cluster_n=2),
    Config(256, 128, swap=True, cluster_n=2),
    Config(64, 128, swap=True, split_k=3),
]
CLUSTER_M = [Config(128, 128, cluster_m=2), Config(64, 64, pingpong=True, cluster_m=2, split_k=2)]
SKINNY = [Config(8, 128, swap=True), Config(48, 64, swap=True, pingpong=True)]
STEPPED = [
    Config(256, 128, swap=True, row_step=32, cluster_n=2),
    Config(192, 128, stages=5, swap=True, pingpong=True, row_step=32, cluster_n=2),
    Config(32, 128, swap=True, row_step=8, split_k=2),
]
SIZES = np.array([5, 0, 271, 64, 1, 77], np.int32)
each = functools.partial(pytest.mark.parametrize, "config", ids=lambda config: config.name)


@each(COMMON + CLUSTER_M + SKINNY)
@pytest.mark.parametrize("out_dtype, n", [(BF16, 264), (F32, 139)])
@pytest.mark.grid
def test_dense(hopper, config, out_dtype, n):
    a, b = normal(0, 35 if config.block_m < 64 else 300, 200), normal(1, 200, n)
    assert_product(jaxgemm.matmul(a, b, out_dtype=out_dtype, config=config), np.matmul, a, b)


@each(COMMON + SKINNY[1:] + STEPPED)
@pytest.mark.parametrize("out_dtype, n", [(BF16, 136), (F32, 72), (BF16, 67)])
@pytest.mark.grid
@pytest.mark.slow(n=67)
def test_ragged_rows(hopper, config, out_dtype, n):
    x, w = normal(0, 430, 136), normal(1, 5, 136, n)
    out = jaxgemm.ragged_dot(x, w, SIZES, None, out_dtype, 1, config=config)
    assert_product(out, oracle.ragged_m(SIZES, 1), x, w)


@each(COMMON + CLUSTER_M)
@pytest.mark.grid
def test_ragged_contraction(hopper, config):
    x, y = normal(0, 430, 136), normal(1, 430, 72)
    x[418:] = y[418:] = np.nan
    out = jaxgemm.ragged_dot_general(x, y, SIZES, WEIGHT_GRADIENT, config=config)
    assert_product(out, oracle.ragged_k(SIZES), x, y)


def test_every_length_of_a_partial_step(hopper):
    sizes = np.arange(1, 64, 1 if has_hopper() else 9)
    x, y = normal(0, int(sizes.sum()), 8), normal(1, int(sizes.sum()), 8)
    out = jaxgemm.ragged_dot_general(x, y, sizes, WEIGHT_GRADIENT, None, F32, config=Config(64, 64, pingpong=True))
    assert_product(out, oracle.ragged_k(sizes), x, y)


def test_calls_that_share_a_schedule_each_get_their_own_counter(hopper):
    rows = 40_000 if has_hopper() else 100
    x, w, sizes = normal(0, rows, 64), normal(1, 2, 2, 64, 64), np.array([rows // 3, rows // 2])
    f = functools.partial(jaxgemm.ragged_dot, config=Config(16, 128, swap=True))

    @jax.jit
    def twice_and_in_a_loop(x, w, sizes):
        return [f(x, own, sizes) for own in w], jax.lax.map(lambda own: f(x, own, sizes), w)

    for outs in twice_and_in_a_loop(x, w, sizes):
        for out, own in zip(outs, w, strict=True):
            assert_product(out, oracle.ragged_m(sizes), x, own)


@pytest.mark.skipif(has_hopper(), reason="only the interpreter detects races")
def test_the_interpreter_reports_a_race(hopper, monkeypatch):
    from jaxgemm._schedules.dense import Dense

    monkeypatch.setattr(Dense, "_raster", lambda self, index, row_tiles: (0, 0))  # Every block writes one tile.
    with pytest.raises(Exception, match=r"(?i)race"):
        jaxgemm.matmul(normal(0, 256, 64), normal(1, 64, 64), config=Config(128, 64, stages=7)).block_until_ready()
