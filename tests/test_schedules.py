"""Schedules cover every output exactly once, also with more groups than a kernel test can afford."""

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm import Config, Problem
from jaxgemm._backends import xla
from jaxgemm._core.device import Device
from jaxgemm._core.problem import Blocking
from jaxgemm._schedules import schedule_for
from jaxgemm._schedules.groups import count_up_to, group_bounds
from tests import oracle
from tests.oracle import BF16, F32, assert_product, normal

DTYPES = [np.dtype(BF16)] * 3


def tiles_of(problem, config, bounds):
    schedule = schedule_for(problem, config)
    table = jax.jit(schedule.table)(bounds)
    count = int(schedule.count(table))
    assert count <= schedule.max_count
    tiles = schedule.tile(table, jax.numpy.arange(count))
    return type(tiles)(*(np.broadcast_to(field, count) for field in tiles))


@pytest.mark.parametrize("groups", [1, 7, 3000])
@pytest.mark.parametrize("config", [Config(128, 64, raster_width=3), Config(96, 64, swap=True, row_step=32)], ids=str)
def test_ragged_rows(groups, config):
    m, n, offset = 9000, 200, 2
    sizes = np.random.default_rng(groups).geometric(groups / (0.8 * m + groups), groups + 3).astype(np.int32) - 2
    tiles = tiles_of(
        Problem("ragged_m", m, n, 64, *DTYPES, groups=groups), config, group_bounds(sizes[None], m, groups, offset)
    )

    want = np.full((m, 4), -1)
    for group, rows in enumerate(oracle.group_rows(sizes, m, groups, offset)):
        want[rows] = group
    got, writes = np.zeros_like(want), np.zeros_like(want)
    for row, rows, col, group, k_size in zip(tiles.row, tiles.rows, tiles.col, tiles.rhs, tiles.k_size, strict=True):
        assert 0 < rows <= config.block_m and 0 <= group < groups
        got[row : row + rows, col // 64] = group if k_size else -1
        writes[row : row + rows, col // 64] += 1
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(writes, 1)


def test_dead_rows_that_nothing_reads_get_no_tiles():
    problem = Problem("ragged_m", 9000, 64, 64, *DTYPES, groups=2, skips_dead_rows=True)
    tiles = tiles_of(problem, Config(128, 64), np.int32([[700, 700, 830]]))
    assert (tiles.row.tolist(), tiles.rows.tolist(), tiles.rhs.tolist()) == ([700, 828], [128, 2], [1, 1])


@pytest.mark.parametrize("rows", [1000, 2**30 + 5])
def test_bounds_do_not_wrap(rows):
    sizes = np.array([7, 2**31 - 1, -4, 2**31 - 1, 2**31 - 1, 2**31 - 1, 3], np.int32)
    assert group_bounds(sizes, rows, 7).tolist() == [0, 7] + [rows] * 6


def test_long_block_rows_cross_all_bands_first():
    sizes = 64 * np.int32([1, 90, 0, 2, 80, *[3] * 25])
    problem = Problem("ragged_k", 128, 1100, int(sizes.sum()), *DTYPES, groups=30, blocking=Blocking(64))
    tiles = tiles_of(problem, Config(64, 128, raster_width=2), group_bounds(sizes[None], problem.k, 30))
    writes = np.zeros((30, 2, 9), int)
    np.add.at(writes, (tiles.out, tiles.row // 64, tiles.col // 128), 1)
    np.testing.assert_array_equal(writes, 1)
    np.testing.assert_array_equal(tiles.k_size, sizes[tiles.out])
    assert set(tiles.out[: 2 * 2 * 9]) == {1, 4} and set(tiles.col[36 : 36 + 28 * 2 * 2]) == {0, 128}


def test_counting_many_values_takes_no_loop():
    rising, values = np.sort(np.random.default_rng(0).integers(0, 3000, 5001, np.int32)), np.arange(-1, 5000)
    np.testing.assert_array_equal(jax.jit(count_up_to)(rising, values), np.searchsorted(rising, values, "right"))
    assert "while" not in jax.jit(count_up_to).lower(rising, values).as_text()


@pytest.mark.parametrize("structure, groups", [("dense", 1), ("ragged_k", 5), ("ragged_k", 2500)])
def test_whole_matrices_and_split_k(structure, groups):
    problem = Problem(structure, 600, 150, 7001, *DTYPES, batch=2, groups=groups)
    sizes = np.random.default_rng(0).multinomial(7001, np.full(groups, 1 / groups), 2).astype(np.int32)
    bounds = None if structure == "dense" else group_bounds(sizes, 7001, groups)
    tiles = tiles_of(problem, Config(128, 64, raster_width=3, split_k=3), bounds)

    summed, writes = np.zeros((2, 2 * groups * 3, 5, 3), int)
    np.add.at(summed, (tiles.out, tiles.row // 128, tiles.col // 64), tiles.k_size)
    np.add.at(writes, (tiles.out, tiles.row // 128, tiles.col // 64), 1)
    np.testing.assert_array_equal(writes, 1)
    np.testing.assert_array_equal(summed.reshape(2 * groups, 3, 15).sum(1).T, np.tile(sizes.ravel(), (15, 1)))


@pytest.mark.quick
@pytest.mark.parametrize("elements", [4000, 1 << 27])
def test_xla_takes_tiles_in_batches_on_an_accelerator(monkeypatch, elements):
    monkeypatch.setattr(xla, "_BATCH_ELEMENTS", elements)
    sizes = np.array([3, 0, 150, 1, 0, 0, 20, 0, 0, 9], np.int32)
    x, w, y = normal(0, 200, 16), normal(1, 10, 16, 24), normal(2, 200, 24)
    x[183:] = y[183:] = w[1] = np.nan
    bounds, gpu = group_bounds(sizes[None], 200, 10), Device("some GPU")

    out = xla.ragged(
        Problem("ragged_m", 200, 24, 16, *DTYPES[:2], np.dtype(F32), groups=10),
        *map(jax.numpy.asarray, (x[None], w[None])),
        bounds,
        gpu,
    )
    assert_product(out[0], oracle.ragged_m(sizes), x, w)
    out = xla.ragged(
        Problem("ragged_k", 16, 24, 200, *DTYPES, groups=10), *map(jax.numpy.asarray, (x[None], y[None])), bounds, gpu
    )
    assert_product(out[0], oracle.ragged_k(sizes), x, y)


def test_xla_does_not_expand_rows_by_groups():
    m, groups, width = 32768, 64, 1024
    shapes = [jax.ShapeDtypeStruct(shape, BF16) for shape in ((m, width), (groups, width, width))]
    f = jax.grad(lambda x, w, sizes: jaxgemm.ragged_dot(x, w, sizes, backend="xla").sum(dtype=F32), (0, 1))
    compiled = jax.jit(f).lower(*shapes, np.zeros(groups, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < groups * m * width * 2 / 3
