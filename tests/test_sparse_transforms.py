"""Block-sparse products under JAX's transformations, and on a mesh of four CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm import BlockSparse
from tests.oracle import F32, assert_close, eighths, in_float64, with_gradients
from tests.test_fused_transforms import MORE_TRANSFORMS, assert_same
from tests.test_moe_transforms import MODES
from tests.test_sharding import mesh_of, put
from tests.test_sparse import densify, sample, slow, sparse

MATRIX = BlockSparse(eighths(0, 4, 4, 2, dtype=F32), np.array([3, 0, 3, 1]), np.array([0, 3, 4]), shape=(8, 8))
X = eighths(1, 8, 8, dtype=F32)
matmul = functools.partial(jaxgemm.matmul, precision="highest")
sampled_matmul = functools.partial(jaxgemm.sampled_matmul, precision="highest")

# Each has our function of two square matrices, and the plain one.
PRODUCTS = {
    "bare": (
        lambda x, w: matmul(x, MATRIX.with_blocks(w[:4].reshape(4, 4, 2))),
        lambda x, w: x @ densify(MATRIX, w[:4].reshape(4, 4, 2)),
    ),
    "fused": (
        lambda x, w: matmul(MATRIX.with_blocks(w[:4].reshape(4, 4, 2)), x, epilogue=lambda y: jnp.tanh(y + w[7])),
        lambda x, w: jnp.tanh(densify(MATRIX, w[:4].reshape(4, 4, 2)) @ x + w[7]),
    ),
    "sampled": (
        lambda x, w: sampled_matmul(x, w, MATRIX).todense(),
        lambda x, w: densify(MATRIX, sample(MATRIX, x @ w)),
    ),
}
IN_CI = {("bare", "grad of grad"), ("fused", "scan"), ("sampled", "jvp")}


@pytest.mark.parametrize(
    "product, name",
    [pytest.param(p, t, marks=() if (p, t) in IN_CI else slow) for p in PRODUCTS for t in MORE_TRANSFORMS],
)
def test_transform(product, name):
    assert_same(MORE_TRANSFORMS[name], *PRODUCTS[product], X, X.T)


def spelled_out(blocks, indices, indptr):
    """The dense matrix, for a pattern that may be traced."""
    rows = (indptr[:-1, None] <= jnp.arange(4)) & (jnp.arange(4) < indptr[1:, None])
    return jnp.einsum("ip,pj,prc->irjc", 1.0 * rows, jax.nn.one_hot(indices, 4), blocks).reshape(8, 8)


@pytest.mark.parametrize("is_outside", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    "mapped",
    ["x", "pattern", *(pytest.param(own, marks=slow) for own in ("blocks", "blocks pattern", "blocks pattern x"))],
)
def test_vmap(mapped, is_outside):
    def ours(blocks, x, pattern):
        matrix = BlockSparse(blocks, *pattern, shape=(8, 8))
        return matmul(matrix, x, epilogue=jnp.sin), matmul(x, matrix), sampled_matmul(x, x, matrix).todense()

    def plain(blocks, x, pattern):
        whole = spelled_out(blocks, *pattern)
        return jnp.sin(whole @ x), x @ whole, x @ x * spelled_out(jnp.ones_like(blocks), *pattern)

    def transform(f):
        inner = f if is_outside else jax.vmap(f, axes)

        def run(blocks, x, pattern):
            return with_gradients(lambda blocks, x: inner(blocks, x, pattern))(blocks, x)

        return jax.vmap(run, axes) if is_outside else run

    axes = tuple(1 if name in mapped else None for name in ("blocks", "x", "pattern"))
    first = jax.device_get((MATRIX.blocks, X, (MATRIX.indices, MATRIX.indptr)))
    second = -first[0][::-1], X.T, (np.int32([2, 2, 0, 1]), np.int32([0, 0, 3]))
    arguments = [
        jax.tree.map(lambda *xs: np.stack(xs, 1), a, b) if axis else a
        for a, b, axis in zip(first, second, axes, strict=True)
    ]
    assert_same(transform, ours, plain, *arguments)


@pytest.mark.slow
def test_a_stack_of_patterns_needs_no_vmap():
    def make(seed):
        return BlockSparse.from_dense(sparse((8, 8), (4, 2), 1, dtype=F32, seed=seed).todense(), (4, 2), max_blocks=8)

    stack = jax.tree.map(lambda *xs: jnp.stack(xs)[:, None], make(0), make(1))
    whole, x = np.asarray(stack.todense()), eighths(2, 3, 8, 8, dtype=F32)
    np.testing.assert_array_equal(matmul(stack, x), whole @ x)
    is_stored = np.asarray(stack.with_blocks(jnp.ones_like(stack.blocks)).todense())
    np.testing.assert_array_equal(sampled_matmul(x, X, stack).todense(), x @ X * is_stored)


@pytest.mark.quick
def test_the_gradient_of_the_pytree():
    gradient = jax.jit(jax.grad(lambda matrix: matmul(matrix, X).sum(), allow_int=True))(MATRIX)
    np.testing.assert_array_equal(gradient.blocks, sample(MATRIX, jnp.tile(X.sum(1), (8, 1))))


@pytest.mark.parametrize("product", ["fused", *(pytest.param(own, marks=slow) for own in ("bare", "sampled"))])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=slow), "manual"], ids=str)
def test_tokens_are_sharded(axis_type, product):
    def f(x, blocks, dense=False):
        if product == "sampled":
            return sample(MATRIX, x.T @ x) if dense else sampled_matmul(x, x, MATRIX, trans_a=True).blocks
        epilogue = jnp.tanh if product == "fused" else None
        if dense:
            return (epilogue or jnp.asarray)(x @ densify(MATRIX, blocks))
        return matmul(x, MATRIX.with_blocks(blocks), epilogue=epilogue)

    def per_shard(x, blocks):
        return jax.lax.psum(f(x, blocks), "x") if product == "sampled" else f(x, blocks)

    def step(f):
        return jax.value_and_grad(lambda *xs: (f(*xs) ** 2).sum(), (0, 1))

    mesh, out = mesh_of(AxisType.Auto if axis_type == "manual" else axis_type), P() if product == "sampled" else P("x")
    ours = jax.shard_map(per_shard, mesh=mesh, in_specs=(P("x"), P()), out_specs=out) if axis_type == "manual" else f
    blocks = np.asarray(MATRIX.blocks)
    want = in_float64(step(functools.partial(f, dense=True)), X, blocks)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(step(ours))(*put(mesh, (X, P("x")), (blocks, P()))), want, 1e-5)


def test_a_sharded_matrix_is_gathered():
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        x, blocks, indices = put(
            mesh, (X, P("x")), *((np.asarray(own), P("x")) for own in (MATRIX.blocks, MATRIX.indices))
        )
        matrix = BlockSparse(blocks, indices, np.array([0, 3, 4]), shape=(8, 8))
        np.testing.assert_array_equal(jax.jit(matmul)(x, matrix), X @ np.asarray(jax.jit(BlockSparse.todense)(matrix)))
        np.testing.assert_array_equal(
            jax.jit(lambda x: BlockSparse.from_dense(x, (4, 2), max_blocks=8).todense())(x), X
        )


@pytest.mark.parametrize("mode", [name if name == "strict" else pytest.param(name, marks=slow) for name in MODES])
def test_modes(mode):
    def f(x, w):
        return matmul(x, BlockSparse.from_dense(w, (3, 2), max_blocks=12), trans_b=True)

    want = in_float64(with_gradients(lambda x, w: x @ w.T), X, X + 1)
    with MODES[mode]():
        assert_close((with_gradients(f) if mode == "eager" else jax.jit(with_gradients(f)))(X, X + 1), want, 0)
