"""Runs one device's part of a stage: in the kernel, or as bare products and a pass by XLA."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm._core.epilogue import Epilogue, Packing, Port
from jaxgemm._fused import odd, whole
from jaxgemm._fused.stage import Stage
from jaxgemm._planning.planner import Plan
from jaxgemm._product import lowering
from jaxgemm._product.layout import Layout
from jaxgemm._product.lowering import Target
from jaxgemm._product.options import Options
from jaxgemm._product.spec import GATE


def spare_operands(stage: Stage, ctx: Any) -> frozenset[int]:
    """The operands that a result may overwrite.

    Whether XLA needs an operand later is not known here. The types of the program's arguments tell
    the common cases apart, and a wrong guess costs one copy.
    """
    main = next((op for op in ctx.module_context.module.body if op.name.value == "main"), None)
    donated, lent = set[str](), set[str]()
    for i, kind in enumerate(main.type.inputs if main else ()):
        marks = main.arg_attrs[i] if main and "arg_attrs" in main.attributes else ir.DictAttr.get()
        (donated if "tf.aliasing_output" in marks or "jax.buffer_donor" in marks else lent).add(str(kind))

    def is_spare(aval: Any) -> bool:
        kind = str(ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)))
        return stage.in_place == "always" or (kind not in lent and (stage.in_place == "temporary" or kind in donated))

    operands = () if lowering.is_symbolic(ctx.avals_in) else stage.arrays(ctx.avals_in).operands
    return frozenset(i for i, aval in enumerate(operands) if is_spare(aval))


def plans(stage: Stage, target: Target, avals: Sequence[Any]) -> list[Plan]:
    """One for each kernel or library call that multiplies."""
    stage, _ = _distinct(stage)
    if not any(map(stage.program.reads, range(stage.sums))):
        return []
    plan = _plan(stage, target, avals, frozenset())
    return [plan] * (1 if plan.problem.epilogue else stage.products)


def run(stage: Stage, spare: frozenset[int], target: Target, *arrays: jax.Array) -> list[jax.Array]:
    stage, places = _distinct(stage)
    if stage.products:
        results = _run(stage, spare, target, arrays)
    else:
        results = odd.run(stage, spare, arrays) if odd.suits(stage, target, arrays) else whole.run(stage, *arrays)
    return [results[i] for i in places]


def _distinct(stage: Stage) -> tuple[Stage, list[int]]:
    """Computes equal results once. Also returns where each of the original ones then is."""
    keys = list(zip(stage.results, map(tuple, stage.by_result(stage.program.outputs)), strict=True))
    unique = list(dict.fromkeys(keys))
    program = dataclasses.replace(stage.program, outputs=sum((outputs for _, outputs in unique), ()))
    stage = dataclasses.replace(stage, results=tuple(result for result, _ in unique), program=program)
    return stage, list(map(unique.index, keys))


def _run(stage: Stage, spare: frozenset[int], target: Target, flat: Sequence[jax.Array]) -> Sequence[jax.Array]:
    arrays = stage.arrays(flat)
    plan = None if lowering.is_symbolic(flat) else _plan(stage, target, flat, spare)
    if plan is None or plan.problem.epilogue is None:
        options = bare_options(stage)
        sums = [lowering.run(stage.spec, options, target, *arrays.product(i), plan=plan) for i in range(stage.products)]
        return sums if is_bare(stage) else whole.run(stage.without_products, *sums, *arrays.operands, *arrays.bounds)

    layout = _layout(stage, flat)
    products = [layout.fold(arrays.product(i)) for i in range(stage.products)]
    lhs, _, *bounds = products[0]
    operands = list(map(layout.fold_operand, arrays.operands, stage.operands))
    folded = lowering.run_kernel(plan, target.device, lhs, [product[1] for product in products], bounds, operands)
    results = []
    for result, x in zip(stage.results, folded, strict=True):
        x, labels = layout.unfold_result(x, result.labels)
        results.append(whole.finish(stage, result, x, labels, arrays.bounds) if result.reduction else x)
    return results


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


def _layout(stage: Stage, arrays: Sequence[Any]) -> Layout:
    others = [*stage.operands, *(result.labels for result in stage.results)]
    return Layout.choose(stage.spec, [x.shape for x in stage.arrays(arrays).product()], others)


def _plan(stage: Stage, target: Target, avals: Sequence[Any], spare: frozenset[int]) -> Plan:
    factors = stage.arrays(avals).product()
    bare = lowering.problem_of(stage.spec, bare_options(stage), factors)
    if is_bare(stage):
        return target.plan(bare, stage.options)
    if not any(map(stage.program.reads, range(stage.sums))):  # XLA then drops the product.
        return Plan(bare, "xla", None, "rule", "the epilogue does not read the product")
    layout = _layout(stage, avals)
    problem = layout.problem([x.dtype for x in factors], stage.options)
    problem = dataclasses.replace(problem, n=problem.n * stage.products, epilogue=_epilogue(stage, layout, spare))
    return target.plan(bare, stage.options, fused=problem)


def _epilogue(stage: Stage, layout: Layout, spare: frozenset[int]) -> Epilogue:
    operands = tuple(layout.operand_port(*operand) for operand in stage.typed_operands)
    unclaimed = {i: stage.typed_operands[i] for i in sorted(spare)}
    results: list[Port] = []
    for result, outputs in zip(stage.results, stage.by_result(stage.program.outputs), strict=True):
        if result.reduction:  # The kernel leaves it in the dtype that it was computed in.
            port = layout.result_port(result.labels, stage.program.dtypes[outputs[0]])
            results.append(port if port.is_matrix else dataclasses.replace(port, reduction=result.reduction))
        else:
            same = next((i for i, operand in unclaimed.items() if operand == (result.labels, result.dtype)), None)
            unclaimed = {i: operand for i, operand in unclaimed.items() if i != same}
            results.append(dataclasses.replace(layout.result_port(result.labels, result.dtype), overwrites=same))
    packed = next((labels for labels in (*stage.inputs, *(r.labels for r in stage.results)) if GATE in labels), None)
    packing: Packing | None = None if packed is None else "interleaved" if packed[-1] == GATE else "halves"
    return Epilogue(stage.program, operands, tuple(results), stage.sums == 2, packing, stage.approximate)
