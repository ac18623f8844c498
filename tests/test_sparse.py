"""Block-sparse products on both back ends, against dense ones in float64."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm import BlockSparse, Config
from tests.oracle import (
    APPROXIMATE,
    BF16,
    F16,
    F32,
    assert_close,
    assert_like,
    eighths,
    in_float64,
    normal,
    with_gradients,
)

slow = pytest.mark.slow
slow_if_interpreted = pytest.mark.slow(backend="hopper")

# TMA reads these in place. The last has blocks that overhang by whole runs.
IN_RUNS = [((384, 256), (128, 64), 77), ((208, 256), (16, 64), 264), ((320, 448), (128, 128), 520)]


def sparse(shape, block_shape, density=0.5, stack=(), dtype=BF16, spare=2, seed=0):
    """Its rows are unsorted, have duplicates, and differ in length. The second is empty."""
    rng, (down, across) = np.random.default_rng([seed, *shape]), -(-np.array(shape) // block_shape)
    counts = rng.binomial(2 * across, density / 2, down) * (np.arange(down) != 1)
    indices = rng.integers(0, max(across, 1), counts.sum() + spare)
    blocks = eighths(seed, *stack, len(indices), *block_shape, dtype=dtype)
    return BlockSparse(blocks, indices, np.pad(counts.cumsum(), (1, 0)), shape=shape)


def places(matrix):
    """Each stored block's number, and its rows and columns."""
    (r, c), indptr, indices = matrix.block_shape, np.asarray(matrix.indptr), np.asarray(matrix.indices)
    for i, (start, end) in enumerate(itertools.pairwise(indptr)):
        for p in range(start, end):
            yield p, slice(i * r, i * r + r), slice(indices[p] * c, indices[p] * c + c)


def elements(matrix):
    """For each element of the blocks, its place in the flattened matrix, or the matrix's size if it has none."""
    size = np.prod(matrix.shape)
    found, numbers = np.full(matrix.blocks.shape[-3:], size), np.arange(size).reshape(matrix.shape)
    for p, rows, cols in places(matrix):
        own = numbers[rows, cols]
        found[p, : own.shape[0], : own.shape[1]] = own
    return found


def densify(matrix, blocks):
    flat = (
        jnp.zeros((*blocks.shape[:-3], np.prod(matrix.shape) + 1), blocks.dtype).at[..., elements(matrix)].add(blocks)
    )
    return flat[..., :-1].reshape(*blocks.shape[:-3], *matrix.shape)


def sample(matrix, x):
    flat = x.reshape(*x.shape[:-2], np.prod(matrix.shape))
    return jnp.pad(flat, [(0, 0)] * (x.ndim - 2) + [(0, 1)])[..., elements(matrix)]


def turned(x, is_turned):
    return x.mT if is_turned else x


def check_product(matrix, x, side="a", trans=False, trans_x=False, **options):
    """`side` names the sparse operand. Sums of eighths are exact, so each result is rounded once."""
    order = slice(None, None, 1 if side == "a" else -1)

    def ours(blocks, x):
        trans_a, trans_b = (trans, trans_x)[order]
        return jaxgemm.matmul(*(matrix.with_blocks(blocks), x)[order], trans_a=trans_a, trans_b=trans_b, **options)

    def plain(blocks, x):
        return jnp.matmul(*(turned(densify(matrix, blocks), trans), turned(x, trans_x))[order])

    return assert_like(ours, plain, matrix.blocks, x, error=0, gradient_error=0)


def check_sampled(matrix, a, b, trans_a=False, trans_b=False, **options):
    def ours(a, b):
        return jaxgemm.sampled_matmul(a, b, matrix, trans_a=trans_a, trans_b=trans_b, **options).blocks

    def plain(a, b):
        return sample(matrix, turned(a, trans_a) @ turned(b, trans_b))

    return assert_like(ours, plain, a, b, error=0, gradient_error=0)


@pytest.mark.parametrize(
    "shape, block_shape, n",
    [
        pytest.param((256, 384), (64, 128), 72, marks=pytest.mark.quick),
        pytest.param((70, 45), (16, 32), 19),
        pytest.param((600, 500), (128, 128), 520, marks=slow),
        pytest.param((330, 200), (64, 64), 2100, marks=slow),
        pytest.param((1024, 512), (256, 192), 264, marks=slow),
        pytest.param((512, 512), (32, 32), 256, marks=slow),
        pytest.param((40, 30), (1, 1), 8, marks=slow_if_interpreted),
        pytest.param((17, 23), (3, 5), 1, marks=slow),
        pytest.param((5, 7), (128, 64), 3, marks=slow),
    ],
    ids=str,
)
def test_block_shapes(backend, shape, block_shape, n):
    matrix = sparse(shape, block_shape, density=0.5 if min(np.subtract(shape, block_shape)) > 0 else 2)
    check_product(matrix, eighths(1, shape[1], n), backend=backend)


@slow_if_interpreted
@pytest.mark.grid
@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.parametrize("trans_x", [False, True])
@pytest.mark.parametrize(
    "shape, block_shape, n",
    [((40, 56), (16, 8), 24), *(pytest.param(*own, marks=slow) for own in IN_RUNS)],
    ids=str,
)
def test_sides_and_transposes(backend, side, trans, trans_x, shape, block_shape, n):
    k = shape[(side == "a") != trans]
    x = eighths(1, *((k, n) if (side == "a") != trans_x else (n, k)))
    check_product(sparse(shape, block_shape), x, side, trans, trans_x, backend=backend)


@slow_if_interpreted
@pytest.mark.grid
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    "shape, block_shape, k", [((70, 45), (16, 32), 24), *(pytest.param(*own, marks=slow) for own in IN_RUNS)], ids=str
)
def test_sampled(backend, trans_a, trans_b, shape, block_shape, k):
    a, b = turned(eighths(1, shape[0], k), trans_a), turned(eighths(2, k, shape[1]), trans_b)
    check_sampled(sparse(shape, block_shape), a, b, trans_a, trans_b, backend=backend)


@slow_if_interpreted
@pytest.mark.parametrize(
    "side, stack, shape",
    [
        ("a", (), (20,)),
        ("b", (), (2, 3, 12)),
        ("a", (2, 1), (3, 20, 4)),
        pytest.param("b", (2,), (12,), marks=slow),
        pytest.param("a", (), (2, 20, 4), marks=slow),
        pytest.param("b", (3,), (2, 3, 5, 12), marks=slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1, pytest.param(16, marks=slow)])
def test_batches_broadcast(backend, side, stack, shape, scale):
    matrix = sparse((12 * scale, 20 * scale), (4 * scale, 8 * scale), stack=stack)
    x = eighths(1, *(size * scale if size >= 12 else size for size in shape))
    check_product(matrix, x, side, backend=backend)


def test_a_sampled_batch_broadcasts():
    check_sampled(sparse((12, 20), (4, 8)), eighths(1, 2, 1, 12, 5), eighths(2, 3, 5, 20))


@pytest.mark.parametrize(
    "shape, density, spare, n",
    [((12, 20), 0, 0, 4), ((12, 20), 0, 3, 4), ((0, 20), 1, 1, 4), ((12, 0), 1, 1, 4), ((12, 20), 1, 0, 0)],
    ids=["no blocks", "only spare ones", "no rows", "no columns", "no N"],
)
@pytest.mark.grid
def test_empty(backend, shape, density, spare, n):
    check_product(sparse(shape, (4, 8), density, spare=spare), eighths(1, shape[1], n), backend=backend)


@pytest.mark.parametrize(
    "block_shape", [(64, 16), *(pytest.param(own, marks=slow) for own in [(128, 128), (32, 96), (8, 48), (16, 16)])]
)
@pytest.mark.parametrize("side", ["a", pytest.param("b", marks=slow)])
def test_tf32(hopper, block_shape, side):
    x = turned(eighths(1, 384, 21, dtype=F32), side == "b")
    check_product(sparse((384, 384), block_shape, dtype=F32), x, side, backend=hopper)


CONFIGS = [
    Config(128, 256, cluster_n=2, raster_width=2),
    Config(64, 256, swap=True, raster_width=1),
    Config(128, 128, pingpong=True, cluster_m=2),
    Config(192, 128, swap=True, row_step=64, cluster_n=2),
    Config(128, 64, split_k=2),
]


@pytest.mark.parametrize(
    "config", [CONFIGS[0], *(pytest.param(c, marks=slow) for c in CONFIGS[1:])], ids=lambda c: c.name
)
@pytest.mark.parametrize("trans", [pytest.param(False, marks=slow), True])
def test_configs(hopper, config, trans):
    """Its runs are whole steps, which TMA loads."""
    matrix, x = sparse((384, 256), (192, 64), 1), eighths(1, 256, 1288)
    options = {"trans_b": trans, "trans_out": trans, "config": dataclasses.replace(config, row_step=None)}
    got = turned(jaxgemm.matmul(matrix, turned(x, trans), **options), trans)
    assert_close(got, in_float64(functools.partial(densify, matrix), matrix.blocks) @ x.astype(float), 0)
    a, b = eighths(2, 384, 136), eighths(3, 136, 256)
    options = {"trans_a": trans, "trans_b": not trans, "config": dataclasses.replace(config, cluster_m=1)}
    got = jaxgemm.sampled_matmul(turned(a, trans), turned(b, not trans), matrix, **options).blocks
    assert_close(got, in_float64(lambda a, b: sample(matrix, a @ b), a, b), 0)


@slow_if_interpreted
@pytest.mark.parametrize("dtype, out_dtype", [(F16, None), (BF16, F32)])
def test_16_bit_dtypes(backend, dtype, out_dtype):
    matrix, x = sparse((40, 56), (16, 8), dtype=dtype), eighths(1, 56, 8, dtype=dtype)
    assert check_product(matrix, x, out_dtype=out_dtype, backend=backend)[0].dtype == (out_dtype or dtype)


@pytest.mark.parametrize("dtype", [F32, np.float64, np.complex64, np.int32, np.int8], ids=lambda x: x.__name__)
def test_other_dtypes(dtype):
    def values(seed, *shape):
        x = 8 * eighths(seed, *shape, dtype=float)
        return (x + 1j * x[::-1] if dtype == np.complex64 else x / 3 if dtype == np.float64 else x).astype(dtype)

    with jax.enable_x64(dtype == np.float64):
        matrix, x, out_dtype = (
            sparse((17, 23), (3, 5)),
            values(1, 23, 4),
            np.result_type(dtype, np.int32 if dtype == np.int8 else dtype),
        )
        matrix = matrix.with_blocks(values(0, *matrix.blocks.shape))
        out = jaxgemm.matmul(matrix, x, out_dtype=out_dtype)
        sampled = jaxgemm.sampled_matmul(x[:17], x, matrix, trans_b=True, out_dtype=out_dtype).blocks
        wide = x.astype(out_dtype)
        want = np.asarray(densify(matrix, matrix.blocks)) @ wide, np.asarray(sample(matrix, wide[:17] @ wide.T))
        assert out.dtype == sampled.dtype == out_dtype
        assert_close((out, sampled), jax.device_get(want), 1e-14)


@slow_if_interpreted
def test_nan_that_no_block_uses_reaches_nothing(backend):
    @jax.jit
    def run(blocks, x, cotangent):
        out, pull = jax.vjp(lambda blocks, x: jaxgemm.matmul(matrix.with_blocks(blocks), x, backend=backend), blocks, x)
        return out, pull(cotangent)

    arrays = eighths(0, 4, 8, 8), eighths(1, 20, 8), eighths(2, 22, 8)
    matrix = BlockSparse(arrays[0], np.array([2, 1, 2, 0]), np.array([0, 0, 2, 3]), shape=(22, 20))
    blocks, x, cotangent = (own.copy() for own in arrays)
    blocks[elements(matrix) == 22 * 20] = x[:8] = cotangent[:8] = np.nan
    assert_close(run(blocks, x, cotangent), jax.device_get(run(*arrays)), 0)


@pytest.mark.parametrize("block", [pytest.param(8, marks=slow), 64])
def test_any_traced_pattern_is_safe_and_compiles_once(backend, block):
    @jax.jit
    def run(indices, indptr):
        traces.append(None)
        matrix = functools.partial(BlockSparse, indices=indices, indptr=indptr, shape=(3 * block, 2 * block))
        return with_gradients(lambda blocks, x: jaxgemm.matmul(matrix(blocks), x, backend=backend))(blocks, x)

    traces, blocks, x, big = [], eighths(0, 4, block, block), eighths(1, 2 * block, 8), 2**31 - 1
    for indices, indptr, rows in [
        ([1, 0, 1, 1], [0, 1, 1, 4], [0, 2, 2, 2]),
        ([1, -1, big, 0], [0, 3, 3, 4], [0, None, None, 2]),
        ([0, 2, -big, 1], [0, big, -big, big], [0, None, None, 0]),
        ([0, 1, 0, 1], [0, 2, 1, 2], [0, 0, 2, None]),
    ]:
        ones = np.array([np.outer(np.arange(3) == i, np.arange(2) == j) for i, j in zip(rows, indices, strict=True)])

        def plain(blocks, x, ones=ones):
            whole = jnp.einsum("pij,prc->irjc", ones.astype(F32), blocks, precision="highest")
            return jnp.matmul(whole.reshape(3 * block, -1), x, precision="highest")

        want = jax.device_get(with_gradients(plain)(blocks.astype(F32), x.astype(F32)))
        assert_close(run(np.int32(indices), np.int32(indptr)), want, 0)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "side, shape, stack",
    [
        pytest.param("a", (48, 40), (), marks=pytest.mark.quick),
        pytest.param("b", (40, 48), (), marks=slow_if_interpreted),
        pytest.param("a", (45, 40), (), marks=slow_if_interpreted),
        pytest.param("a", (48, 40), (2,), marks=slow),
        pytest.param("b", (256, 384), (), marks=slow),
    ],
    ids=["lhs", "rhs", "overhanging", "stacked", "rhs in runs"],
)
def test_gemm(backend, side, shape, stack):
    matrix = sparse(shape, (16, 8) if max(shape) < 64 else (64, 128), stack=stack)
    order = slice(None, None, 1 if side == "a" else -1)
    x, out = eighths(1, *(shape[side == "a"], 24)[order]), (shape[side == "b"], 24)[order]

    def ours(blocks, x, c, bias, alpha):
        operands = (matrix.with_blocks(blocks), x)[order]
        return jaxgemm.gemm(*operands, c, alpha=alpha, beta=-2, bias=bias, activation="gelu", backend=backend)

    def plain(blocks, x, c, bias, alpha):
        return jax.nn.gelu(alpha * jnp.matmul(*(densify(matrix, blocks), x)[order]) - 2 * c + bias)

    assert_like(ours, plain, matrix.blocks, x, eighths(2, *out), eighths(3, out[1]), eighths(4, out[0], 1, dtype=F32))


@slow_if_interpreted
@pytest.mark.parametrize("batch", [(), pytest.param((2,), marks=slow)], ids=str)
def test_an_epilogue_with_reductions(backend, batch):
    def epilogue(acc, bias):
        y = jnp.tanh(acc + bias)
        return y, (y * y).sum(-1), (y * y).sum(-2), y.sum()

    def ours(blocks, x, bias):
        return jaxgemm.matmul(x, matrix.with_blocks(blocks), epilogue=epilogue, operands=(bias,), backend=backend)

    def plain(blocks, x, bias):
        return epilogue(x @ densify(matrix, blocks), bias)

    matrix = sparse((40, 48), (8, 16))
    assert_like(ours, plain, matrix.blocks, eighths(1, *batch, 24, 40), eighths(2, 48), error=8 * APPROXIMATE)


def test_a_long_row_is_rounded_to_an_integer_once():
    matrix = BlockSparse(np.full((80, 1, 1), 1 / 16, F32), np.arange(80), np.array([0] + [80] * 16), shape=(16, 80))
    assert jaxgemm.matmul(matrix, np.ones(80, F32), out_dtype=np.int32).tolist() == [5] + [0] * 15


def test_very_many_tiny_blocks():
    matrix, x = sparse((1500, 20), (1, 1), 0.2, dtype=F32), eighths(1, 20, 2, dtype=F32)
    for trans, y in ((False, x), (True, eighths(2, 1500, 2, dtype=F32))):
        want = matrix.to_scipy().T if trans else matrix.to_scipy()
        np.testing.assert_array_equal(jaxgemm.matmul(matrix, y, trans_a=trans), want @ y)


def test_no_blocks_leave_beta_times_c():
    matrix, c = sparse((12, 20), (4, 8), 0, spare=0), eighths(0, 12, 4)
    np.testing.assert_array_equal(jaxgemm.gemm(matrix, np.full((20, 4), np.nan, BF16), c, beta=2), 2 * c)


@slow_if_interpreted
def test_the_same_bits_twice_and_in_a_gradient(backend):
    matrix, x = sparse((64, 512), (16, 16), 1), normal(1, 512, 16)
    matrix = matrix.with_blocks(normal(0, *matrix.blocks.shape))
    f = functools.partial(jaxgemm.matmul, matrix, backend=backend)
    first, second = (with_gradients(f)(x) for _ in range(2))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, (first, first[0]), (second, f(x))))


def test_memory_follows_the_stored_blocks():
    def step(matrix, x):
        return with_gradients(lambda blocks, x: jaxgemm.matmul(matrix.with_blocks(blocks), x))(matrix.blocks, x)

    matrix, x = sparse((2**17, 2**17), (32, 32), 2**-12), normal(0, 2**17, 8)
    assert jax.jit(step).lower(matrix, x).compile().memory_analysis().temp_size_in_bytes < 2**28  # Dense is 2^35.


@pytest.mark.parametrize("block, k, parts", [(32, 8192, 4), (32, 1024, 1), (128, 8192, 1)])
def test_small_sampled_blocks_sum_k_in_parts_that_fit_the_cache(block, k, parts):
    def f(a, blocks, indices, indptr):
        return jaxgemm.sampled_matmul(a, a, BlockSparse(blocks, indices, indptr, shape=(8192, 8192)), trans_b=True)

    shapes = (8192, k), (2**24 // block**2, block, block), (2**24 // block**2,), (8192 // block + 1,)
    (plan,) = jaxgemm.explain(f, *map(jax.ShapeDtypeStruct, shapes, [BF16, BF16, np.int32, np.int32]), device="h100")
    assert plan.config.split_k == parts


@slow
def test_sampled_in_parts(hopper):
    config = Config(256, 64, pingpong=True, swap=True, row_step=32, split_k=3)
    check_sampled(sparse((330, 1100), (32, 32)), eighths(1, 330, 520), eighths(2, 520, 1100), config=config)


def test_plans():
    def plans(dtype, cols=32, **options):
        matrix, x = sparse((256, 256), (64, cols), dtype=dtype), np.ones((256, 512), dtype)
        f = with_gradients(lambda blocks, x: jaxgemm.gemm(matrix.with_blocks(blocks), x, activation="relu", **options))
        return jaxgemm.explain(f, matrix.blocks, x, device="h100")

    forward, *backward = plans(BF16)
    assert forward.problem.epilogue and (forward.problem.m, forward.problem.run) == (64, 32)
    found = {(plan.problem.structure, plan.problem.run, plan.backend) for plan in backward}
    assert found == {("ragged_m", 32, "hopper"), ("ragged_k", 64, "hopper")}
    assert {plan.backend for plan in plans(F32)} == {"hopper"}
    assert plans(F32, 16)[0].config and "common divisor of at least 8" in plans(F32, 4)[0].reason
    with pytest.raises(TypeError, match="common divisor"):
        plans(F32, 4, backend="hopper")


MATRIX, X = sparse((12, 20), (4, 8)), np.ones((20, 4), BF16)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jaxgemm.matmul(MATRIX, MATRIX, trans_b=True), TypeError, "only one of a and b may be"),
        (lambda: jaxgemm.gemm(X, MATRIX), ValueError, r"same K, got 4 and 12 .* b of shape \(12, 20\)"),
        (lambda: jaxgemm.mlp(X, MATRIX, X), TypeError, "w_in must be an array, got BlockSparse"),
        (lambda: jaxgemm.sampled_matmul(X, X.T, X), TypeError, "pattern must be a BlockSparse"),
        (lambda: jaxgemm.sampled_matmul(X, X.T, MATRIX), ValueError, r"the pattern's shape \(12, 20\)"),
        (lambda: jaxgemm.sampled_matmul(X[0], X.T, MATRIX), ValueError, "must be matrices"),
        (lambda: jaxgemm.matmul(jax.tree.map(lambda x: x[1:], MATRIX), X), ValueError, "must have lengths"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
