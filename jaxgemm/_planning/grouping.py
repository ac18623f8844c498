"""Chooses which of several independent products share a launch."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxgemm._backends.hopper import limits
from jaxgemm._backends.hopper.traits import SLAB, needs_rescaling
from jaxgemm._core.config import Config
from jaxgemm._core.device import Device
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Problem
from jaxgemm._planning import cost, planner
from jaxgemm._planning.candidates import candidates
from jaxgemm._planning.planner import Backend, Plan

# Which products it computes, and how.
Launch = tuple[tuple[int, ...], Plan]

_MARGIN = 1.12  # By which a shared launch must seem faster, since both times are estimates.
_STRADDLING = 1.2  # On rows that do not start on cache lines, cuBLAS may lose far less than the kernel.


@functools.lru_cache(maxsize=256)
def plan_launches(
    problems: tuple[Problem, ...], device: Device, backend: Backend | None, config: Config | None, partitioned: bool
) -> list[Launch]:
    """Plans dense products. One that is in no launch is left to run alone.

    That choice can change a result's bits, as can the order of an epilogue's sums. So like those of `plan_fused`,
    they ignore what a gradient adds to some epilogues, which only divides a set into more launches.
    """
    if backend == "xla" or (config and config.split_k > 1):
        return []
    plain = {
        i: planner.without_epilogue(problem)
        for i, problem in enumerate(problems)
        if _may_join(problem, device, partitioned)
    }
    sets = [
        alike
        for same in _by_kind(plain, plain)
        for chosen in ([same] if backend else _worthwhile({i: plain[i] for i in same}, device))
        for alike in _by_kind(chosen, {i: planner.with_only_sums(problems[i]) for i in chosen})
        if len(alike) > 1
    ]
    plans = (
        (indices, planner.plan_group(_group(problems, indices), _group(problems, alike), device, config))
        for alike in sets
        for indices in _fitting(problems, alike)
    )
    return [(indices, plan) for indices, plan in plans if plan]


@functools.lru_cache(maxsize=256)
def plan_launches_alone(
    problems: tuple[Problem, ...], device: Device, backend: Backend | None, partitioned: bool
) -> list[Launch]:
    """The same for epilogues with no product."""
    configs = {i: planner.config_alone(problem, device, backend, partitioned) for i, problem in enumerate(problems)}
    small = [i for i, config in configs.items() if config and (backend or cost.suits_shared_pass(problems[i]))]
    groups = {own: _group(problems, own) for own in _fitting(problems, small) if len(own) > 1}
    why = "these epilogues share a launch"
    return [(own, Plan(group, "hopper", configs[own[0]], "rule", why)) for own, group in groups.items()]


def _may_join(problem: Problem, device: Device, partitioned: bool) -> bool:
    if problem.is_empty or planner.why_no_kernel(problem, device, partitioned) or needs_rescaling(problem):
        return False
    return limits.can_join(problem) and not (problem.epilogue and limits.why_not_epilogue(problem))


def _worthwhile(problems: dict[int, Problem], device: Device) -> Iterator[list[int]]:
    """Takes the set that saves the most time with any one config, again and again."""
    alone = {i: _microseconds_alone(problem, device) for i, problem in problems.items()}
    configs = candidates(Problem.of_members(list(problems.values())), device)
    shares = [{i: cost.share(problem, config, device) for i, problem in problems.items()} for config in configs]

    def offers(own: dict[int, cost.Share]) -> Iterator[tuple[float, list[int]]]:
        """A long tile holds up the whole launch, so the members join in the order of theirs."""
        gainers = sorted((i for i in alone if _MARGIN * own[i].microseconds < alone[i]), key=lambda i: own[i].span)
        for count in range(2, len(gainers) + 1):
            if count == len(gainers) or own[gainers[count]].span > own[gainers[count - 1]].span:
                shared = cost.shared_microseconds([own[i] for i in gainers[:count]])
                yield sum(alone[i] for i in gainers[:count]) - _MARGIN * shared, sorted(gainers[:count])

    while (best := max((offer for own in shares for offer in offers(own)), default=None)) and best[0] > 0:
        yield best[1]
        alone = {i: time for i, time in alone.items() if i not in best[1]}


@functools.lru_cache(maxsize=4096)
def _microseconds_alone(problem: Problem, device: Device) -> float:
    time = cost.alone_microseconds(problem, planner.fastest(problem, device, candidates(problem, device)), device)
    m, n, k = (cdiv(size, SLAB) * SLAB for size in (problem.m, problem.n, problem.k))
    even = dataclasses.replace(problem, m=m, n=n, k=k)
    if even == problem or not cost.is_aligned(problem):
        return time
    return min(time, _STRADDLING * _microseconds_alone(even, device))


def _fitting(problems: Sequence[Problem], indices: Iterable[int]) -> Iterator[tuple[int, ...]]:
    """Divides products into even launches of one kind, which each take no more arrays than a kernel can."""
    for alike in _by_kind(indices, problems):
        count = cdiv(len(alike), limits.max_members(problems[alike[0]]))
        yield from (tuple(alike[first::count]) for first in range(count))


def _group(problems: Sequence[Problem], indices: Iterable[int]) -> Problem:
    return Problem.of_members([problems[i] for i in indices])


def _by_kind(indices: Iterable[int], problems: Mapping[int, Problem] | Sequence[Problem]) -> list[list[int]]:
    found = collections.defaultdict(list)
    for i in indices:
        found[_kind(problems[i])].append(i)
    return list(found.values())


def _kind(problem: Problem) -> Problem:
    """What the members of a launch have in common."""
    if epilogue := problem.epilogue:
        operands, results = (
            tuple(dataclasses.replace(port, has_batch=True) for port in ports)
            for ports in (epilogue.operands, epilogue.results)
        )
        epilogue = dataclasses.replace(epilogue, operands=operands, results=results)
    return dataclasses.replace(problem, m=0, n=0, k=0, batch=0, shared_lhs=False, shared_rhs=False, epilogue=epilogue)
