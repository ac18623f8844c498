"""Runs one device's part of a stage: in the kernel, or as bare products and a pass by XLA."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxgemm._fused import odd, planning, whole
from jaxgemm._fused.blocked import AsRagged
from jaxgemm._fused.planning import Member
from jaxgemm._fused.stage import Arrays, Stage
from jaxgemm._planning.planner import Plan
from jaxgemm._product import lowering, rows
from jaxgemm._product.lowering import Target


def run(stage: Stage, spare: frozenset[int], target: Target, *arrays: Any) -> list[jax.Array]:
    """`spare` lists the operands that a result may overwrite. A factor may be `Gathered`."""
    if stage.spec.sparse:
        if ragged := AsRagged.of(stage, arrays):
            return ragged.unfold(run(ragged.stage, spare, target, *ragged.fold(*arrays)))
        return _apart(stage, None, target, stage.arrays(arrays))
    stage, places = planning.distinct(stage)
    choose = planning.plan if stage.products else planning.plan_alone
    plan = None if lowering.is_symbolic(arrays) else choose(stage, target, arrays, spare)
    if not (plan and plan.problem.gathered):
        arrays = tuple(rows.copied(x, stage.options.backend) for x in arrays)
    if plan and plan.problem.epilogue:
        (results,) = run_together([Member(stage, arrays)], plan, target)
    elif stage.products:
        results = _apart(stage, plan, target, stage.arrays(arrays))
    else:
        results = odd.run(stage, spare, arrays) if odd.suits(stage, target, arrays) else whole.run(stage, *arrays)
    return [results[i] for i in places]


def _apart(stage: Stage, plan: Plan | None, target: Target, arrays: Arrays) -> list[jax.Array]:
    options = planning.bare_options(stage)
    sums = [lowering.run(stage.spec, options, target, *arrays.product(i), plan=plan) for i in range(stage.products)]
    if planning.is_bare(stage):
        return sums
    return whole.run(stage.without_products, *sums, *arrays.operands, *stage.row_bounds(arrays))


def run_together(members: Sequence[Member], plan: Plan, target: Target) -> list[list[jax.Array]]:
    """Each stage's results, from one launch of the kernel."""
    folded, unfolders = zip(*map(_for_kernel, members), strict=True)
    factors, operands, bounds = ([x for member in own for x in member] for own in zip(*folded, strict=True))
    outputs = iter(lowering.run_kernel(plan, target.device, factors, bounds, operands))
    return [unfold(outputs) for unfold in unfolders]


def _for_kernel(member: Member) -> tuple[Arrays, Callable[[Iterator[jax.Array]], list[jax.Array]]]:
    """A stage's arrays as the kernel takes them, and what makes its results of the kernel's next outputs."""
    stage, places = planning.distinct(member.stage)
    arrays, layout = stage.arrays(member.arrays), planning.layout_of(stage, member.arrays)

    def unfold(outputs: Iterator[jax.Array]) -> list[jax.Array]:
        results = []
        for result in stage.results:
            x, labels = layout.unfold_result(next(outputs), result.labels)
            results.append(whole.finish(stage, result, x, labels, arrays.bounds) if result.reduction else x)
        return [results[i] for i in places]

    operands = list(map(layout.fold_operand, arrays.operands, stage.operands))
    if not stage.products:
        return Arrays([], operands, [layout.fold_bounds(x)[:, 0] for x in arrays.bounds]), unfold
    products = [layout.fold(arrays.product(i)) for i in range(stage.products)]
    return Arrays([products[0][0], *(product[1] for product in products)], operands, products[0][2:]), unfold
