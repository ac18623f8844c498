"""Times a call by the kernels that it launches, whichever framework launches them."""

import statistics
from collections.abc import Callable, Mapping

from jax.experimental.mosaic.gpu import profiler


def kernel_times(call: Callable[[], object]) -> list[tuple[str, float]]:
    """The name and microseconds of each kernel of one warm `call`, which must wait for its result."""
    # `profiler.Cupti` wraps the same two functions, but only accepts JAX computations.
    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext  # type: ignore[union-attr]
    call()
    cupti._cupti_init()
    try:
        call()
    finally:
        timings = cupti._cupti_get_timings(False)
    return [(name, 1e3 * ms) for name, ms in timings]


def median_times(calls: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each call's median summed kernel time. Calls take turns, so that all meet the same clocks."""
    rounds = [{name: sum(t for _, t in kernel_times(call)) for name, call in calls.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}
