"""A suite's results as a Markdown table."""

import statistics
from collections.abc import Sequence

import tabulate

from tuning.cases import Case
from tuning.contenders import NAMES
from tuning.measure import Result


def table(rows: Sequence[tuple[Case, Sequence[Result]]], bandwidth: float) -> str:
    """Microseconds, and in brackets how many times jaxgemm's that is."""
    lines = []
    ratios: dict[str, list[float]] = {}
    for case, results in rows:
        slowest_first = sorted(results, key=lambda r: -(r.microseconds or 0))
        best = {r.contender: r for r in slowest_first if r.microseconds}
        times = {name: r.microseconds for name, r in best.items() if r.microseconds}
        line = {"case": case.name} | {r.contender: "failed" for r in results}
        line |= {name: f"{time:.1f}" for name, time in times.items()}
        if ours := times.pop("jaxgemm", None):
            line["of copy rate"] = f"{1e6 * case.least_bytes / ours / bandwidth:.0%}"
            if case.flops:
                line["TFLOP/s"] = f"{case.flops / ours / 1e6:.3g}"
            for name, time in times.items():
                ratios.setdefault(name, []).append(time / ours)
                line[name] += f" ({time / ours:.2f}x)"
        if case.is_fused:
            sizes = {_temporary(name): r.temporary_bytes for name, r in best.items()}
            sizes |= {_saved(name): r.saved_bytes for name, r in best.items()}
            line |= {column: f"{size / 2**20:.1f}" for column, size in sizes.items() if size is not None}
        lines.append(line)
    if ratios:
        means = {name: f"{statistics.geometric_mean(values):.3f}x" for name, values in ratios.items()}
        lines.append({"case": "geometric mean"} | means)

    order = ["case", "jaxgemm", "TFLOP/s", "of copy rate", *NAMES[1:], *map(_temporary, NAMES), *map(_saved, NAMES)]
    columns = [column for column in order if any(column in line for line in lines)]
    headers = ["jaxgemm, us" if column == "jaxgemm" else column for column in columns]
    cells = [[line.get(column, "") for column in columns] for line in lines]
    return tabulate.tabulate(cells, headers, tablefmt="github", disable_numparse=True)


def _temporary(name: str) -> str:
    return f"{name}, temporary MiB"


def _saved(name: str) -> str:
    return f"{name}, saved MiB"
