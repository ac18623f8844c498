"""Chooses which of several independent products share a launch."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from jaxgemm._backends.hopper import limits
from jaxgemm._backends.hopper.geometry import needs_rescaling
from jaxgemm._core.config import Config
from jaxgemm._core.device import Device
from jaxgemm._core.problem import Problem
from jaxgemm._planning import cost, planner
from jaxgemm._planning.candidates import candidates
from jaxgemm._planning.planner import Backend, Plan

# Which products it computes, and how.
Launch = tuple[tuple[int, ...], Plan]

_MARGIN = 1.1  # By which a shared launch must seem faster, since both times are estimates.


@functools.lru_cache(maxsize=256)
def plan_launches(
    problems: tuple[Problem, ...], device: Device, backend: Backend | None, config: Config | None, partitioned: bool
) -> list[Launch]:
    """Plans dense products. One that is in no launch is left to run alone.

    That choice can change a result's bits, so like those of `plan_fused` it ignores the epilogues.
    """
    if backend == "xla" or (config and config.split_k > 1):
        return []
    plain = {
        i: planner.without_epilogue(problem)
        for i, problem in enumerate(problems)
        if _may_join(problem, device, partitioned)
    }
    launches: list[Launch] = []
    for alike in _by_kind(plain, lambda i: _kind(plain[i])):
        for chosen in [alike] if backend else _worthwhile({i: plain[i] for i in alike}, device):
            for indices in _fitting(problems, chosen):
                group = Problem.of_members([problems[i] for i in indices])
                if found := planner.plan_group(group, device, config):
                    launches.append((indices, found))
    return launches


@functools.lru_cache(maxsize=256)
def plan_launches_alone(
    problems: tuple[Problem, ...], device: Device, backend: Backend | None, partitioned: bool
) -> list[Launch]:
    """The same for epilogues with no product."""
    configs = {i: planner.config_alone(problem, device, backend, partitioned) for i, problem in enumerate(problems)}
    small = [i for i, config in configs.items() if config and (backend or cost.suits_shared_pass(problems[i]))]
    groups = {own: Problem.of_members([problems[i] for i in own]) for own in _fitting(problems, small) if len(own) > 1}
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
    return cost.alone_microseconds(problem, planner.fastest(problem, device, candidates(problem, device)), device)


def _fitting(problems: Sequence[Problem], indices: Iterable[int]) -> Iterator[tuple[int, ...]]:
    """Divides products into even launches of one kind, which each take no more arrays than a kernel can."""
    for alike in _by_kind(indices, lambda i: _kind(problems[i])):
        count = -(-len(alike) // limits.max_members(problems[alike[0]]))
        yield from (tuple(alike[first::count]) for first in range(count))


def _by_kind(indices: Iterable[int], kind: Callable[[int], Hashable]) -> list[list[int]]:
    found = collections.defaultdict(list)
    for i in indices:
        found[kind(i)].append(i)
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
