"""The kernel features behind `moe`: gathered rows and summed products under each config, and the small kernels."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm import Config, Problem
from jaxgemm._core.gathered import Gathered
from jaxgemm._fused import gathered
from jaxgemm._fused.stage import Stage
from jaxgemm._fused.summed import summed
from jaxgemm._product.options import INTERPRETING, Options
from jaxgemm._product.spec import GROUP, ROW, Spec
from jaxgemm._schedules import schedule_for
from jaxgemm._schedules.groups import group_bounds
from tests import oracle
from tests.conftest import has_hopper
from tests.oracle import BF16, F16, F32, assert_product, normal

SIZES, TOKENS = np.array([5, 0, 271, 64, 1, 77], np.int32), 90
ROWS = int(SIZES.sum()) + 12
SPECS = {
    "rows": Spec((ROW, 0), (GROUP, 0, 1), (ROW, 1)),
    "contraction": Spec((ROW, 0), (ROW, 1), (GROUP, 0, 1)),
}
on_gpu = pytest.mark.skipif(not has_hopper(), reason="the interpreter cannot run single instructions")


def options(config=None, out_dtype=BF16):
    return Options(np.dtype(out_dtype), lax.Precision.DEFAULT, "hopper", config, INTERPRETING.value)


def bounds():
    return group_bounds(SIZES, ROWS, len(SIZES))


@pytest.mark.parametrize(
    "kind, factor, config",
    [
        ("rows", 0, Config(192, 256, 3, swap=True, row_step=32)),
        ("rows", 0, Config(128, 128, pingpong=True)),
        pytest.param("rows", 0, Config(16, 128, swap=True, split_k=2), marks=pytest.mark.slow),
        ("contraction", 0, Config(128, 256, cluster_m=2)),
        ("contraction", 1, Config(256, 128, swap=True, cluster_n=2)),
        pytest.param("contraction", 0, Config(128, 192, pingpong=True, split_k=2), marks=pytest.mark.slow),
        pytest.param("contraction", 1, Config(128, 64), marks=pytest.mark.slow),
    ],
    ids=lambda x: getattr(x, "name", None),
)
def test_gathered_rows(hopper, kind, factor, config):
    """The last token is NaN, and only rows in no group have it."""
    tokens = np.random.default_rng(0).integers(0, TOKENS - 1, ROWS, np.int32)
    tokens[SIZES.sum() :] = TOKENS - 1
    factors = [normal(0, ROWS, 136), normal(1, *((len(SIZES), 136) if kind == "rows" else (ROWS,)), 72)]
    source = factors[factor][:TOKENS].copy()
    source[-1] = np.nan
    factors[factor] = source[tokens]

    def multiply(*arrays):
        arrays = [Gathered(x, tokens, tokens[:TOKENS, None]) if i == factor else x for i, x in enumerate(arrays)]
        return gathered.run(Stage.bare(SPECS[kind], options(config)), *arrays, bounds())[0]

    given = [source if i == factor else x for i, x in enumerate(factors)]
    assert jaxgemm.explain(multiply, *given, device="h100")[0].problem.gathered
    assert_product(jax.jit(multiply)(*given), (oracle.ragged_m if kind == "rows" else oracle.ragged_k)(SIZES), *factors)


@pytest.mark.parametrize("k", [72, pytest.param(1024, marks=pytest.mark.slow)])
def test_two_products_are_summed_in_one_kernel(hopper, k):
    x, w = normal(0, 2, ROWS, k), normal(1, 2, len(SIZES), k, 40)

    def both(x, w):
        return summed(SPECS["rows"], options(out_dtype=F32), *((x[i], w[i], bounds()) for i in (0, 1)))

    assert [plan.problem.terms for plan in jaxgemm.explain(both, x, w, device="h100")] == [2]
    assert_product(jax.jit(both)(x, w), oracle.ragged_m(SIZES), np.hstack(x), np.concatenate(w, axis=1))


@on_gpu
@pytest.mark.parametrize("batch, groups, skips", [(1, 1, False), (1, 126, True), (3, 200, False), (1, 4096, True)])
@pytest.mark.parametrize("config", [Config(128, 64, split_k=2), Config(96, 64, swap=True, row_step=32)], ids=str)
def test_the_table_kernel_agrees_with_xla(batch, groups, skips, config):
    from jaxgemm._backends.hopper import tables

    problem = Problem("ragged_m", 9000, 200, 256, *[np.dtype(BF16)] * 3, batch, groups, skips_dead_rows=skips)
    schedule = schedule_for(problem, config)
    sizes = np.random.default_rng(groups).geometric(groups / (9000 + groups), (batch, groups + 3)).astype(np.int32) - 2
    edges = group_bounds(sizes, 9000, groups, 2)
    got, want = jax.jit(functools.partial(tables.table, schedule))(edges), jax.jit(schedule.table)(edges)
    count = max(int(schedule.count(want)), 1)
    np.testing.assert_array_equal(got[:count], want[:count])


@on_gpu
@pytest.mark.parametrize("top_k, width, dtype", [(1, 2880, BF16), (3, 1000, F32), (8, 520, F16), (10, 2048, BF16)])
def test_the_row_kernel_gives_the_bits_of_xla(top_k, width, dtype):
    ids = np.random.default_rng(top_k).integers(-2, 9, (1501, top_k), np.int32)
    routing = jaxgemm.sort_by_expert(ids, 8)
    x, rows = normal(0, len(ids), width).astype(dtype), normal(1, ids.size, width).astype(dtype)
    rows[int(routing.group_sizes.sum()) :] = np.nan
    for move, array in ((jaxgemm.dispatch, x), (jaxgemm.combine, rows)):
        assert "jaxgemm_sum_rows" in jax.jit(move).lower(array, routing).as_text()
        got, want = (np.asarray(move(array, routing, backend=backend), F32) for backend in (None, "xla"))
        assert np.isfinite(got).all()
        np.testing.assert_array_equal(got, want)
