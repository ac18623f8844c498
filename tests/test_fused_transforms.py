"""Products with epilogues under JAX's transformations, and on a mesh of four CPU devices."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.oracle import BF16, F32, assert_close, eighths, in_float64, with_gradients
from tests.test_layers import plain_glu
from tests.test_sharding import mesh_of, put
from tests.test_transforms import TRANSFORMS, masked_ragged_dot

SIZES = np.int32([[3, 0, 4], [1, 6, 1]])


def epilogue(acc, bias):
    y = jnp.tanh(acc + bias)
    return y * acc, jnp.sum(y * y, 0)


def group_epilogue(acc, bias):
    return jnp.tanh(acc + bias) * acc


def masked_bias(bias, sizes):
    return masked_ragged_dot(jnp.ones((8, 1)), bias[:, None], sizes)


def layer(layout):
    def parts(w):
        return (w[:, :8], w[:, 8:]) if layout == "pair" else w

    def ours(x, w, bias, **options):
        gate_layout = None if layout == "pair" else layout
        return jaxgemm.mlp(x, parts(w), w[:, 8:], gate_layout=gate_layout, b_out=bias, **options)

    return ours, lambda x, w, bias: plain_glu(layout, jax.nn.silu, x, parts(w)) @ w[:, 8:] + bias, (8, 16), (8,)


def summed(results):
    return results[0] + results[1]


# Ours, plain JAX, and the shapes of a weight and a bias. Each maps [8, 8] to [8, 8].
OPERATIONS = {
    "matmul": (
        lambda x, w, bias, **options: summed(jaxgemm.matmul(x, w, epilogue=epilogue, operands=(bias,), **options)),
        lambda x, w, bias: summed(epilogue(x @ w, bias)),
        (8, 8),
        (8,),
    ),
    "ragged": (
        lambda x, w, bias, **options: jaxgemm.ragged_dot(
            x, w, SIZES[0], epilogue=group_epilogue, operands=(bias,), **options
        ),
        lambda x, w, bias: group_epilogue(masked_ragged_dot(x, w, SIZES[0]), masked_bias(bias, SIZES[0])),
        (3, 8, 8),
        (3, 8),
    ),
    "gemm": (
        lambda x, w, bias, **options: jaxgemm.gemm(x, w, x, alpha=bias, activation="gelu", **options),
        lambda x, w, bias: jax.nn.gelu(bias * (x @ w) + x),
        (8, 8),
        (8,),
    ),
    "pair": layer("pair"),
    "halves": layer("halves"),
    "interleaved": layer("interleaved"),
}
each = pytest.mark.parametrize("name", OPERATIONS)


def setup(name, *leading):
    ours, plain, *shapes = OPERATIONS[name]
    arrays = [eighths(i + 1, *leading, *shape, dtype=F32) for i, shape in enumerate([(8, 8), *shapes])]
    return functools.partial(ours, precision="highest"), plain, arrays


def assert_same(transform, ours, plain, *arrays, error=1e-5):
    want = in_float64(transform(plain), *arrays)
    assert all(np.any(x) for x in jax.tree.leaves(want))
    assert_close(jax.jit(transform(ours))(*arrays), want, error)


MORE_TRANSFORMS = {name: f for name, f in TRANSFORMS.items() if name != "linear_transpose"} | {
    "jacfwd": lambda f: jax.jacfwd(lambda x, w: f(x, w)[:2, 0], (0, 1)),
    "grad of jvp": lambda f: jax.grad(lambda x, w: jax.jvp(f, (x, w), (x, w))[1].sum(), (0, 1)),
    "linearize": lambda f: lambda x, w: jax.linear_transpose(jax.linearize(f, x, w)[1], x, w)(x),
}


@each
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(f, id=name, marks=[pytest.mark.quick] * (name in ("jvp of grad", "scan")))
        for name, f in MORE_TRANSFORMS.items()
    ],
)
@pytest.mark.grid
def test_transform(name, transform):
    ours, plain, (x, w, bias) = setup(name)
    assert_same(transform, functools.partial(ours, bias=bias), functools.partial(plain, bias=bias), x, w)


@each
@pytest.mark.parametrize("axes", [*list(itertools.product([None, 0], repeat=3))[1:], (1, -1, -1)], ids=str)
@pytest.mark.grid
@pytest.mark.grid
def test_vmap(name, axes):
    ours, plain, stacked = setup(name, 2)
    arrays = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(stacked, axes, strict=True)]
    assert_same(lambda f: with_gradients(jax.vmap(f, axes)), ours, plain, *arrays)
    assert_same(lambda f: jax.vmap(with_gradients(f), axes), ours, plain, *arrays)


@each
@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None)], ids=str)
@pytest.mark.grid
def test_vmap_on_the_kernel(hopper, name, axes):
    ours, plain, stacked = setup(name, 2)
    arrays = [x[0] if axis is None else x for x, axis in zip(stacked, axes, strict=True)]
    ours = functools.partial(ours, precision=None, backend=hopper)
    assert_same(lambda f: with_gradients(jax.vmap(f, axes)), ours, plain, *arrays, error=2.0**-8)  # tf32 has 11 bits.


@pytest.mark.parametrize("axes", [(None, None, 0), (0, 0, 0)], ids=str)
def test_vmap_over_group_sizes(backend, axes):
    def ours(x, bias, sizes):
        return jaxgemm.ragged_dot(x, w, sizes, epilogue=group_epilogue, operands=(bias,), backend=backend)

    def plain(x, bias, sizes):
        return group_epilogue(masked_ragged_dot(x, w, sizes), masked_bias(bias, sizes))

    x, (w, _), bias = setup("ragged", 2)[2]
    arrays = [x if axis == 0 else x[0] for x, axis in zip((x, bias), axes, strict=False)]
    assert_same(
        lambda f: with_gradients(lambda *xs: jax.vmap(f, axes)(*xs, SIZES)), ours, plain, *arrays, error=2.0**-8
    )


def test_a_mapped_layer_keeps_one_product_per_weight():
    x, w = jax.ShapeDtypeStruct((4096, 512), BF16), jax.ShapeDtypeStruct((512, 512), BF16)
    plans = jaxgemm.explain(with_gradients(jax.vmap(jaxgemm.mlp, (0, None, None))), x, w, w, device="h100")
    assert [(p.problem.batch, p.problem.m * p.problem.n * p.problem.k) for p in plans] == [(1, 4096 * 512 * 512)] * 6


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_one_layer_differentiated_in_different_arguments(wrap):
    def transform(f):
        return jax.grad(wrap(lambda w, v: f(f(f(x, w, bias), v, bias), x, bias).sum()), (0, 1))

    ours, plain, (x, w, bias) = setup("gemm")
    assert_close(transform(jax.jit(ours))(w, w.T), in_float64(transform(plain), w, w.T), 1e-5)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


@jax.custom_vjp
def reversed_gradient(x):
    return x


@jax.custom_vjp
def unit_gradient(x):
    return x


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), *ts))
reversed_gradient.defvjp(lambda x: (x, x), lambda x, ct: (-ct * jnp.cos(x),))
unit_gradient.defvjp(lambda x: (x, None), lambda _, ct: (ct / jnp.linalg.norm(ct),))


@pytest.mark.quick
@pytest.mark.parametrize(
    "function",
    [
        lambda acc, b: jnp.sin(straight_through(4 * acc + b)),
        lambda acc, b: reversed_gradient(acc) * b,
        lambda acc, b: acc * unit_gradient(b),
        lambda acc, b: jnp.logaddexp(acc, b),
        lambda acc, b: (acc + b, jax.lax.stop_gradient(acc + b)),
        lambda acc, b: jax.checkpoint(jnp.sin)(acc) + jax.nn.relu(b),
    ],
)
def test_custom_derivatives_are_kept(function):
    def ours(x, w, b):
        return jaxgemm.matmul(x, w, epilogue=function, operands=(b,), precision="highest")

    assert_same(with_gradients, ours, lambda x, w, b: function(x @ w, b), *setup("matmul")[2])


def test_a_custom_derivative_that_is_not_elementwise_raises():
    x = np.ones((4, 4), F32)
    with pytest.raises(ValueError, match=r"custom derivative .* must be elementwise"):
        jax.grad(lambda x: jaxgemm.matmul(x, x, epilogue=unit_gradient).sum())(x)


@each
@pytest.mark.parametrize("mode", ["x64", "strict", "eager", "leaks"])
@pytest.mark.grid
def test_modes(name, mode):
    ours, plain, arrays = setup(name)
    want = in_float64(with_gradients(plain), *arrays)
    modes = {
        "x64": jax.enable_x64,
        "strict": lambda: jax.numpy_dtype_promotion("strict"),
        "eager": jax.disable_jit,
        "leaks": jax.checking_leaks,
    }
    with modes[mode]():
        assert_close(with_gradients(ours)(*arrays), want, 1e-5)


def test_export_with_a_symbolic_batch():
    x, w, bias = setup("matmul")[2]
    f = jax.jit(lambda x: jaxgemm.mlp(x, (w, w.T), w, b_out=bias))
    with jax.default_device(jax.devices("cpu")[0]):
        exported = jax.export.export(f, platforms=["cpu"])(jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), F32))
        assert_close(exported.call(x), np.asarray(f(x)), 1e-6)


@pytest.mark.quick
@each
@pytest.mark.parametrize("check_vma", [True, False])
def test_data_parallelism_in_shard_map(name, check_vma):
    ours, plain, (_, w, bias) = setup(name)
    mapped = jax.shard_map(
        ours, mesh=mesh_of(AxisType.Auto), in_specs=(P("x"), P(), P()), out_specs=P("x"), check_vma=check_vma
    )
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(
            with_gradients,
            mapped,
            lambda x, *rest: jnp.concatenate([plain(half, *rest) for half in jnp.split(x, 2)]),
            eighths(0, 16, 8, dtype=F32),
            w,
            bias,
        )


def mlp_and_reductions(x, gate, up, down, bias):
    y = jaxgemm.mlp(x, (gate, up), down, b_in=(bias, bias))
    return jaxgemm.matmul(y, gate, epilogue=lambda acc: (jax.nn.relu(acc + bias), acc.sum(0), acc.max()))


def plain_mlp_and_reductions(x, gate, up, down, bias):
    acc = jax.nn.silu(x @ gate + bias) * (x @ up + bias) @ down @ gate
    return jax.nn.relu(acc + bias), acc.sum(0), acc.max()


@pytest.mark.quick
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("in_context", [True, False])
@pytest.mark.parametrize(
    "specs",
    [
        (P("x"), P(None, "y"), P(None, "y"), P("y"), P("y")),
        (P("x"), P("x"), P(), P(None, "x"), P()),
        (P("x", "y"), P("y"), P("y"), P(), P("y")),
    ],
    ids=["tensor", "fsdp", "contraction"],
)
def test_sharded_arrays(axis_type, in_context, specs):
    arrays = [eighths(i, *shape, dtype=F32) for i, shape in enumerate([(12, 8), (8, 16), (8, 16), (16, 8), (16,)])]

    def transform(f):
        return jax.value_and_grad(lambda *xs: sum(jnp.sum(y * y) for y in f(*xs)), range(5))

    want, mesh = in_float64(transform(plain_mlp_and_reductions), *arrays), mesh_of(axis_type)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        assert_close(jax.jit(transform(mlp_and_reductions))(*put(mesh, *zip(arrays, specs, strict=True))), want, 1e-5)


def test_tensor_parallelism_gathers_nothing_and_keeps_the_kernels():
    mesh, x, w = mesh_of(AxisType.Explicit), np.ones((256, 256), BF16), np.ones((256, 256), BF16)
    f = jax.value_and_grad(lambda x, *w: jaxgemm.mlp(x, w[:2], w[2]).sum(), range(4))
    with jax.set_mesh(mesh):
        arrays = put(mesh, (x, P("x")), (w, P(None, "y")), (w, P(None, "y")), (w, P("y")))
        assert "all-gather" not in jax.jit(f).lower(*arrays).compile().as_text()
        fused = [plan.problem for plan in jaxgemm.explain(f, *arrays, device="h100") if plan.problem.epilogue]
    assert [(p.m, p.out_n, p.k) for p in fused] == [(128, 128, 256)] * 2


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_second_derivative_in_a_packed_bias(layout):
    x, w, bias = (eighths(i, *shape, dtype=F32) for i, shape in enumerate([(3, 4), (4, 6), (6,)]))
    ours = functools.partial(jaxgemm.glu, x, w, gate_layout=layout, precision="highest")
    plain = functools.partial(plain_glu, layout, jax.nn.silu, x, w)
    assert_same(lambda f: jax.hessian(lambda bias: f(bias=bias).sum()), ours, plain, bias)


def test_a_custom_derivative_that_captures_a_tracer_raises():
    def gradient(x, scale):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda xs, ts: (xs[0], ts[0] * scale))
        return jax.grad(lambda x: jaxgemm.matmul(x, x, epilogue=f).sum())(x)

    with pytest.raises(ValueError, match="should take as an argument"):
        jax.jit(gradient)(np.ones((4, 4), F32), 2.0)


def test_out_sharding_leaves_reductions_alone():
    mesh, (x, w, _) = mesh_of(AxisType.Explicit), setup("ragged")[2]
    with jax.set_mesh(mesh):
        arrays = put(mesh, (x, P()), (w, P()), (SIZES[0], P()))
        y, most = jaxgemm.ragged_dot(*arrays, out_sharding=P("x", None), epilogue=lambda acc: (acc, acc.max()))
    assert y.sharding.spec == P("x", None) and most == np.asarray(y).max()
