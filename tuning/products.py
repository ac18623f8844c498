"""Dense and ragged products with no epilogue, as workloads."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tuning.workload import Contender, Operand, Workload, traffic

_MAX_EXPANSION_BYTES = 16e9  # lax.ragged_dot makes a copy of the rows for every group.


def dense(m: int, n: int, k: int) -> Workload:
    """`[m, k] x [k, n]`."""
    operands = Operand((m, k)), Operand((k, n))
    contenders = [
        Contender("jaxgemm", jaxgemm.matmul),
        Contender("jaxgemm-hopper", functools.partial(jaxgemm.matmul, backend="hopper")),
        Contender("jax", jnp.matmul),
        Contender("torch", lambda x, w: x @ w),
    ]

    def probe(arguments: Sequence[jax.Array], results: Sequence[jax.Array]) -> Any:
        x, w, *cotangent = arguments
        return _probe([x, w[None], jnp.array([m]), *cotangent], results)

    return Workload(operands, jnp.matmul, contenders, 2 * m * n * k, traffic(jnp.matmul, operands), probe=probe)


def ragged(m: int, n: int, k: int, groups: int, *, gradients: bool = False) -> Workload:
    """`[m, k] x [groups, k, n]`. `gradients` only decides which peers take part."""
    sizes = group_sizes(m, groups)
    operands = Operand((m, k)), Operand((groups, k, n)), Operand((groups,), "int32", values=tuple(sizes.tolist()))
    ends = functools.cache(lambda sizes: sizes.cumsum(0).int())  # PyTorch's users have these already: not timed.

    def grouped_mm(x: Any, w: Any, sizes: Any) -> Any:
        import torch

        return torch._grouped_mm(x, w, ends(sizes))

    contenders = [
        Contender("jaxgemm", jaxgemm.ragged_dot),
        Contender("jaxgemm-xla", functools.partial(jaxgemm.ragged_dot, backend="xla")),
        Contender("torch", grouped_mm),
        *ragged_peers(m, n, k, groups, gradients=gradients),
    ]
    least_bytes = 2 * (m * (k + n) + int(np.count_nonzero(sizes)) * k * n)  # An empty group's weights are not read.
    return Workload(operands, jax.lax.ragged_dot, contenders, 2 * m * n * k, least_bytes, probe=_probe)


def ragged_peers(m: int, n: int, k: int, groups: int, *, gradients: bool) -> list[Contender]:
    """The other JAX functions of `(lhs, rhs, group_sizes)` that can take this shape."""
    contenders = []
    if 2 * groups * m * (k + n * gradients) < _MAX_EXPANSION_BYTES:
        contenders.append(Contender("jax", jax.lax.ragged_dot))
    for backend in ("mosaic", "triton"):
        contenders.append(Contender("tokamax", functools.partial(_tokamax_default, backend), backend))
        if not gradients:
            contenders.append(Contender("tokamax", functools.partial(_tokamax_picked, backend), f"{backend}, picked"))
    return contenders


def group_sizes(m: int, groups: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.multinomial(m, popularity(rng, groups)).astype(np.int32)


def popularity(rng: np.random.Generator, experts: int) -> np.ndarray:
    """Uneven routing: each expert's share of the rows, drawn from Dirichlet(4)."""
    return rng.dirichlet(np.full(experts, 4.0))


def _probe(arguments: Sequence[jax.Array], results: Sequence[jax.Array]) -> list[tuple[jax.Array, jax.Array]]:
    """Each result times a random vector, and what that should be.

    That covers every element without the cost of a reference product, and uses no GEMM.
    """
    x, w, sizes, *cotangent = arguments
    group = jnp.repeat(jnp.arange(len(w)), sizes, total_repeat_length=len(x))
    u, v = (np.random.default_rng(0).standard_normal(size, np.float32) for size in w.shape[1:])
    checks = [(v, (x * (w * v).sum(2)[group]).sum(1))]
    if cotangent:
        (y,) = cotangent
        checks.append((u, (y * (w * u[:, None]).sum(1)[group]).sum(1)))
        checks.append((v, jax.ops.segment_sum(x * (y * v).sum(1, keepdims=True), group, len(w))))
    return [((got * vector).sum(-1).ravel(), want.ravel()) for got, (vector, want) in zip(results, checks, strict=True)]


def _tokamax_default(backend: str, x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    import tokamax

    return tokamax.ragged_dot(x, w, sizes, implementation=backend)


def _tokamax_picked(backend: str, x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    """Tokamax with a config picked for the shape."""
    from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu as mosaic
    from tokamax._src.ops.ragged_dot import pallas_triton as triton

    few = len(x) < 1024
    shared = {"block_k": 64, "num_stages": 4 if few else 3}
    if backend == "mosaic":
        tile = {"block_m": 64 if few else 128, "block_n": 128}
        config = mosaic.Config(**tile, **shared, split_k=1, persistent=False, grid_tile_width=8)
        return mosaic.PallasMosaicGpuRaggedDot(config=config)(x, w, group_sizes=sizes)
    tile = {"block_m": 16, "block_n": 128, "num_warps": 4} if few else {"block_m": 128, "block_n": 256, "num_warps": 8}
    return triton.PallasTritonRaggedDot(config=triton.Config(**tile, **shared))(x, w, group_sizes=sizes)
