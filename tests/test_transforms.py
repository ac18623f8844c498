"""The products under JAX's transformations. Small integers keep every result exact."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.oracle import BF16, F32, WEIGHT_GRADIENT

SIZES = np.array([[3, 0, 4], [1, 6, 2]], np.int32)


def small(seed, *shape):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(BF16)


def masked_ragged_dot(x, w, sizes):
    ends = jnp.cumsum(sizes)[:, None]
    member = (ends - sizes[:, None] <= jnp.arange(len(x))) & (jnp.arange(len(x)) < ends)
    return jnp.einsum("gm,mk,gkn->mn", member.astype(x.dtype), x, w)


def assert_same(transform, ours, theirs, *args):
    got = jax.jit(transform(ours))(*args)
    want = jax.jit(transform(theirs))(*(a.astype(F32) if a.dtype == BF16 else a for a in args))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.any(b)
        np.testing.assert_array_equal(a.astype(F32), b, strict=True)


def with_grads(f):
    def run(x, w, *more):
        out, pull = jax.vjp(lambda x, w: f(x, w, *more), x, w)
        return out, pull(jnp.sign(out))

    return run


def grad(f):
    return jax.grad(lambda x, w: f(x, w).astype(F32).sum(), (0, 1))


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x[::-1], w)),
    "linear_transpose": lambda f: lambda x, w: jax.linear_transpose(lambda x: f(x, w), x)(x),
    "grad of grad": lambda f: grad(lambda x, w: grad(f)(x, w)[1] * w),
    "jvp of grad": lambda f: lambda x, w: jax.jvp(grad(f), (x, w), (x, w)),
    "remat": lambda f: grad(jax.checkpoint(lambda x, w: jnp.abs(f(x, w)))),
    "scan": lambda f: grad(lambda x, w: jax.lax.scan(lambda x, w: (f(x, w), None), x, jnp.stack([w, -w]))[0]),
    "jacrev": lambda f: jax.jacrev(lambda x, w: f(x, w)[:2, 0], (0, 1)),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.grid
def test_dense(backend, name):
    ours = functools.partial(jaxgemm.matmul, backend=backend)
    assert_same(TRANSFORMS[name], ours, jnp.matmul, small(0, 9, 8), small(1, 8, 8))


@pytest.mark.quick
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.grid
def test_ragged(backend, name):
    ours = functools.partial(jaxgemm.ragged_dot, group_sizes=SIZES[0], backend=backend)
    theirs = functools.partial(masked_ragged_dot, sizes=SIZES[0])
    assert_same(TRANSFORMS[name], ours, theirs, small(0, 9, 8), small(1, 3, 8, 8))


def mapped(x, axis):
    return x[0] if axis is None else np.moveaxis(x, 0, axis)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0), (1, 2), (2, None)], ids=str)
@pytest.mark.grid
def test_gradient_of_dense_vmap(backend, axes):
    args = map(mapped, (small(0, 2, 9, 8), small(1, 2, 8, 16)), axes)
    ours = functools.partial(jaxgemm.matmul, backend=backend)
    assert_same(lambda f: with_grads(jax.vmap(f, axes)), ours, jnp.matmul, *args)


@pytest.mark.parametrize("axes", [*list(itertools.product([0, None], repeat=3))[:-1], (1, 3, 1)], ids=str)
@pytest.mark.grid
@pytest.mark.slow(backend="hopper")
def test_gradient_of_ragged_vmap(backend, axes):
    args = map(mapped, (small(0, 2, 9, 8), small(1, 2, 3, 8, 16), SIZES), axes)
    ours = functools.partial(jaxgemm.ragged_dot, backend=backend)
    assert_same(lambda f: with_grads(jax.vmap(f, axes)), ours, masked_ragged_dot, *args)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)], ids=str)
@pytest.mark.grid
def test_ragged_vmap_of_gradient(backend, axes):
    args = map(mapped, (small(0, 2, 9, 8), small(1, 2, 3, 8, 16), SIZES), axes)
    ours = functools.partial(jaxgemm.ragged_dot, backend=backend)
    assert_same(lambda f: jax.vmap(with_grads(f), axes), ours, masked_ragged_dot, *args)


def test_vmap_over_group_offset():
    x, w, sizes = small(0, 9, 8), small(1, 2, 8, 8), np.array([2, 3, 1, 3])
    f = functools.partial(jaxgemm.ragged_dot_general, x, x, sizes, WEIGHT_GRADIENT, None, None, num_groups=len(w))
    np.testing.assert_array_equal(jax.vmap(f)(np.array([0, 2])), np.stack([f(0), f(2)]))


@pytest.mark.quick
def test_a_shared_weight_stays_one_product():
    x, w = jax.ShapeDtypeStruct((4, 32, 16), BF16), jax.ShapeDtypeStruct((16, 8), BF16)
    plans = jaxgemm.explain(with_grads(jax.vmap(jaxgemm.matmul, (0, None))), x, w)
    assert sorted((p.problem.batch, p.problem.m, p.problem.n, p.problem.k) for p in plans) == [
        (1, 16, 8, 128),
        (1, 128, 8, 16),
        (1, 128, 16, 8),
    ]


@pytest.mark.quick
def test_eager_gradient_and_disabled_jit():
    x, w = small(0, 9, 8), small(1, 3, 8, 8)
    f = grad(functools.partial(jaxgemm.ragged_dot, group_sizes=SIZES[0]))
    with jax.disable_jit():
        disabled = f(x, w)
    for results in (f(x, w), disabled):
        jax.tree.map(np.testing.assert_array_equal, results, jax.jit(f)(x, w))


def test_an_eager_call_compiles_once(caplog):
    x, w = small(0, 11, 8), small(1, 3, 8, 8)
    with jax.log_compiles():
        for sizes in SIZES:
            jaxgemm.ragged_dot(x, w, sizes)
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 1


@pytest.mark.quick
def test_export_with_symbolic_shapes():
    (size,) = jax.export.symbolic_shape("size")
    x, w = small(0, 9, 8), small(1, 8, 8)
    exported = jax.export.export(jax.jit(jaxgemm.matmul))(jax.ShapeDtypeStruct((size, 8), BF16), w)
    np.testing.assert_array_equal(exported.call(x, w), jnp.matmul(x, w))

    weights, sizes = jax.ShapeDtypeStruct((size, 8, 2), BF16), jax.ShapeDtypeStruct((size,), jnp.int32)
    with pytest.raises(TypeError, match="static shapes"):
        jax.export.export(jax.jit(jaxgemm.ragged_dot), platforms=["cuda"])(x, weights, sizes)
