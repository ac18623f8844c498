"""Seeded random shapes, layouts, group sizes and configs against the oracle."""

import os

import numpy as np
import pytest

import jaxgemm
from jaxgemm._core.device import H100
from jaxgemm._planning.candidates import candidates
from tests import oracle
from tests.conftest import has_hopper
from tests.oracle import BF16, F16, F32, WEIGHT_GRADIENT, assert_product, normal

SEEDS = range(int(os.environ.get("JAXGEMM_TEST_SEEDS", "12")))


def extent(rng, limit):
    """Sizes cluster around tile edges. A real GPU gets enough of them to fill it several times."""
    size = int(np.exp(rng.uniform(0, np.log(limit * (12 if has_hopper() else 1)))) + rng.integers(limit // 3))
    return max(int(rng.choice([size, size // 8 * 8, size // 64 * 64 + rng.integers(-1, 2)])), 1)


def group_sizes(rng, rows):
    groups = int(rng.integers(1, 7))
    sizes = rng.multinomial(int(rows * rng.choice([0.3, 1, 1, 1.2])), rng.dirichlet(np.full(groups, 0.7)))
    return np.where(rng.random(groups) < 0.2, rng.integers(-5, 1, groups), sizes).astype(np.int32)


def run_with_any_config(rng, backend, f, *args):
    dtype = rng.choice([None, F32])
    if backend == "xla":
        return f(*args, dtype, backend="xla")
    (plan,) = jaxgemm.explain(lambda *args: f(*args, dtype), *args)
    configs = list(candidates(plan.problem, H100))
    return f(*args, dtype, config=configs[rng.integers(len(configs))])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.grid
def test_dense(backend, seed):
    rng = np.random.default_rng([0, seed])
    (m, n, k), dtype = (extent(rng, 300) for _ in range(3)), rng.choice([BF16, F16])
    a_batch, b_batch = ((2,) * int(rng.random() < 0.25) for _ in range(2))
    a, b = normal(0, *a_batch, m, k, dtype=dtype), normal(1, *b_batch, k, n, dtype=dtype)
    trans_a, trans_b = rng.random(2) < 0.5

    def f(a, b, out_dtype, **how):
        return jaxgemm.matmul(a, b, trans_a=trans_a, trans_b=trans_b, out_dtype=out_dtype, **how)

    out = run_with_any_config(rng, backend, f, a.mT if trans_a else a, b.mT if trans_b else b)
    assert_product(out, np.matmul, a, b)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.grid
def test_ragged_rows(backend, seed):
    rng = np.random.default_rng([1, seed])
    m, n, k, dtype = extent(rng, 700), extent(rng, 200), extent(rng, 200), rng.choice([BF16, F16])
    sizes, trans = group_sizes(rng, m), rng.random() < 0.5
    offset = int(rng.integers(len(sizes))) * (rng.random() < 0.4)
    x, w = normal(0, m, k, dtype=dtype), normal(1, len(sizes) - offset, k, n, dtype=dtype)

    def f(x, w, out_dtype, **how):
        return jaxgemm.ragged_dot(x, w, sizes, None, out_dtype, offset, trans_rhs=trans, **how)

    out = run_with_any_config(rng, backend, f, x, w.mT if trans else w)
    assert_product(out, oracle.ragged_m(sizes, offset), x, w)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.grid
def test_ragged_contraction(backend, seed):
    rng = np.random.default_rng([2, seed])
    rows, m, n, dtype = extent(rng, 700), extent(rng, 150), extent(rng, 150), rng.choice([BF16, F16])
    sizes = group_sizes(rng, rows)
    x, y = normal(0, rows, m, dtype=dtype), normal(1, rows, n, dtype=dtype)

    def f(x, y, out_dtype, **how):
        return jaxgemm.ragged_dot_general(x, y, sizes, WEIGHT_GRADIENT, None, out_dtype, **how)

    assert_product(run_with_any_config(rng, backend, f, x, y), oracle.ragged_k(sizes), x, y)
