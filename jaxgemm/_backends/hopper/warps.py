"""Small kernels, in which a block is one warpgroup and an array has a value for each thread."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import aliasing, mosaic, threads
from jaxgemm._backends.hopper.mosaic import ROW_PER_WARP, Ref
from jaxgemm._core.integers import select

WARPS, LANES, THREADS = 4, 32, 128

gather = functools.partial(mosaic.gather, layout=ROW_PER_WARP)
scatter = functools.partial(mosaic.scatter, layout=ROW_PER_WARP)
each = functools.partial(threads.each, layout=ROW_PER_WARP)


def compute(text: str, x: jax.Array) -> jax.Array:
    """PTX from `$1` to `$0`."""
    return each(text, x, results=[x.dtype])[0]


def call(
    name: str, body: Callable[..., None], blocks: int, scratch: int, arrays: Any, results: Sequence[tuple[int, Any]]
) -> list[jax.Array]:
    """Runs `body(arrays, results, scratch, exchange)` on flat arrays. Each result is a length and a dtype."""
    kernel: Any = plgpu.kernel(
        body,
        out_type=([jax.ShapeDtypeStruct((size,), dtype) for size, dtype in results],),
        scratch_types=[plgpu.SMEM((scratch,), jnp.int32), plgpu.SMEM((WARPS,), jnp.int32)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=f"jaxgemm_{name}",
        compiler_params=mosaic.COMPILER_PARAMS,
    )
    with jax.enable_x64(False):
        return list(map(aliasing.kept_apart, kernel(jax.tree.map(jnp.ravel, arrays))[0]))


def warp(rounds: int = 1) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (WARPS, rounds * LANES), 0, layout=ROW_PER_WARP)


def lane(rounds: int = 1) -> jax.Array:
    """With several values for each thread, it counts on from round to round."""
    return plgpu.broadcasted_iota(jnp.int32, (WARPS, rounds * LANES), 1, layout=ROW_PER_WARP)


def numbered(rounds: int) -> jax.Array:
    """Numbers the values of all blocks. Each warp has a run of them."""
    return (lax.axis_index("block") * WARPS + warp(rounds)) * (rounds * LANES) + lane(rounds)


def thread() -> jax.Array:
    return warp() * LANES + lane()


def zeros() -> jax.Array:
    return warp() * 0


def scan(x: jax.Array, exchange: Ref) -> tuple[jax.Array, jax.Array]:
    """The sum over the threads before each, and over all."""
    running = x
    for distance in (1, 2, 4, 8, 16):
        running += jnp.where(lane() >= distance, compute(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", running), 0)
    scatter(exchange, jnp.where(lane() == LANES - 1, warp(), -1), running)
    threads.meet()
    totals = [exchange[i] for i in range(WARPS)]
    threads.meet()
    return running - x + sum(select(warp() > i, total, 0) for i, total in enumerate(totals)), zeros() + sum(totals)
