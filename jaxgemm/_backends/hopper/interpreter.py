"""Runs the Hopper kernel on a CPU, in the Mosaic GPU interpreter, with race detection."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import product
from jaxgemm._core.config import Config
from jaxgemm._core.problem import Problem

# Results do not depend on the number of blocks. Few are quick, and each then takes several tiles.
_CORES = 4

# The interpreter's state is global, so one thread runs every kernel.
_THREAD = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="jaxgemm-interpreter")


def run(problem: Problem, config: Config, *operands: Any) -> list[jax.Array]:
    """Like `product.run`. A callback hides the interpreter's effects, which a primitive may not have."""
    if jax.__version_info__ < (0, 11):
        raise RuntimeError(f"interpreting the Hopper kernels needs JAX 0.11 or later, got {jax.__version__}")
    kernel = _interpreted(problem, config)
    out = [like for own in problem.products for like in _result_types(own)]
    return jax.pure_callback(lambda *xs: _THREAD.submit(_call, kernel, xs).result(), out, *operands)


def _result_types(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    if problem.epilogue:
        return [jax.ShapeDtypeStruct(problem.result_shape(port), port.dtype) for port in problem.epilogue.results]
    return [jax.ShapeDtypeStruct(problem.out_shape, problem.out_dtype)]


@functools.lru_cache(maxsize=64)
def _interpreted(problem: Problem, config: Config) -> Callable[..., Any]:
    params = plgpu.InterpretGPUParams(detect_races=True)
    return jax.jit(functools.partial(product.run, problem, config, cores=_CORES, interpret=params))


def _call(kernel: Callable[..., Any], operands: Any) -> list[np.ndarray]:
    try:
        out = list(map(np.asarray, kernel(*operands)))
    except Exception:
        gpu_callbacks.reset_gpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()
        raise
    if gpu_callbacks.get_races().races_found:
        raise RuntimeError("the interpreter found a data race in the kernel")
    return out
