"""What the planner chooses, as `explain` shows it."""

import functools
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm._backends.hopper import limits
from jaxgemm._core.device import Device
from tests.oracle import BF16, F32

pytestmark = pytest.mark.quick


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, BF16)


def plan_dense(m, n, k, device="h100", **options):
    (plan,) = jaxgemm.explain(functools.partial(jaxgemm.matmul, **options), bf16(m, k), bf16(k, n), device=device)
    return plan


def plan_ragged(m, groups, k, n, argnums=(0, 1), device="h100", **options):
    f = jax.value_and_grad(lambda *args: jaxgemm.ragged_dot(*args, **options).sum(dtype=F32), argnums)
    return jaxgemm.explain(f, bf16(m, k), bf16(groups, k, n), np.zeros(groups, np.int32), device=device)


@pytest.mark.parametrize(
    "shape, backend",
    [
        ((4096, 4096, 4096), "xla"),
        ((4097, 4097, 4097), "hopper"),
        ((8192, 50257, 768), "hopper"),
        ((1500, 1500, 1500), "hopper"),
        ((16, 50257, 768), "xla"),
        ((32768, 100, 100), "xla"),
    ],
)
def test_default_dense_back_end(shape, backend):
    assert plan_dense(*shape).backend == backend


def test_few_rows_are_swapped_and_long_sums_are_split():
    skinny = plan_dense(16, 14336, 4096, backend="hopper").config
    assert skinny.swap and skinny.block_m == 16
    assert plan_dense(256, 256, 65536, backend="hopper").config.split_k > 1


@pytest.mark.parametrize(
    "m, dtype, n, trans, backend",
    [
        (8, F32, 1024, False, "xla"),
        (8, F32, 64, False, "hopper"),
        (8, BF16, 1025, False, "xla"),
        (8, F32, 1024, True, "hopper"),
        (65, F32, 1024, False, "hopper"),
    ],
)
def test_all_groups_are_not_copied_for_a_few_rows(m, dtype, n, trans, backend):
    arrays = *map(jax.ShapeDtypeStruct, [(m, 1024), (128, 1024, n)], [dtype] * 2), np.zeros(128, np.int32)
    (plan,) = jaxgemm.explain(functools.partial(jaxgemm.ragged_dot, trans_rhs=trans), *arrays, device="h100")
    assert plan.backend == backend


def test_each_backward_product_is_planned_for_itself():
    config = jaxgemm.Config(128, 64)
    forward, *backward = plan_ragged(65536, 128, 2048, 1536, config=config)
    assert (forward.config, forward.origin, forward.name) == (config, "caller", "hopper_128x64_s4_r8")
    assert {(p.problem.structure, p.problem.trans_rhs, p.backend, p.origin) for p in backward} == {
        ("ragged_m", True, "hopper", "model"),
        ("ragged_k", False, "hopper", "model"),
    }


def test_frozen_weights_have_no_weight_gradient():
    assert [plan.problem.structure for plan in plan_ragged(256, 4, 64, 64, argnums=0)] == ["ragged_m"] * 2


@pytest.mark.parametrize("device", ["cpu", "a100", "B200", "mi300x", jax.devices("cpu")[0]], ids=str)
def test_other_devices_get_xla_with_a_reason(device):
    for plan in plan_ragged(256, 4, 64, 64, device=device):
        assert (plan.backend, plan.config) == ("xla", None)
        assert "need a Hopper GPU" in str(plan)


def test_hopper_is_known_by_name():
    for kind in ("NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H800", "NVIDIA H20-3e"):
        assert Device(kind).is_hopper
    for kind in ("NVIDIA A100-SXM4-80GB", "NVIDIA GB200", "NVIDIA GeForce RTX 4090", "AMD Instinct MI300X"):
        assert not Device(kind).is_hopper


def test_every_shape_gets_a_valid_config():
    rng = np.random.default_rng(0)
    for m, groups, k, n in np.exp(rng.uniform(0, [14, 8, 10, 10], (25, 4))).astype(int).tolist():
        for plan in [plan_dense(m, n, k, backend="hopper"), *plan_ragged(m, groups, k, n, backend="hopper")]:
            assert limits.why_not_config(plan.problem, plan.config) is None


def test_a_jitted_function_notices_interpret():
    f = jax.jit(jaxgemm.ragged_dot)
    args = bf16(8, 8), bf16(2, 8, 8), np.zeros(2, np.int32)
    assert jaxgemm.explain(f, *args, device="cpu")[0].backend == "xla"
    with jaxgemm.interpret():
        assert jaxgemm.explain(f, *args, device="cpu")[0].backend == "hopper"


def test_importing_does_not_load_pallas():
    code = "import sys, jaxgemm; sys.exit('jax.experimental.pallas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("h, n, experts, top_k, gathered", [(2048, 768, 128, 8, "lhs"), (4096, 14336, 8, 2, None)])
def test_tokens_are_copied_first_only_for_very_wide_experts(h, n, experts, top_k, gathered):
    routing = np.zeros((8192, top_k), np.int32), bf16(8192, top_k)
    arguments = bf16(8192, h), *routing, bf16(experts, h, 2 * n), bf16(experts, n, h)
    first, _ = jaxgemm.explain(functools.partial(jaxgemm.moe, gate_layout="halves"), *arguments, device="h100")
    assert first.problem.gathered == gathered and ("copying" in first.reason) == (gathered is None)
