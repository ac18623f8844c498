"""`moe` under JAX's transformations, and what its gradient saves and runs."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxgemm
from tests.oracle import BF16, F32, assert_close, in_float64, with_gradients
from tests.test_fused_transforms import MORE_TRANSFORMS, assert_same
from tests.test_moe import choices, inputs, moe, plain_moe, slow, slow_if_interpreted, step
from tests.test_residuals import problems, saved
from tests.test_sharding import mesh_of, put

IDS = choices(8, 2, high=5)
ARRAYS = inputs(IDS.shape, experts=4, h=8, n=8, dtype=F32, biases=False)
exact = functools.partial(moe, precision="highest")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks={"scan": pytest.mark.quick, "jvp": (), "grad of grad": ()}.get(name, slow))
        for name in MORE_TRANSFORMS
    ],
)
def test_transform(name):
    def layer(f):
        """The router's weights depend on x, and both matrices on w."""
        return lambda x, w: f(x, IDS, x[:, :2], w_in=w, w_out=w[..., 8:])

    assert_same(MORE_TRANSFORMS[name], layer(exact), layer(plain_moe), ARRAYS["x"], ARRAYS["w_in"])


TOKENWISE, PER_EXPERT = ("x", "ids", "weights"), ("w_in", "w_out", "b_out")


def mapped(names, axis=0):
    """Arguments in which these have a batch of two, and `vmap`'s axes for them."""
    arrays = {"ids": IDS, "b_out": ARRAYS["w_out"][:, 0], **ARRAYS}
    axes = {name: axis if name in names else None for name in arrays}
    arrays |= {name: np.stack([arrays[name], arrays[name][::-1]], axis) for name in names}
    return (arrays.pop("ids"), arrays), (axes.pop("ids"), axes)


def gradient_of_vmap(axes):
    def transform(f):
        batched = jax.vmap(lambda ids, arrays: f(ids=ids, **arrays), axes)
        return lambda ids, arrays: with_gradients(functools.partial(batched, ids))(arrays)

    return transform


@pytest.mark.parametrize(
    "names, axis",
    [
        pytest.param(TOKENWISE, 0, marks=slow),
        pytest.param(("x",), 1, marks=slow),
        pytest.param(("ids",), -1, marks=slow),
        pytest.param(("weights",), 0, marks=slow),
        pytest.param(TOKENWISE + PER_EXPERT, 1),
        pytest.param(PER_EXPERT, 0, marks=slow),
        pytest.param(("x", "w_out"), 0),
        pytest.param(("ids", "b_out"), 0, marks=slow),
    ],
    ids=str,
)
def test_gradient_of_vmap(names, axis):
    arguments, axes = mapped(names, axis)
    assert_same(gradient_of_vmap(axes), exact, plain_moe, *arguments)


@pytest.mark.parametrize(
    "names", [TOKENWISE, pytest.param(PER_EXPERT, marks=slow), pytest.param(("ids", "w_in"), marks=slow)], ids=str
)
def test_vmap_of_gradient(names):
    arguments, axes = mapped(names)
    assert_same(lambda f: jax.vmap(step(f), axes), exact, plain_moe, *arguments)


@slow
@pytest.mark.parametrize("names", [TOKENWISE, TOKENWISE + PER_EXPERT, ("x", "w_out")], ids=str)
@pytest.mark.parametrize("is_outside", [False, True])
def test_vmap_on_the_kernel(hopper, names, is_outside):
    arguments, axes = mapped(names)
    transform = (lambda f: jax.vmap(step(f), axes)) if is_outside else gradient_of_vmap(axes)
    assert_same(transform, functools.partial(moe, backend=hopper), plain_moe, *arguments, error=2.0**-7)  # As tf32.


@pytest.mark.parametrize("names, experts", [(TOKENWISE, 4), (TOKENWISE + PER_EXPERT, 8)], ids=str)
def test_a_mapped_layer_is_one_layer(names, experts):
    arguments, axes = mapped(names)
    found = problems(gradient_of_vmap(axes)(moe), *arguments)
    sizes = [(p.batch, p.groups, p.k if p.structure == "ragged_k" else p.m) for p in found]
    assert sizes == [(1, experts, 2 * IDS.size)] * 7  # The seventh is for b_out.


@slow_if_interpreted
@pytest.mark.parametrize("check_vma", [pytest.param(True, marks=pytest.mark.quick), pytest.param(False, marks=slow)])
@pytest.mark.parametrize("backend", ["xla", "hopper"])
def test_data_and_expert_parallelism_in_shard_map(backend, check_vma):
    if backend == "hopper" and jax.__version_info__ < (0, 11):
        pytest.skip("the interpreter needs JAX 0.11")
    specs = (P("x"),) * 3 + (P("y"),) * 2

    @functools.partial(
        jax.shard_map, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P("x"), check_vma=check_vma
    )
    def sharded(x, ids, weights, w_in, w_out):
        offset = 2 * jax.lax.axis_index("y")
        return jax.lax.psum(moe(x, ids, weights, w_in=w_in, w_out=w_out, expert_offset=offset, backend=backend), "y")

    def ours(x, ids, weights, w_in, w_out):
        return sharded(x, ids, weights, w_in, w_out)

    with jaxgemm.interpret(), jax.default_device(jax.devices("cpu")[0]):
        assert_same(step, ours, plain_moe, IDS, ARRAYS, error=2.0**-7 if backend == "hopper" else 1e-5)


@slow(axis_type=AxisType.Auto)
@pytest.mark.parametrize("axis_type, spec", [(AxisType.Auto, P("x")), (AxisType.Explicit, P())], ids=["auto", "whole"])
def test_on_a_mesh(axis_type, spec):
    mesh, want = mesh_of(axis_type), in_float64(step(plain_moe), IDS, ARRAYS)
    with jax.set_mesh(mesh):
        arguments = jax.tree.map(lambda x: put(mesh, (x, spec))[0], (IDS, ARRAYS))
        assert_close(jax.jit(step(moe))(*arguments), want, 1e-5)


@pytest.mark.parametrize("name", ["ids", *ARRAYS])
def test_an_explicitly_sharded_array_raises(name):
    arrays = {"ids": IDS, **ARRAYS}
    (arrays[name],) = put(mesh_of(AxisType.Explicit), (arrays[name], P("x")))
    with pytest.raises(ValueError, match=r"call it inside jax\.shard_map"):
        moe(**arrays)


def test_an_explicitly_sharded_batch_raises():
    (x,) = put(mesh_of(AxisType.Explicit), (np.stack([ARRAYS["x"]] * 2), P("x")))
    with pytest.raises(ValueError, match=r"call it inside jax\.shard_map"):
        jax.vmap(lambda x: moe(ids=IDS, **ARRAYS | {"x": x}))(x)


@pytest.mark.quick
def test_a_scan_in_shard_map_saves_no_copy_of_replicated_weights():
    def layers(x, *stacks):
        return jax.lax.scan(lambda x, w: (moe(x, IDS[:4], x[:, :2], w_in=w[0], w_out=w[1]), None), x, stacks)[0]

    def shard(*arrays):
        jaxpr = jax.make_jaxpr(lambda *arrays: jax.vjp(layers, *arrays)[1])(*arrays).jaxpr
        made.extend(var.aval.size for var in jaxpr.outvars if var not in jaxpr.invars)
        return arrays[0]

    made, stacks = [], [np.stack([ARRAYS[name]] * 3) for name in ("w_in", "w_out")]
    sharded = jax.shard_map(shard, mesh=mesh_of(AxisType.Auto), in_specs=(P("x"), P(), P()), out_specs=P("x"))
    jax.eval_shape(sharded, ARRAYS["x"], *stacks)
    assert max(made) < stacks[1].size


def test_symbolic_shapes_raise():
    f = jax.jit(lambda x, ids: moe(**ARRAYS | {"x": x, "ids": ids, "weights": x[:, :2]}))
    with pytest.raises(TypeError, match="moe needs static shapes"):
        jax.export.export(f)(*jax.export.symbolic_args_specs((ARRAYS["x"], IDS), "t, _"))


MODES = {
    "strict": lambda: jax.numpy_dtype_promotion("strict"),
    "x64": jax.enable_x64,
    "no rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "leaks": jax.checking_leaks,
    "eager": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
}


@pytest.mark.parametrize("mode", [name if name == "strict" else pytest.param(name, marks=slow) for name in MODES])
def test_modes(mode):
    arrays, ids = inputs(IDS.shape, experts=4, h=8, n=8), IDS.astype(np.int8)
    want, ours = in_float64(step(plain_moe), ids, arrays), step(moe, expert_offset=0)
    with MODES[mode]():
        got = (ours if mode in ("eager", "debug_nans") else jax.jit(ours))(ids, arrays)
    assert got[0].dtype == BF16
    assert_close(got, want, 2.0**-5)


@pytest.mark.parametrize("mode", [jax.debug_nans, jax.debug_infs])
def test_every_row_is_written_when_values_are_watched(mode):
    def skips():
        return {p.skips_dead_rows for p in problems(lambda: moe(ids=IDS, **ARRAYS))}

    assert skips() == {True}
    with mode(True):
        assert skips() == {False}


@pytest.mark.parametrize("is_named", [True, False])
def test_a_second_eager_call_compiles_nothing(is_named, caplog):
    def run(ids, offset):
        return moe(ids=ids, **ARRAYS, expert_offset=offset, activation="silu" if is_named else lambda z: z * z)

    with jax.log_compiles():
        run(IDS, 0)
        assert "Compiling" in caplog.text
        caplog.clear()
        run(IDS[::-1], 1)
    assert "Compiling" not in caplog.text


def shapes(tokens, top_k, experts, h, n):
    """The arguments of `moe`, with the gate in one half."""
    found = [(tokens, h), (tokens, top_k), (tokens, top_k), (experts, h, 2 * n), (experts, n, h)]
    return map(jax.ShapeDtypeStruct, found, [BF16, np.int32, F32, BF16, BF16])


def gated(x, ids, weights, w_in, w_out, **options):
    return jaxgemm.moe(x, ids, weights, w_in, w_out, gate_layout="halves", **options)


def unfused(x, ids, weights, w_in, w_out):
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(w_in))
    gate, up = jnp.split(jax.lax.ragged_dot(x[order // ids.shape[1]], w_in, sizes), 2, 1)
    rows = jax.lax.ragged_dot(jax.nn.silu(gate) * up, w_out, sizes)[jnp.argsort(order)]
    return (rows.reshape(*ids.shape, -1) * weights[..., None].astype(x.dtype)).sum(1)


def differentiated(f, positions):
    def run(*arguments):
        def of_some(*some):
            return f(*(dict(enumerate(arguments)) | dict(zip(positions, some, strict=True))).values())

        return with_gradients(of_some)(*(arguments[i] for i in positions))

    return run


@pytest.mark.quick
def test_only_the_inputs_the_pre_activation_and_the_routing_are_saved():
    sizes = [math.prod(shape) for shape, _ in saved(gated, *shapes(100, 4, 8, 64, 48))]
    x, w_in, w_out, pre_activation, routing = 100 * 64, 8 * 64 * 96, 8 * 48 * 64, 400 * 96, 400
    assert sum(size for size in sizes if size > routing) == x + w_in + w_out + pre_activation


@pytest.mark.parametrize("sizes", [(16384, 8, 128, 2048, 768), (24576, 8, 128, 1536, 256)], ids=["qwen3", "fine"])
def test_half_the_bytes_of_an_unfused_layer_are_saved(sizes):
    def besides_weights(f):
        own = [(shape, dtype) for shape, dtype in saved(f, *arguments) if shape[:1] != sizes[2:3]]
        return sum(math.prod(shape) * jnp.dtype(dtype).itemsize for shape, dtype in own)

    arguments = list(shapes(*sizes))
    assert besides_weights(gated) <= besides_weights(unfused) / 2


@pytest.mark.parametrize(
    "positions, by_rows, by_experts", [((0, 2, 3, 4), 4, 2), ((0, 2), 4, 0), ((2,), 3, 0), ((3,), 3, 1), ((4,), 2, 1)]
)
def test_frozen_arrays_cost_no_product(positions, by_rows, by_experts):
    structures = [p.structure for p in problems(differentiated(gated, positions), *shapes(100, 4, 8, 64, 48))]
    assert sorted(structures) == ["ragged_k"] * by_experts + ["ragged_m"] * by_rows


@pytest.mark.parametrize(
    "options, name, count", [({}, "jaxgemm_residual", 6), ({}, "other", 7), ({"residual_name": "mine"}, "mine", 6)]
)
def test_a_remat_policy_can_name_the_residuals(options, name, count):
    f = jax.checkpoint(functools.partial(gated, **options), policy=jax.checkpoint_policies.save_only_these_names(name))
    run, arguments = differentiated(f, (0, 2, 3, 4)), list(shapes(100, 4, 8, 64, 48))
    assert len(problems(run, *arguments)) == count
    assert str(jax.make_jaxpr(run)(*arguments)).count("jaxgemm_sort") == count - 5
