"""Compiles a suite, and then checks and times the contenders of each case."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import tqdm

from tuning import contenders, data, timing
from tuning.cases import Case
from tuning.compiler import Compiler, Pending
from tuning.workload import saved_bytes


@dataclasses.dataclass
class Result:
    """`kernels` has each kernel's name and microseconds, and `saved_bytes` is what the backward pass keeps alive."""

    contender: str
    variant: str
    microseconds: float | None = None
    error: float | None = None
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    saved_bytes: int | None = None
    kernels: list[tuple[str, float]] | None = None
    failure: str | None = None


def measure(cases: Sequence[Case], names: Sequence[str], repeats: int, jobs: int) -> Iterator[list[Result]]:
    with Compiler(jobs) as compiler:
        prepared = [
            (contenders.entrants(case, names, compiler), data.generator(case, compiler), data.checker(case, compiler))
            for case in tqdm.tqdm(cases, desc="compiling", leave=False, disable=None)
        ]
    timed = tqdm.tqdm(cases, desc="timing", leave=False, disable=None)
    for case, (entrants, generate, check) in zip(timed, prepared, strict=True):
        yield _race(case, entrants, generate, check, repeats)


def _race(
    case: Case,
    entrants: Sequence[contenders.Entrant],
    generate: Callable[[], data.Arrays],
    check: Pending,
    repeats: int,
) -> list[Result]:
    arguments, error = generate(), check.result().compiled
    results, passed = [Result(entrant.name, entrant.variant) for entrant in entrants], []
    for entrant, result in zip(entrants, results, strict=True):
        try:
            call = entrant.bind(arguments)
            outputs = call()
            if entrant.name != "bare":  # It computes something else.
                result.error = float(error(arguments, [_as_jax(x) for x in outputs]))
            del outputs
        except Exception as raised:  # A peer that refuses a shape is a finding, not the end of the run.
            result.failure = f"{type(raised).__name__}: {raised}"[:300]
            continue
        if result.error is not None and not result.error <= data.MAX_ERROR:
            result.failure, result.error = f"wrong result: error {result.error:.3g}", None
            continue
        if entrant.program:
            program = entrant.program.result()
            result.compile_seconds = program.seconds
            result.temporary_bytes = program.compiled.memory_analysis().temp_size_in_bytes
        if entrant.function and case.is_fused and case.gradients:
            result.saved_bytes = saved_bytes(entrant.function, case.workload.operands)
        passed.append((call, result))

    for (call, result), median in zip(passed, timing.median_times([call for call, _ in passed], repeats), strict=True):
        result.microseconds = median
        result.kernels = timing.kernel_times(call) if timing.has_kernel_times() else None
    return results


def _as_jax(x: Any) -> jax.Array:
    return x if isinstance(x, jax.Array) else jax.dlpack.from_dlpack(x.contiguous())
