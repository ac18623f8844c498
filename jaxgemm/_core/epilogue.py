"""What follows a product, as plain data that compares by value."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

Reduction = Literal["sum", "max", "min"]
Packing = Literal["halves", "interleaved"]


class Step(NamedTuple):
    """A JAX primitive, applied to values that came before it."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    arguments: tuple[int, ...]
    dtype: np.dtype


class Constant(NamedTuple):
    bits: bytes  # Unlike the number, these tell 0.0 from -0.0, and equal themselves if NaN.
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """Straight-line arithmetic on one element. Its values are numbered: inputs first, then steps."""

    inputs: tuple[np.dtype, ...]
    steps: tuple[Step | Constant, ...]
    outputs: tuple[int, ...]

    @classmethod
    def identity(cls, *dtypes: np.dtype) -> "Program":
        return cls(dtypes, (), tuple(range(len(dtypes))))

    @property
    def operations(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step, Step)]

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return self.inputs + tuple(step.dtype for step in self.steps)

    def reads(self, value: int) -> bool:
        return value in self.outputs or any(value in step.arguments for step in self.operations)

    def run(self, inputs: Sequence[Any], fill: Callable[[np.ndarray], Any], apply: Callable[..., Any]) -> list[Any]:
        """Evaluates constants with `fill(scalar)`, and operations with `apply(step, *arguments)`."""
        values = list(inputs)
        for step in self.steps:
            if isinstance(step, Constant):
                values.append(fill(np.frombuffer(step.bits, step.dtype).reshape(())))
            else:
                values.append(apply(step, *(values[i] for i in step.arguments)))
        return [values[i] for i in self.outputs]

    def __repr__(self) -> str:
        return f"Program({' '.join(step.primitive.name for step in self.operations)})"


@dataclasses.dataclass(frozen=True)
class Port:
    """An operand or a result of an epilogue, laid out as [batch, groups, m, n].

    An axis that it lacks has length 1. A `packed` array holds two of the program's values, side
    by side along n. A result is reduced over m or n if it lacks them, and never over the others.
    """

    dtype: np.dtype
    has_batch: bool = True
    has_groups: bool = True
    has_m: bool = True
    has_n: bool = True
    packed: bool = False
    reduction: Reduction | None = None
    overwrites: int | None = None  # The operand whose memory this result takes.

    @property
    def is_matrix(self) -> bool:
        return self.has_m and self.has_n


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """A program and the arrays around it. Its inputs are the product's sums, then the operands.

    Attributes:
      sums: Two if the product's N columns are a gate and an up projection, of N / 2 each. They
        are packed in rhs as `packing` says, or else are two arrays. Zero if there is no product.
      approximate: Every array is rounded to 16 bits or fewer, so tanh and erfc need not be exact.
    """

    program: Program
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    sums: int = 1
    packing: Packing | None = None
    approximate: bool = False

    @property
    def gated(self) -> bool:
        return self.sums == 2

    def __str__(self) -> str:
        counts = f"operations={len(self.program.operations)} operands={len(self.operands)} results={len(self.results)}"
        return f"{'gated ' * self.gated}epilogue({counts})"
