"""The ways of computing a case: jaxgemm's back ends, and whichever peers are installed."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm
from jaxgemm._core.device import as_device
from tuning import data
from tuning.cases import Case

# Given operands, makes a call that waits for its results: the product, then any gradients.
Runner = Callable[[data.Operands], Callable[[], Sequence[Any]]]

NAMES = ("jaxgemm", "jaxgemm-hopper", "jaxgemm-xla", "jax", "torch", "tokamax")
_MAX_EXPANSION_BYTES = 16e9  # lax.ragged_dot makes a copy of the rows for every group.


@dataclasses.dataclass(frozen=True)
class Contender:
    """One of `NAMES`. A peer with several variants is credited with its fastest."""

    name: str
    compile: Callable[[], Runner]
    variant: str = ""


def contenders(case: Case, names: Sequence[str]) -> list[Contender]:
    device = as_device(jax.devices()[0])
    ours: Any = jaxgemm.ragged_dot if case.groups else lambda x, w, _, **options: jaxgemm.matmul(x, w, **options)
    products: dict[tuple[str, str], Any] = {("jaxgemm", ""): ours}
    if not case.groups:
        products["jax", ""] = lambda x, w, _: jnp.matmul(x, w)
        if device.is_hopper:
            products["jaxgemm-hopper", ""] = functools.partial(ours, backend="hopper")
    else:
        if device.is_hopper:
            products["jaxgemm-xla", ""] = functools.partial(ours, backend="xla")
        if 2 * case.groups * case.m * (case.k + case.n * case.gradients) < _MAX_EXPANSION_BYTES:
            products["jax", ""] = jax.lax.ragged_dot
        if device.is_hopper and "tokamax" in names and importlib.util.find_spec("tokamax"):
            products |= {("tokamax", variant): f for variant, f in _tokamax_variants(case).items()}
    found = [Contender(name, functools.partial(_compile_jax, case, f), v) for (name, v), f in products.items()]
    if not device.is_cpu and importlib.util.find_spec("torch"):
        found.append(Contender("torch", lambda: functools.partial(_torch_call, case)))
    return sorted((c for c in found if c.name in names), key=lambda c: NAMES.index(c.name))


def _compile_jax(case: Case, product: Any) -> Runner:
    def compute(operands: data.Operands) -> Sequence[jax.Array]:
        x, w, sizes, cotangent = operands
        if not case.gradients:
            return (product(x, w, sizes),)
        out, pull = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return out, *pull(cotangent)

    compiled = jax.jit(compute).lower(data.shapes(case)).compile()
    return lambda operands: lambda: jax.block_until_ready(compiled(operands))


def _torch_call(case: Case, operands: data.Operands) -> Callable[[], Sequence[Any]]:
    import torch

    x, w = (torch.from_dlpack(a).requires_grad_(case.gradients) for a in operands[:2])
    ends = torch.from_dlpack(operands.sizes).cumsum(0).int()
    cotangent = torch.from_dlpack(operands.cotangent) if case.gradients else None

    def call() -> Sequence[Any]:
        out = torch._grouped_mm(x, w, ends) if case.groups else x @ w
        gradients = torch.autograd.grad(out, (x, w), cotangent) if case.gradients else ()
        torch.cuda.synchronize()
        return out.detach(), *gradients

    return call


def _tokamax_variants(case: Case) -> dict[str, Any]:
    """Both back ends with their defaults and, forward only, with a config picked for the shape."""
    import tokamax
    from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu as mosaic
    from tokamax._src.ops.ragged_dot import pallas_triton as triton

    variants = {name: functools.partial(tokamax.ragged_dot, implementation=name) for name in ("mosaic", "triton")}
    if case.gradients:
        return variants
    few = case.m < 1024
    mosaic_tile = {"block_m": 64 if few else 128, "block_n": 128, "num_stages": 4 if few else 3}
    triton_tile = (
        {"block_m": 16, "block_n": 128, "num_warps": 4} if few else {"block_m": 128, "block_n": 256, "num_warps": 8}
    )
    ops = {
        "mosaic, picked": mosaic.PallasMosaicGpuRaggedDot(
            config=mosaic.Config(**mosaic_tile, block_k=64, split_k=1, persistent=False, grid_tile_width=8)
        ),
        "triton, picked": triton.PallasTritonRaggedDot(
            config=triton.Config(**triton_tile, block_k=64, num_stages=4 if few else 3)
        ),
    }
    return variants | {name: lambda x, w, sizes, op=op: op(x, w, group_sizes=sizes) for name, op in ops.items()}
