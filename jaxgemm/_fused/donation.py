"""Guesses, while lowering, which arrays a program has no further use for."""

from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm._fused.stage import Stage
from jaxgemm._product import lowering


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
