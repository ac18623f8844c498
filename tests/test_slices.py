"""XLA lets a kernel read and write slices of larger arrays in place, as in a scan. That must change no result."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm
from tests import absent_gpu
from tests.oracle import BF16, ROUNDED, assert_close, eighths, normal, with_gradients
from tests.test_compile import needs_compiler

SIZE = 2048  # So many tiles that some end before others begin.
PATTERN = np.int32([*range(32), *range(32)][::-1]), np.arange(0, 65, 4, dtype=np.int32)


def relu(a, b, c=None, **options):
    return jaxgemm.gemm(a, b, c, alpha=2**-3, activation="relu", in_place=c is not None, **options)


def ragged(x, w, **options):
    return jaxgemm.ragged_dot(x, w, np.int32([700, 0, 1348]), **options)


def sparse(w, x, **options):
    matrix = jaxgemm.BlockSparse(w[:128].reshape(64, 64, 64), *PATTERN, shape=(1024, SIZE))
    return jaxgemm.matmul(matrix, x, **options)


# Each takes two stacks of three matrices, of which the first is donated.
CASES = {
    "c is a slice": lambda xs, ws, **o: relu(ws[0], ws[1], xs[1], **o),
    "c is scanned": lambda xs, ws, **o: lax.map(lambda c: relu(ws[0], ws[1], c, **o), xs),
    "the result is stacked": lambda xs, ws, **o: lax.map(lambda w: relu(xs[0], w, w * 2, **o), ws),
    "c is also lhs": lambda xs, ws, **o: lax.scan(lambda x, w: (relu(x, w, x, **o), None), xs[0], ws[:2])[0],
    "lhs is replaced": lambda xs, ws, **o: xs.at[1].set(relu(xs[1], ws[0], **o)),
    "part of rhs is replaced": lambda xs, ws, **o: xs.at[1, :1536].set(relu(ws[0, :1536], xs[1], **o)),
    "ragged rows are replaced": lambda xs, ws, **o: xs.at[1].set(ragged(xs[1], ws, **o)),
    "gathered rows are replaced": lambda xs, ws, **o: xs.at[1, :1024].set(sparse(ws[0], xs[1], **o)),
}


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_xla(name):
    xs, ws = eighths(0, 3, SIZE, SIZE), eighths(1, 3, SIZE, SIZE)
    got, want = (
        jax.jit(functools.partial(CASES[name], backend=backend), donate_argnums=0)(jnp.array(xs), ws)
        for backend in ("hopper", "xla")
    )
    assert_close(got, np.asarray(want).astype(float), 2.0**-7)  # A second layer rounds differently now and then.


@pytest.mark.large
def test_an_odd_transpose_replaces_its_operand():
    xs = normal(0, 3, 1026, 4160)
    update = jax.jit(lambda xs: xs.at[1].set(jaxgemm.blas.transpose(xs[1]).reshape(1026, 4160)), donate_argnums=0)
    np.testing.assert_array_equal(update(jnp.array(xs))[1], xs[1].T.reshape(1026, 4160))


@pytest.mark.large
@pytest.mark.parametrize("gate_layout", ["halves", None])
@pytest.mark.parametrize("is_moe", [False, True])
def test_gradients_of_scanned_layers(is_moe, gate_layout):
    """The backward kernel overwrites a saved array, which is a slice of the scan's stack."""
    experts, ids = (4,) * is_moe, np.random.default_rng(0).integers(0, 4, (512, 2), np.int32)
    w_in = (
        normal(1, 2, *experts, 256, 768) / 16
        if gate_layout
        else [normal(i, 2, *experts, 256, 384) / 16 for i in (1, 2)]
    )
    arrays = jax.tree.map(
        lambda x: x.astype(BF16), (normal(0, 512, 256), (w_in, normal(3, 2, *experts, 384, 256) / 16))
    )

    def model(backend, x, layers):
        routing = (ids, np.full(ids.shape, 0.5, np.float32)) * is_moe
        layer = functools.partial(jaxgemm.moe if is_moe else jaxgemm.mlp, gate_layout=gate_layout, backend=backend)
        return lax.scan(lambda x, weights: (x + layer(x, *routing, *weights), None), x, layers)[0]

    got, want = (jax.jit(with_gradients(functools.partial(model, own)))(*arrays) for own in ("hopper", "xla"))
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        x, y = np.asarray(x, np.float32), np.asarray(y, np.float32)
        assert np.linalg.norm(x - y) < ROUNDED / 4 * np.linalg.norm(y)


def slicing_fusions(name):
    """The compiled program, and each of its computations that has a kernel among slices."""
    like = jax.ShapeDtypeStruct((3, SIZE, SIZE), BF16)
    text = absent_gpu.compile(functools.partial(CASES[name], backend="hopper"), like, like, donate_argnums=0).as_text()
    return text, re.findall(r"^%dynamic-slice-fusion.*?^}", text, re.M | re.S)


@needs_compiler
@pytest.mark.parametrize(
    "name", ["part of rhs is replaced", pytest.param("ragged rows are replaced", marks=pytest.mark.slow)]
)
def test_a_kernel_does_not_write_the_slice_that_it_reads(name):
    _, fusions = slicing_fusions(name)
    assert fusions and not any("dynamic-update-slice(" in fusion for fusion in fusions)


@needs_compiler
def test_an_overwritten_lhs_is_copied():
    text, fusions = slicing_fusions("c is also lhs")
    assert fusions and re.search(rf"= bf16\[1,1,{SIZE},{SIZE}\]\S* copy\(", text)
