"""Products on a mesh of four CPU devices."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.oracle import assert_product, assert_ragged, normal, value_and_grads
from tests.test_transforms import assert_same, masked_ragged_dot, small, with_grads

pytestmark = pytest.mark.quick
SIZES = np.array([5, 0, 9, 1], np.int32)


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu"))


def put(mesh, *pairs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in pairs]


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("backend_name", ["xla", "hopper"])
def test_data_and_expert_parallelism_in_shard_map(backend_name, check_vma):
    if backend_name == "hopper" and jax.__version_info__ < (0, 11):
        pytest.skip("the interpreter needs JAX 0.11")
    mesh = mesh_of(AxisType.Auto)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P("x"), P("y")), out_specs=P("x"), check_vma=check_vma)
    def ours(x, w):
        local = jaxgemm.ragged_dot(x, w, SIZES, group_offset=2 * jax.lax.axis_index("y"), backend=backend_name)
        return jax.lax.psum(local, "y")

    def theirs(x, w):
        return jax.vmap(masked_ragged_dot, (0, None, None))(x.reshape(2, 16, 8), w, SIZES).reshape(32, 8)

    with jaxgemm.interpret(), jax.default_device(jax.devices("cpu")[0]):
        assert_same(with_grads, ours, theirs, small(0, 32, 8), small(1, 4, 8, 8))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_ragged_with_sharded_columns(axis_type, capfd):
    x, w, ct = normal(0, 256, 128), normal(1, 4, 128, 256), normal(2, 256, 256)
    mesh, sizes = mesh_of(axis_type), SIZES * 15
    with jax.set_mesh(mesh):
        args = put(mesh, (x, P()), (w, P(None, None, "y")), (ct, P(None, "y")), (sizes, P()))
        results = value_and_grads(jaxgemm.ragged_dot, *args)
    assert_ragged(results, x, w, ct, sizes, operand_error=2.0**-9)  # Each shard rounds its part of dX.
    assert not capfd.readouterr().err


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [(P("x"), P(None, "y")), (P("x", "y"), P("y")), (P("x"), P("x", "y"))], ids=str)
@pytest.mark.parametrize("in_context", [True, False])
def test_dense(axis_type, specs, in_context):
    a, b, mesh = small(0, 16, 8), small(1, 8, 8), mesh_of(axis_type)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        got = jax.jit(with_grads(jaxgemm.matmul))(*put(mesh, *zip((a, b), specs, strict=True)))
    jax.tree.map(np.testing.assert_array_equal, got, with_grads(jax.numpy.matmul)(a, b))


def test_out_sharding():
    a, b, mesh = normal(0, 16, 8), normal(1, 8, 8), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        out = jaxgemm.dot_general(
            *put(mesh, (a, P("x")), (b, P())), (((1,), (0,)), ((), ())), out_sharding=P(None, "y")
        )
    assert out.sharding.spec == P(None, "y")
    assert_product(out, np.matmul, a, b)


def test_sharded_experts_are_refused_rather_than_gathered():
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="shard_map"):
        jaxgemm.ragged_dot(*put(mesh, (small(0, 16, 8), P()), (small(1, 4, 8, 8), P("x"))), SIZES)


def test_kernels_are_not_left_to_automatic_partitioning():
    args = put(mesh_of(AxisType.Auto), (small(0, 16, 8), P("x")), (small(1, 8, 7), P()))
    (plan,) = jaxgemm.explain(jaxgemm.matmul, *args, device="h100")
    assert plan.backend == "xla" and "shard_map" in plan.reason
    with jaxgemm.interpret(), pytest.raises(ValueError, match="shard_map"):
        jaxgemm.matmul(*args, backend="hopper")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_group_sizes(axis_type):
    x, w, mesh = small(0, 16, 8), small(1, 4, 8, 8), mesh_of(axis_type)
    with jax.set_mesh(mesh):
        got = jax.jit(with_grads(jaxgemm.ragged_dot))(*put(mesh, (x, P()), (w, P()), (SIZES, P("x"))))
    jax.tree.map(np.testing.assert_array_equal, got, with_grads(masked_ragged_dot)(x, w, SIZES))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_vmap_over_a_sharded_axis(axis_type):
    x, w, sizes, mesh = small(0, 2, 16, 8), small(1, 4, 8, 8), np.stack([SIZES, SIZES[::-1]]), mesh_of(axis_type)
    ours, theirs = (with_grads(jax.vmap(f, (0, None, 0))) for f in (jaxgemm.ragged_dot, masked_ragged_dot))
    with jax.set_mesh(mesh):
        got = jax.jit(ours)(*put(mesh, (x, P("x")), (w, P(None, None, "y")), (sizes, P("x"))))
    jax.tree.map(np.testing.assert_array_equal, got, theirs(x, w, sizes))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_partly_manual_mesh(axis_type):
    a, b, mesh = small(0, 16, 8), small(1, 8, 8), mesh_of(axis_type)
    f = jax.shard_map(jaxgemm.matmul, in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})
    with jax.set_mesh(mesh):
        got = jax.jit(with_grads(f))(*put(mesh, (a.astype("f4"), P("x")), (b.astype("f4"), P(None, "y"))))
    jax.tree.map(np.testing.assert_array_equal, got, with_grads(jax.numpy.matmul)(a.astype("f4"), b.astype("f4")))


def test_explicit_axes_run_the_kernel_on_each_shard():
    mesh = mesh_of(AxisType.Explicit)
    args = put(mesh, (small(0, 16, 8), P()), (small(1, 4, 8, 16), P(None, None, "y")), (SIZES, P()))
    (plan,) = jaxgemm.explain(jaxgemm.ragged_dot, *args, device="h100")
    assert (plan.backend, plan.problem.n) == ("hopper", 8)
    f = jax.jit(functools.partial(jaxgemm.ragged_dot, backend="hopper"))
    assert "@mosaic_gpu" in f.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def test_reduced_shardings_are_refused_by_name():
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="reduced and unreduced"):
        jaxgemm.matmul(*put(mesh, (small(0, 8, 8), P("x")), (small(1, 8, 8), P(reduced={"x"}))))
