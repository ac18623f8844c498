"""Compiles many programs at once, since compiling is most of a benchmark's time."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from tuning.workload import Function

# For programs that are not timed. Trying GEMM kernels out would take far longer than it saves.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Program:
    """`seconds` is its time to trace, lower and compile, if it had the machine to itself."""

    compiled: Any
    seconds: float | None


Pending = concurrent.futures.Future[Program]


class Compiler:
    """Leaving a `with` block waits for every program, so that no compiling disturbs a timing."""

    def __init__(self, jobs: int) -> None:
        self._alone = jobs == 1
        self._pool = concurrent.futures.ThreadPoolExecutor(jobs)
        self._programs: dict[Hashable, Pending] = {}

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._pool.shutdown(cancel_futures=error_type is not None)

    def submit(self, key: Hashable, function: Function, arguments: Sequence[Any], *, timed: bool) -> Pending:
        """Compiles `function`, unless `key` has been seen. Its result raises whatever that raised."""
        if key not in self._programs:
            self._programs[key] = self._start(function, arguments, None if timed else _UNTUNED)
            if self._alone:
                concurrent.futures.wait([self._programs[key]])
        return self._programs[key]

    def _start(self, function: Function, arguments: Sequence[Any], options: Any) -> Pending:
        start = time.perf_counter()
        try:
            # Lowering holds the GIL, so it would gain nothing from a thread, and lose this one's JAX settings.
            lowered = jax.jit(function).lower(*arguments)
        except Exception as error:
            failed = Pending()
            failed.set_exception(error)
            return failed
        return self._pool.submit(
            lambda: Program(lowered.compile(options), time.perf_counter() - start if self._alone else None)
        )
