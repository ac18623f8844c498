"""Describes one device's part of a stage to the planner."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxgemm._backends.hopper.traits import BF16
from jaxgemm._core.epilogue import Epilogue, Packing, Port
from jaxgemm._core.gathered import Gathered
from jaxgemm._core.problem import Problem
from jaxgemm._fused.blocked import AsRagged
from jaxgemm._fused.stage import Stage
from jaxgemm._planning import grouping, planner
from jaxgemm._planning.planner import Plan
from jaxgemm._product import lowering
from jaxgemm._product.layout import Layout
from jaxgemm._product.lowering import Target
from jaxgemm._product.options import Options
from jaxgemm._product.spec import GATE, GROUP, ROW, Spec


class Member(NamedTuple):
    """One of several independent stages."""

    stage: Stage
    arrays: Sequence[Any]


def plans(stage: Stage, target: Target, avals: Sequence[Any]) -> list[Plan]:
    """One for each kernel or library call that multiplies."""
    if not _reads_product(stage):
        return []
    if stage.spec.sparse:
        return _sparse_plans(stage, target, avals)
    found = plan(distinct(stage)[0], target, avals, frozenset())
    return [found] * (1 if found.problem.epilogue else stage.products)


def _sparse_plans(stage: Stage, target: Target, avals: Sequence[Any]) -> list[Plan]:
    if ragged := AsRagged.of(stage, avals):
        return plans(ragged.stage, target, jax.eval_shape(ragged.fold, *avals))
    problem = lowering.problem_of(stage.spec, bare_options(stage), stage.arrays(avals).product())
    found = target.plan(problem, stage.options)
    why = "XLA applies the epilogue, because its arrays do not fit the blocks"
    return [dataclasses.replace(found, reason=why) if found.config and not is_bare(stage) else found]


def launches(members: Sequence[Member], target: Target) -> list[grouping.Launch]:
    """Those that some of these dense stages share."""
    asking = collections.defaultdict[Any, dict[int, Problem]](dict)
    for i, (stage, avals) in enumerate(members):
        o = stage.options
        if _reads_product(stage) if stage.products else _can_run_alone(stage):
            request = bool(stage.products), target.planned_device(o), o.backend, o.config
            asking[request][i] = _problem(distinct(stage)[0], avals, frozenset())
    found = []
    for (multiplies, device, backend, config), own in asking.items():
        if multiplies:
            planned = grouping.plan_launches(tuple(own.values()), device, backend, config, target.partitioned)
        else:
            planned = grouping.plan_launches_alone(tuple(own.values()), device, backend, target.partitioned)
        found += [(tuple(map(list(own).__getitem__, indices)), plan) for indices, plan in planned]
    return found


def plans_together(members: Sequence[Member], target: Target) -> list[Plan]:
    shared = launches(members, target)
    joined = {i for indices, _ in shared for i in indices}
    alone = [own for i, (stage, avals) in enumerate(members) if i not in joined for own in plans(stage, target, avals)]
    return [plan for indices, plan in shared if members[indices[0]].stage.products] + alone


def plan(stage: Stage, target: Target, avals: Sequence[Any], spare: frozenset[int]) -> Plan:
    found = _plan_for_arrays(stage, target, avals, spare)
    factor = next((i for i, x in enumerate(avals) if isinstance(x, Gathered)), None)
    if factor is None or found.problem.gathered:
        return found
    return planner.plan_gather(found, layout_of(stage, avals).side(factor), target.planned_device(stage.options))


def _plan_for_arrays(stage: Stage, target: Target, avals: Sequence[Any], spare: frozenset[int]) -> Plan:
    bare = lowering.problem_of(stage.spec, bare_options(stage), stage.arrays(avals).product())
    if is_bare(stage):
        return target.plan(bare, stage.options)
    if not _reads_product(stage):  # XLA then drops it.
        return Plan(bare, "xla", None, "rule", "the epilogue does not read the product")
    return target.plan(bare, stage.options, fused=_problem(stage, avals, spare))


def _problem(stage: Stage, avals: Sequence[Any], spare: frozenset[int]) -> Problem:
    """With its epilogue, if it does more than round."""
    layout, dtypes = layout_of(stage, avals), [x.dtype for x in avals[:2]] if stage.products else [BF16, BF16]
    if is_bare(stage):
        return layout.problem(dtypes, bare_options(stage))
    problem = layout.problem(dtypes, stage.options)
    return dataclasses.replace(problem, n=problem.n * max(stage.products, 1), epilogue=_epilogue(stage, layout, spare))


def plan_alone(stage: Stage, target: Target, avals: Sequence[Any], spare: frozenset[int]) -> Plan | None:
    """For a stage with no product, the kernel's plan if it should run."""
    if not _can_run_alone(stage):
        return None
    device = target.planned_device(stage.options)
    return planner.plan_alone(_problem(stage, avals, spare), device, stage.options.backend, target.partitioned)


def _can_run_alone(stage: Stage) -> bool:
    return len(stage.space) > 1 and stage.space[-1] != ROW and GROUP not in stage.space


def layout_of(stage: Stage, avals: Sequence[Any]) -> Layout:
    """A stage with no product is laid out like the outer product of its last axis and the others."""
    spec, sizes = stage.spec, stage.sizes(avals)
    if not stage.products:
        spec = Spec(stage.space[:-1], (*[GROUP] * (ROW in stage.space), stage.space[-1]), stage.space, spec.bounds)
    shapes = [tuple(sizes[label] for label in labels) for labels in (spec.lhs, spec.rhs)]
    others = [*stage.operands, *(result.labels for result in stage.results)]
    return Layout.choose(spec, shapes + [x.shape for x in stage.arrays(avals).bounds], others)


def distinct(stage: Stage) -> tuple[Stage, list[int]]:
    """Computes equal results once. Also returns where each of the original ones then is."""
    keys = list(zip(stage.results, map(tuple, stage.by_result(stage.program.outputs)), strict=True))
    unique = list(dict.fromkeys(keys))
    program = dataclasses.replace(stage.program, outputs=sum((outputs for _, outputs in unique), ()))
    stage = dataclasses.replace(stage, results=tuple(result for result, _ in unique), program=program)
    return stage, list(map(unique.index, keys))


def is_bare(stage: Stage) -> bool:
    """Whether the epilogue only rounds one product, as the product can itself."""
    (result, *others), sums = stage.results, stage.options.out_dtype
    is_rounding = result.dtype == sums or (
        sums.kind == "f" and result.dtype.itemsize == 2 and result.dtype.kind in "fV"
    )
    is_product = stage.program.outputs == tuple(range(stage.sums)) and result.labels == stage.spec.out
    return is_product and is_rounding and not others and stage.products == 1


def bare_options(stage: Stage) -> Options:
    return dataclasses.replace(stage.options, out_dtype=stage.results[0].dtype) if is_bare(stage) else stage.options


def _reads_product(stage: Stage) -> bool:
    return any(map(stage.program.reads, range(stage.sums)))


def _epilogue(stage: Stage, layout: Layout, spare: frozenset[int]) -> Epilogue:
    operands = tuple(layout.operand_port(*operand) for operand in stage.typed_operands)
    results: list[Port] = []
    for result, outputs, same in zip(
        stage.results, stage.by_result(stage.program.outputs), stage.overwritten(spare), strict=True
    ):
        if result.reduction:  # The kernel leaves it in the dtype that it was computed in.
            port = layout.result_port(result.labels, stage.program.dtypes[outputs[0]])
            results.append(port if port.is_matrix else dataclasses.replace(port, reduction=result.reduction))
        else:
            results.append(dataclasses.replace(layout.result_port(result.labels, result.dtype), overwrites=same))
    packed = next((labels for labels in (*stage.inputs, *(r.labels for r in stage.results)) if GATE in labels), None)
    packing: Packing | None = None if packed is None else "interleaved" if packed[-1] == GATE else "halves"
    return Epilogue(stage.program, operands, tuple(results), stage.sums, packing, stage.approximate)
