"""A stage's forward pass under differentiation, which saves what the derivative reads and no more."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxgemm._epilogue import derivative, scalar
from jaxgemm._epilogue.derivative import Derivative
from jaxgemm._epilogue.graph import Node
from jaxgemm._fused import gathered
from jaxgemm._fused.stage import Arrays, Result, Stage
from jaxgemm._product.spec import GATE


class StandIn(NamedTuple):
    """An extra result that is saved in place of some sums: for each, the value this many steps down its funnel."""

    steps: dict[int, int]
    result: Result


class Residuals(NamedTuple):
    arrays: Arrays  # None for each that is not needed.
    stand_ins: Sequence[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    """A stage, the types of its arrays, and which of them want a gradient."""

    stage: Stage
    avals: Arrays
    wanted: Arrays
    rebuilds: bool  # The backward pass computes the result again, for the next stage.
    saves_lhs: bool  # Otherwise the stage before rebuilds it.

    def run(self, arrays: Arrays) -> tuple[list[jax.Array], Residuals]:
        stage, d = self.stage, self._full_derivative
        saved = list(self.saved_nodes(d).values())

        def with_saved(*xs: Any) -> list[jax.Array]:
            return [*stage.function(*xs), *scalar.evaluate(saved, dict(zip(d.inputs, xs, strict=True)))]

        results = (*stage.results, *(x.result for x in self.stand_ins))
        saving = stage.computing(with_saved, stage.typed_operands, results) if saved else stage
        outputs = gathered.run(saving, *arrays.flat)

        read = d.reads(saved)
        lhs, rhs = any(self.wanted.factors[:1]), any(self.wanted.factors[1:]) and self.saves_lhs
        factors = [lhs if i else rhs for i in range(len(arrays.factors))]  # Each is needed for the other's gradient.
        operands = [not read.isdisjoint(nodes) for nodes in stage.by_input(d.inputs)[stage.products :]]
        needed = Arrays(factors, operands, [True] * len(arrays.bounds))
        recomputes = any(result.reduction in ("max", "min") for result in stage.results)
        kept = [x if is_needed or recomputes else None for x, is_needed in zip(arrays.flat, needed.flat, strict=True)]
        named = [checkpoint_name(x, stage.residual_name) for x in outputs[len(stage.results) :]]
        return outputs[: len(stage.results)], Residuals(stage.arrays(kept), named)

    def derivative(self, cotangent_dtypes: Sequence[np.dtype | None]) -> Derivative:
        """Given cotangents of these dtypes, where None is a result that has none."""
        stage, program = self.stage, self.stage.program
        flags = [*(any(self.wanted.product(i)) for i in range(stage.products)), *self.wanted.operands]
        inputs = zip(stage.by_input(range(len(program.inputs))), flags, strict=True)
        outputs = zip(stage.by_result(range(len(program.outputs))), cotangent_dtypes, strict=True)
        given = {i: dtype for own, dtype in outputs if dtype is not None for i in own}
        wanted = [i for own, flag in inputs if flag for i in own]
        return Derivative.of(stage.function, program.inputs, wanted, given, int(self.rebuilds))

    @functools.cached_property
    def narrow(self) -> np.dtype:
        """The dtype of arrays between kernels: the factors' 16 bits, unless a result has more precision or range."""
        results = [r.dtype for r in self.stage.results if is_inexact(r.dtype) and not r.reduction]
        for dtype in (x.dtype for x in self.avals.factors if x.dtype.itemsize == 2 and is_inexact(x.dtype)):
            if results and all(own == dtype or (dtype == jnp.bfloat16 and own.itemsize <= 2) for own in results):
                return dtype
        return self.stage.options.out_dtype

    @functools.cached_property
    def stand_ins(self) -> list[StandIn]:
        stage = self.stage
        found = [
            StandIn({i: len(funnel) - 1}, Result(stage.space, self._saved_dtype(i, funnel)))
            for i in range(stage.sums)
            if (funnel := self._full_derivative.funnel(i, stage.sums))
        ]
        if GATE in stage.spec.out and len(found) == 2 and found[0].result == found[1].result:
            # Packed like its own gradient, which can then overwrite it.
            return [StandIn(found[0].steps | found[1].steps, found[0].result._replace(labels=stage.spec.out))]
        return found

    def saved_nodes(self, d: Derivative) -> dict[int, Node]:
        """By sum, the node of `d` that is saved. With fewer cotangents, a funnel only grows longer, or vanishes."""
        steps = {i: count for x in self.stand_ins for i, count in x.steps.items()}
        return {i: funnel[count] for i, count in steps.items() if (funnel := d.funnel(i, self.stage.sums))}

    @functools.cached_property
    def _full_derivative(self) -> Derivative:
        return self.derivative([r.dtype if is_inexact(r.dtype) else None for r in self.stage.results])

    def _saved_dtype(self, index: int, funnel: Sequence[Node]) -> np.dtype:
        stage, dtype = self.stage, np.dtype(funnel[-1].aval.dtype)
        if dtype.kind == "b":  # What a kernel can write.
            return np.dtype(np.int8)
        # A value from before a scale or a bias could overflow, or end up across a kink, if it were rounded.
        length, is_linear = derivative.funnel(stage.function, stage.program.inputs, index, stage.sums)
        may_round = len(funnel) >= length or (is_linear and self.narrow == jnp.bfloat16)
        return self.narrow if may_round and dtype == stage.options.out_dtype else dtype


def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
