"""Times calls the same way whichever framework makes them."""

import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

# A call waits for its results.
Call = Callable[[], object]


def has_kernel_times() -> bool:
    return "NVIDIA" in jax.devices()[0].device_kind


def kernel_times(call: Call) -> list[tuple[str, float]]:
    """The name and microseconds of each GPU kernel that a call launches."""
    from jax.experimental.mosaic.gpu import profiler

    # `profiler.Cupti` wraps the same two functions, but only accepts JAX computations.
    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext  # type: ignore[union-attr]
    cupti._cupti_init()
    try:
        call()
    finally:
        timings = cupti._cupti_get_timings(False)
    return [(name, 1e3 * ms) for name, ms in timings]


def microseconds(call: Call) -> float:
    """One warm call's summed kernel time on an NVIDIA GPU, and elsewhere its wall-clock time."""
    call()
    if has_kernel_times():
        return sum(duration for _, duration in kernel_times(call))
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def median_times(calls: Sequence[Call], repeats: int) -> list[float]:
    """Calls take turns, each from a rested device, so that none inherits another's heat."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for call, own in zip(calls, times, strict=True):
            own.append(microseconds(call))
            time.sleep(min(4e-6 * own[-1], 0.05))
    return [statistics.median(own) for own in times]


def copy_bandwidth(size: int) -> float:
    """Bytes read and written per second by an elementwise kernel on `size` bytes."""
    x = jnp.arange(size // 4, dtype=jnp.int32)
    return 2e6 * size / median_times([lambda: jnp.negative(x).block_until_ready()], 5)[0]
