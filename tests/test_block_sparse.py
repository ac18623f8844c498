"""Making a `BlockSparse`, and turning it back into other formats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxgemm import BlockSparse
from tests.oracle import BF16, F32, eighths
from tests.test_sparse import densify, elements, sparse

MASK = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]], bool)
X = eighths(0, 6, 12, dtype=F32) + 1
MASKED = X * np.kron(MASK, np.ones((2, 4), F32))


@pytest.mark.quick
def test_todense_means_what_scipy_does():
    matrix = sparse((12, 20), (3, 4), 2, dtype=F32, spare=0)
    want = scipy.sparse.bsr_array(tuple(map(np.asarray, jax.tree.leaves(matrix))), matrix.shape)
    assert not want.has_canonical_format
    np.testing.assert_array_equal(matrix.todense(), want.toarray(), strict=True)
    np.testing.assert_array_equal(BlockSparse.from_scipy(want).todense(), want.toarray())


@pytest.mark.parametrize("shape", [(12, 20), (11, 18), (0, 5)], ids=str)
def test_what_is_ignored_is_not_converted(shape):
    matrix = sparse(shape, (3, 4), 2)
    want = np.asarray(densify(matrix, matrix.blocks))
    matrix = matrix.with_blocks(jnp.where(elements(matrix) == want.size, np.nan, matrix.blocks))
    again = BlockSparse.from_gebsr(*matrix.to_gebsr(), shape=shape, block_shape=(3, 4))
    for got in (matrix.todense(), again.todense(), matrix.to_scipy().toarray().astype(BF16)):
        np.testing.assert_array_equal(got, want, strict=True)


def test_from_a_mask_or_from_zeros():
    for matrix in (BlockSparse.from_mask(X, MASK), BlockSparse.from_dense(MASKED, (2, 4))):
        assert (matrix.indices.tolist(), matrix.indptr.tolist()) == ([0, 2, 1], [0, 2, 2, 3])
        np.testing.assert_array_equal(matrix.todense(), MASKED)


@pytest.mark.parametrize(
    "x", [MASKED[:5, :9], 0 * X, X[:0], np.where(X > 1.4, np.nan, 0)], ids=["odd", "0", "none", "nan"]
)
def test_a_dense_round_trip(x):
    np.testing.assert_array_equal(BlockSparse.from_dense(x, (2, 4)).todense(), x)


def test_a_traced_mask():
    make = jax.jit(lambda mask: BlockSparse.from_mask(X, mask, max_blocks=5))
    np.testing.assert_array_equal(make(MASK).todense(), MASKED)
    assert make(MASK).blocks.shape == (5, 2, 4) and not make(MASK).blocks[3:].any()
    assert jnp.isnan(make(~MASK).blocks).all() and make(~MASK).indptr[-1] == 6

    gradient = jax.jit(jax.grad(lambda x, mask: BlockSparse.from_mask(x, mask, max_blocks=5).blocks.sum()))
    np.testing.assert_array_equal(gradient(X, MASK), MASKED != 0)
    assert jnp.isnan(gradient(X, ~MASK)).any()


def test_the_operator():
    matrix = BlockSparse.from_mask(X, MASK)
    for got, want in [(matrix @ X.T, MASKED @ X.T), (X.T @ matrix, X.T @ MASKED), (jnp.eye(6) @ matrix, MASKED)]:
        np.testing.assert_array_equal(got, want)


@pytest.mark.quick
def test_a_constant_mask_needs_no_capacity_and_passes_a_gradient():
    gradient = jax.jit(jax.grad(lambda x: (BlockSparse.from_mask(x, MASK).todense() ** 2).sum()))(X)
    np.testing.assert_array_equal(gradient, 2 * MASKED)


@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, scipy.sparse.csc_matrix, scipy.sparse.bsr_array])
def test_scipy_formats_are_cut_into_blocks(kind):
    given = kind(MASKED)
    matrix = BlockSparse.from_scipy(given, (4, 5))
    assert matrix.block_shape == (4, 5) and matrix.shape == given.shape == X.shape
    np.testing.assert_array_equal(matrix.todense(), MASKED)


@pytest.mark.parametrize("direction, values", [("row", [1, 2, 3, 4, 5, 6]), ("column", [1, 4, 2, 5, 3, 6])])
@pytest.mark.parametrize("base", [0, 1])
def test_gebsr(direction, values, base):
    arrays, layout = (F32(values), np.array([1]) + base, np.array([0, 0, 1]) + base), {"direction": direction}
    matrix = BlockSparse.from_gebsr(*arrays, shape=(4, 6), block_shape=(2, 3), index_base=base, **layout)
    np.testing.assert_array_equal(matrix.todense(), np.pad([[1, 2, 3], [4, 5, 6]], ((2, 0), (3, 0))))
    assert all(map(np.array_equal, matrix.to_gebsr(index_base=base, **layout), arrays))


def test_gebsr_rows_come_out_sorted_and_distinct():
    matrix = BlockSparse(F32([1, 2, 4]).reshape(3, 1, 1), np.array([2, 0, 2]), np.array([0, 3]), shape=(1, 3))
    assert [x.tolist() for x in matrix.to_gebsr()] == [[2, 5], [0, 2], [0, 2]]


def test_stacked_patterns():
    matrices = jax.vmap(lambda mask: BlockSparse.from_mask(X, mask, max_blocks=6))(np.stack([MASK, ~MASK]))
    np.testing.assert_array_equal(matrices.todense(), [MASKED, X - MASKED])


def make(indices=(0, 2, 1), indptr=(0, 2, 2, 3), blocks=(3, 2, 4), shape=(6, 12)):
    return BlockSparse(np.ones(blocks), np.array(indices), np.array(indptr), shape=shape)


def gebsr(values=24, **options):
    arrays = np.ones(values), np.array([0, 2, 1]), np.array([0, 2, 2, 3])
    return BlockSparse.from_gebsr(*arrays, shape=(6, 12), block_shape=(2, 4), **options)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: make(indptr=(1, 2, 2, 3)), ValueError, r"indptr must start at 0, but indptr\[0\] is 1"),
        (lambda: make(indptr=(0, 2, 1, 3)), ValueError, r"indptr must never fall, but indptr\[2\] is 1"),
        (lambda: make(indptr=(0, 2, 2, 4)), ValueError, "indptr must stay within the 3 blocks"),
        (lambda: make(indptr=(0, 2, 3)), ValueError, r"must have lengths \(3, 4\)"),
        (lambda: make(indices=(0, 3, 1)), ValueError, r"block columns from 0 to 2, but indices\[1\] is 3"),
        (lambda: make(indices=(0, -1, 1)), ValueError, r"indices\[1\] is -1"),
        (lambda: make(indices=(0, 2**32, 1)), ValueError, r"indices\[1\] is"),
        (lambda: make(indices=(0.0, 2.0, 1.0)), TypeError, "indices must hold integers"),
        (lambda: make(blocks=(3, 8)), ValueError, r"blocks must be \[..., capacity, rows, cols\]"),
        (lambda: jax.tree.map(jnp.float32, make()).todense(), TypeError, "must hold integers.* with_blocks"),
        (lambda: make(shape=6), TypeError, "shape must be two static integers"),
        (lambda: make().with_blocks(X), ValueError, r"blocks must end in the axes \(3, 2, 4\)"),
        (lambda: make(blocks=(2, 3, 2, 4)).to_scipy(), ValueError, "only one matrix"),
        (lambda: BlockSparse.from_dense(X, (0, 4)), ValueError, "block_shape must be two integers from 1"),
        (lambda: BlockSparse.from_dense(X[0], (2, 4)), ValueError, "x must have two axes"),
        (lambda: BlockSparse.from_dense(X, (2, 4), max_blocks=8), ValueError, "max_blocks .* at least 9, got 8"),
        (lambda: jax.jit(BlockSparse.from_mask)(X, MASK), ValueError, "max_blocks must be given"),
        (lambda: BlockSparse.from_mask(X[1:], MASK), ValueError, "pass block_shape"),
        (lambda: BlockSparse.from_mask(X, MASK, block_shape=(3, 4)), ValueError, r"each of \(2, 3\) blocks"),
        (lambda: BlockSparse.from_scipy(X), TypeError, "must be a SciPy sparse matrix"),
        (lambda: gebsr(23), ValueError, "values must hold 3 blocks of 2 x 4"),
        (lambda: gebsr(index_base=1), ValueError, "indptr = row_ptr - 1: indptr must start at"),
        (lambda: gebsr(direction="col"), ValueError, "direction must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
