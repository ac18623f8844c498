"""Times jaxgemm beside the installed peers, checks every result, and writes JSON and a table.

python -m tuning.benchmark                                   # every suite for this device
python -m tuning.benchmark ragged 4096x256x256x16            # one suite, and a shape of your own
python -m tuning.benchmark mlp-swiglu:2048x1024x512+grad     # a workload at a shape of your own
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tqdm

import jaxgemm
from tuning import timing
from tuning.cases import CPU_SUITES, GPU_SUITES, SYNTAX, Case
from tuning.contenders import NAMES
from tuning.measure import measure
from tuning.table import table


def _arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, list[Case]]]:
    known = GPU_SUITES | CPU_SUITES
    choices = f"suites: {', '.join(known)}\n\nshapes:\n{SYNTAX}"
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=choices, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="suites or shapes, as listed below")
    parser.add_argument("--against", nargs="*", choices=NAMES[1:], default=NAMES[1:], help="default: all installed")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, 16),
        help="how many programs compile at once. With 1, the JSON has each one's compile time",
    )
    parser.add_argument("--json", type=pathlib.Path, default=pathlib.Path("benchmark.json"))
    args = parser.parse_args(argv)
    for option, count in (("--repeats", args.repeats), ("--jobs", args.jobs)):
        if count < 1:
            parser.error(f"{option} must be at least 1, got {count}")
    if args.json.is_dir() or not args.json.parent.is_dir():
        parser.error(f"--json must name a file in a directory that exists, got {args.json}")
    suites = {name: known[name] for name in args.cases if name in known}
    try:
        shapes = [Case.parse(text) for text in args.cases if text not in known]
    except ValueError as error:
        parser.error(f"{error}\n\n{choices}")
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
    if args.jobs == 1:  # Loading Pallas and starting the compiler are not part of a product's compile time.
        jaxgemm.ragged_dot(jnp.ones((8, 8), jnp.bfloat16), jnp.ones((1, 8, 8), jnp.bfloat16), jnp.array([8]))

    we_failed = False
    for suite, cases in suites.items():
        rows = []
        for case, results in zip(
            cases, measure(cases, ["jaxgemm", *args.against], args.repeats, args.jobs), strict=True
        ):
            rows.append((case, results))
            about = {"suite": suite, "name": case.name, "flops": case.flops, "least_bytes": case.least_bytes}
            report["cases"].append(about | dataclasses.asdict(case) | {"results": list(map(vars, results))})
            args.json.write_text(json.dumps(report, indent=1))
            for result in (r for r in results if r.failure):
                tqdm.tqdm.write(f"{case.name}: {result.contender} {result.variant}: {result.failure}", sys.stderr)
                we_failed |= result.contender.startswith("jaxgemm")
        print(f"\n{suite}\n\n{table(rows, bandwidth)}", flush=True)
    return int(we_failed)


if __name__ == "__main__":
    sys.exit(main())
