"""Grouped products under JAX's transformations, and on a mesh of four CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.oracle import F32, assert_close, eighths, in_float64, with_gradients
from tests.test_fused_transforms import MORE_TRANSFORMS, assert_same
from tests.test_grouped import SMALL, factors, members, slow, struct
from tests.test_moe_transforms import MODES
from tests.test_sharding import mesh_of, put
from tests.test_transforms import TRANSFORMS

X = eighths(1, 8, 8, dtype=F32)
grouped_matmul = functools.partial(jaxgemm.grouped_matmul, precision="highest")


def one_by_one(xs, ws, epilogue=None, operands=None):
    products = list(map(jnp.matmul, xs, ws))
    return [epilogue(y, *own) for y, own in zip(products, operands, strict=True)] if epilogue else products


def layer(multiply, is_fused, x, w):
    """Two products of different shapes, side by side."""
    fused = {"epilogue": lambda z, bias: jnp.tanh(z + bias), "operands": [(w[0, :3],), (w[1, 3:],)]}
    return jnp.concatenate(multiply([x, x[:, :6]], [w[:, :3], w[:6, 3:]], **(fused if is_fused else {})), axis=1)


def ours_and_plain(is_fused):
    return [functools.partial(layer, multiply, is_fused) for multiply in (grouped_matmul, one_by_one)]


IN_CI = {(False, "grad of grad"), (True, "remat"), (True, "jvp")}


@pytest.mark.parametrize(
    "is_fused, name",
    [pytest.param(f, t, marks=() if (f, t) in IN_CI else slow) for f in (False, True) for t in MORE_TRANSFORMS],
)
def test_transform(is_fused, name):
    assert_same(MORE_TRANSFORMS[name], *ours_and_plain(is_fused), X, X.T)


@pytest.mark.quick
def test_linear_transpose():
    assert_same(TRANSFORMS["linear_transpose"], *ours_and_plain(False), X, X.T)


@pytest.mark.parametrize("is_fused", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("axes", [(0, None), *(pytest.param(own, marks=slow) for own in [(None, 0), (1, 2)])], ids=str)
def test_vmap(axes, is_fused):
    args = [X if axis is None else np.stack([X, X.T], axis) for axis in axes]
    assert_same(lambda f: with_gradients(jax.vmap(f, axes)), *ours_and_plain(is_fused), *args)


def test_mapping_one_product_leaves_the_others_as_they_are():
    def f(x, xs, ws):
        return jax.vmap(lambda x: jaxgemm.grouped_matmul([x, *xs], ws), out_axes=[0, None, None])(x)

    (x, *xs), ws = factors(SMALL[:3], make=struct)
    (plan,) = jaxgemm.explain(f, struct(0, 5, *x.shape), xs, ws, device="h100")
    assert [(own.batch, own.m) for own in plan.problem.members] == [(1, 5 * 64), (1, 128), (1, 192)]


def test_a_policy_saves_the_residuals():
    def step(policy, xs, ws):
        f = functools.partial(jaxgemm.grouped_matmul, epilogue=jax.nn.gelu, residual_name="z")
        out, pull = jax.vjp(jax.checkpoint(f, policy=policy), xs, ws)
        return pull(out)

    policies = None, jax.checkpoint_policies.save_only_these_names("z")
    assert [members(functools.partial(step, own), *factors(SMALL[:4], make=struct)) for own in policies] == [
        [4] * 4,
        [4] * 3,
    ]


@pytest.mark.parametrize("is_fused", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=slow), "manual"], ids=str)
def test_tokens_are_sharded(axis_type, is_fused):
    def step(f):
        return jax.value_and_grad(lambda *xs: (f(*xs) ** 2).sum(), (0, 1))

    (ours, plain), mesh = ours_and_plain(is_fused), mesh_of(AxisType.Auto if axis_type == "manual" else axis_type)
    if axis_type == "manual":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    want = in_float64(step(plain), X, X.T)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(step(ours))(*put(mesh, (X, P("x")), (X.T, P()))), want, 1e-5)


@slow
@pytest.mark.parametrize("mode", MODES)
def test_modes(mode):
    ours, plain = (functools.partial(lambda f, x, w: f([x, w], [w, x]), f) for f in (grouped_matmul, one_by_one))
    want = in_float64(with_gradients(plain), X, X + 1)
    with MODES[mode]():
        assert_close((with_gradients(ours) if mode == "eager" else jax.jit(with_gradients(ours)))(X, X + 1), want, 0)


@slow
def test_symbolic_shapes():
    (rows,) = jax.export.symbolic_shape("rows")
    exported = jax.export.export(jax.jit(ours_and_plain(True)[0]))(jax.ShapeDtypeStruct((rows, 8), F32), X)
    assert_close(exported.call(X[:5], X), in_float64(ours_and_plain(True)[1], X[:5], X), 1e-6)


@pytest.mark.parametrize("epilogue", [None, jnp.multiply])
def test_a_second_eager_call_compiles_nothing(epilogue, caplog):
    def run(scale):
        return grouped_matmul([X[:3], X], [X, X[:, :7]], epilogue=epilogue, operands=epilogue and [(scale,), (2.5,)])

    with jax.log_compiles():
        run(1.5)
        assert "Compiling" in caplog.text
        caplog.clear()
        run(0.5)
    assert "Compiling" not in caplog.text
