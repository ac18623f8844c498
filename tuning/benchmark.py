"""Times jaxgemm beside the installed peers, checks every result, and writes JSON and a table.

python -m tuning.benchmark                           # every suite for this device
python -m tuning.benchmark ragged 4096x256x256x16    # one suite, and a shape of your own
"""

import argparse
import concurrent.futures
import dataclasses
import importlib.metadata
import json
import os
import pathlib
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import tabulate
import tqdm

import jaxgemm
from tuning import data, timing
from tuning.cases import CPU_SUITES, GPU_SUITES, Case
from tuning.contenders import NAMES, Contender, contenders


@dataclasses.dataclass
class Result:
    contender: str
    variant: str
    microseconds: float | None = None
    error: float | None = None
    compile_seconds: float | None = None
    failure: str | None = None


def measure(case: Case, names: Sequence[str], repeats: int) -> list[Result]:
    entrants = contenders(case, names)
    results = [Result(entrant.name, entrant.variant) for entrant in entrants]
    operands = data.generate(case)

    def prepare(entrant: Contender, result: Result) -> Any:
        start = time.perf_counter()
        try:
            call = entrant.compile()(operands)
        except Exception as error:  # A peer that refuses a shape is a finding, not the end of the run.
            result.failure = f"{type(error).__name__}: {error}"[:300]
            return None
        if entrant.name.startswith("jaxgemm"):
            result.compile_seconds = time.perf_counter() - start
        return call

    # Peers compile together. jaxgemm compiles alone, because its compile time is reported.
    ours = sum(entrant.name.startswith("jaxgemm") for entrant in entrants)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        peers = list(pool.map(prepare, entrants[ours:], results[ours:]))
    calls = [*map(prepare, entrants[:ours], results[:ours]), *peers]

    passed = [
        (call, result)
        for call, result in zip(calls, results, strict=True)
        if call and _check(case, operands, call, result)
    ]
    for (_, result), median in zip(passed, timing.median_times([call for call, _ in passed], repeats), strict=True):
        result.microseconds = median
    return results


def _check(case: Case, operands: data.Operands, call: Any, result: Result) -> bool:
    try:
        outputs = [x if isinstance(x, jax.Array) else jax.dlpack.from_dlpack(x.contiguous()) for x in call()]
    except RuntimeError as error:
        result.failure = f"{type(error).__name__}: {error}"[:300]
        return False
    error_size = float(data.error(case, operands, outputs))
    if error_size <= data.MAX_ERROR:
        result.error = error_size
    else:
        result.failure = f"wrong result: error {error_size:.3g}"
    return result.failure is None


def table(rows: Sequence[tuple[Case, Sequence[Result]]], bandwidth: float) -> str:
    """Microseconds, and in brackets how many times jaxgemm's that is."""
    best = [
        {r.contender: r.microseconds for r in sorted(results, key=lambda r: -(r.microseconds or 0)) if r.microseconds}
        for _, results in rows
    ]
    others = [name for name in NAMES[1:] if any(r.contender == name for _, results in rows for r in results)]
    lines, ratios = [], {name: list[float]() for name in others}
    for (case, results), times in zip(rows, best, strict=True):
        ours = times.get("jaxgemm")
        line = [case.name, "failed", "", ""]
        if ours:
            line[1:] = (
                f"{ours:.1f}",
                f"{case.flops / ours / 1e6:.3g}",
                f"{1e6 * case.least_bytes / ours / bandwidth:.0%}",
            )
        for name in others:
            if name not in times:
                line.append("failed" if any(r.contender == name for r in results) else "")
            elif ours:
                ratios[name].append(times[name] / ours)
                line.append(f"{times[name]:.1f} ({ratios[name][-1]:.2f}x)")
            else:
                line.append(f"{times[name]:.1f}")
        lines.append(line)
    means = [f"{statistics.geometric_mean(values):.3f}x" if values else "" for values in ratios.values()]
    lines.append(["geometric mean", "", "", "", *means])
    headers = ["M x N x K x groups", "jaxgemm, us", "TFLOP/s", "of copy rate", *others]
    return tabulate.tabulate(lines, headers, tablefmt="github", disable_numparse=True)


def _arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, list[Case]]]:
    known = GPU_SUITES | CPU_SUITES
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"suites ({', '.join(known)}) or shapes: MxNxK[xGROUPS][+grad]")
    parser.add_argument("--against", nargs="*", choices=NAMES[1:], default=NAMES[1:], help="default: all installed")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", type=pathlib.Path, default=pathlib.Path("benchmark.json"))
    args = parser.parse_args(argv)
    if args.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {args.repeats}")
    if args.json.is_dir() or not args.json.parent.is_dir():
        parser.error(f"--json must name a file in a directory that exists, got {args.json}")
    suites = {name: known[name] for name in args.cases if name in known}
    try:
        shapes = [Case.parse(text) for text in args.cases if text not in known]
    except ValueError as error:
        parser.error(f"{error}, which is also not one of the suites {', '.join(known)}")
    if shapes:
        suites["shapes"] = shapes
    return args, suites or (CPU_SUITES if jax.default_backend() == "cpu" else GPU_SUITES)


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    args, suites = _arguments(argv)
    bandwidth = timing.copy_bandwidth(1 << (26 if jax.default_backend() == "cpu" else 30))
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    report: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "versions": {name: installed[name] for name in ("jax", "torch", "tokamax") if name in installed},
        "copy_bytes_per_second": bandwidth,
        "cases": [],
    }
    print(f"{report['device']}, {report['versions']}, copy rate {bandwidth / 1e12:.3g} TB/s")
    # Loading Pallas and starting the compiler are not part of a product's compile time.
    jaxgemm.ragged_dot(*data.generate(Case(8, 8, 8, 1))[:3])

    we_failed = False
    for suite, cases in suites.items():
        rows = []
        for case in tqdm.tqdm(cases, desc=suite, leave=False, disable=None):
            results = measure(case, ["jaxgemm", *args.against], args.repeats)
            rows.append((case, results))
            report["cases"].append({"suite": suite, **vars(case), "results": list(map(vars, results))})
            args.json.write_text(json.dumps(report, indent=1))
            for result in (r for r in results if r.failure):
                tqdm.tqdm.write(f"{case.name}: {result.contender} {result.variant}: {result.failure}", sys.stderr)
                we_failed |= result.contender.startswith("jaxgemm")
        print(f"\n{suite}\n\n{table(rows, bandwidth)}")
    return int(we_failed)


if __name__ == "__main__":
    sys.exit(main())
