"""A product and its epilogue, with a label for each axis of each array."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.epilogue import Program, Reduction
from jaxgemm._core.sequences import grouped
from jaxgemm._epilogue import scalar
from jaxgemm._product.options import Options
from jaxgemm._product.sharding import Split
from jaxgemm._product.spec import GATE, Labels, Spec, without

T = TypeVar("T")

# When a result takes over an operand's memory: if the program was donated such an array, unless
# the program was lent one, or regardless. XLA first copies an operand that it still needs.
InPlace = Literal["donated", "temporary", "always"]

RESIDUAL_NAME = "jaxgemm_residual"


class Result(NamedTuple):
    labels: Labels
    dtype: np.dtype
    reduction: Reduction | None = None  # Over the labels that it lacks.


class Arrays(NamedTuple):
    """A stage's arrays, or something about each of them."""

    factors: Sequence[Any]  # lhs, then each rhs.
    operands: Sequence[Any]
    bounds: Sequence[Any]  # One if ragged. For a block-sparse product, its pattern.

    @property
    def flat(self) -> list[Any]:
        return [*self.factors, *self.operands, *self.bounds]

    def product(self, index: int = 0) -> list[Any]:
        return [self.factors[0], self.factors[1 + index], *self.bounds]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Multiplies lhs by no, one or two rhs, and applies `function` to each element.

    `function` gets an element of each product and then of each operand, and returns one for each
    result. An array with a `GATE` axis counts as two. An operand with `GROUP` in place of `ROW`
    gives each row its group's values. Rows in no group are zero in every result, and take no
    part in reductions.

    With no product, `spec` has only `out` and `bounds`, and some operand has all of `out`.
    `options.out_dtype` is the dtype of the products.
    """

    spec: Spec
    products: int
    operands: tuple[Labels, ...]
    results: tuple[Result, ...]
    options: Options
    program: Program
    function: scalar.Function = dataclasses.field(compare=False)  # The program, with its derivative.
    approximate: bool = False  # See `Epilogue`.
    in_place: InPlace = "donated"
    residual_name: str = RESIDUAL_NAME

    @classmethod
    def bare(cls, spec: Spec, options: Options, products: int = 1, **fields: Any) -> "Stage":
        """Returns each product as it is."""
        results = (Result(spec.out, options.out_dtype),) * products
        program = Program.identity(*[options.out_dtype] * products * width(spec.out))
        return cls(spec, products, (), results, options, program, lambda *sums: sums, **fields)

    def computing(
        self, function: scalar.Function, operands: Sequence[tuple[Labels, np.dtype]], results: Sequence[Result]
    ) -> "Stage":
        """The same products with another epilogue."""
        dtypes = [self.options.out_dtype] * self.sums + [x for labels, x in operands for _ in range(width(labels))]
        casts = [None if r.reduction else r.dtype for r in results for _ in range(width(r.labels))]
        program = scalar.program_of(function, dtypes, casts)
        labels = tuple(labels for labels, _ in operands)
        return dataclasses.replace(self, operands=labels, results=tuple(results), program=program, function=function)

    def returning(self, results: Sequence[Result], outputs: Sequence[int]) -> "Stage":
        """The same with other results, made of these `outputs` of the function."""

        def function(*xs: Any) -> list[jax.Array]:
            return list(map(self.function(*xs).__getitem__, outputs))

        return self.computing(function, self.typed_operands, results)

    def keeping(self, indices: Sequence[int]) -> "Stage":
        outputs = self.by_result(range(len(self.program.outputs)))
        return self.returning([self.results[i] for i in indices], [x for i in indices for x in outputs[i]])

    @property
    def without_products(self) -> "Stage":
        """The epilogue alone, which takes the products as its first operands, and `row_bounds` last."""
        spec = Spec((), (), self.spec.out, () if self.spec.sparse else self.spec.bounds)
        options = dataclasses.replace(self.options, config=None)
        return dataclasses.replace(self, spec=spec, products=0, operands=self.inputs, options=options)

    def row_bounds(self, arrays: Arrays) -> Sequence[Any]:
        return [] if self.spec.sparse else arrays.bounds

    @property
    def sums(self) -> int:
        return self.products * width(self.spec.out)

    @property
    def space(self) -> Labels:
        """The axes along which the function is applied."""
        return without(self.spec.out, (GATE,))

    @property
    def inputs(self) -> tuple[Labels, ...]:
        return (self.spec.out,) * self.products + self.operands

    @property
    def typed_operands(self) -> list[tuple[Labels, np.dtype]]:
        dtypes = self.by_input(self.program.inputs)[self.products :]
        return [(labels, own[0]) for labels, own in zip(self.operands, dtypes, strict=True)]

    @property
    def labels(self) -> Arrays:
        factors = (self.spec.lhs, *[self.spec.rhs] * self.products) if self.products else ()
        return Arrays(factors, self.operands, self.spec.indices)

    def arrays(self, flat: Sequence[Any]) -> Arrays:
        return Arrays(*grouped(flat, list(map(len, self.labels))))

    def by_input(self, elements: Sequence[T]) -> list[list[T]]:
        """Groups something about each of the function's arguments by the array that it comes from."""
        return grouped(elements, list(map(width, self.inputs)))

    def by_result(self, elements: Sequence[T]) -> list[list[T]]:
        return grouped(elements, [width(result.labels) for result in self.results])

    def overwritten(self, spare: Iterable[int]) -> list[int | None]:
        """For each result, which of the `spare` operands it takes over: the first like it that is still free."""
        free = {i: self.typed_operands[i] for i in sorted(spare)}
        taken: list[int | None] = []
        for result in self.results:
            like = (i for i, operand in free.items() if operand == (result.labels, result.dtype) and i not in taken)
            taken.append(None if result.reduction else next(like, None))
        return taken

    def sizes(self, arrays: Sequence[Any]) -> dict[int, int]:
        return self.spec.sizes([x.shape for x in arrays], self.labels.flat) | {GATE: 2}

    def split(self, avals: Sequence[Any]) -> Split:
        return Split.of(self.labels.flat, avals, self.space)

    def result_avals(self, avals: Sequence[Any]) -> list[Any]:
        return [self.aval(avals, result.labels, result.dtype) for result in self.results]

    def aval(self, avals: Sequence[Any], labels: Sequence[Any], dtype: np.dtype) -> Any:
        """The type of an array with these labels, next to the stage's own. `None` labels an axis of length 1."""
        sizes = self.sizes(avals)
        shape, sharding = tuple(sizes.get(label, 1) for label in labels), self.split(avals).sharding(tuple(labels))
        return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    def __repr__(self) -> str:
        return f"{self.spec} {self.program}"


def width(labels: Labels) -> int:
    """How many of a function's arguments or outputs an array holds."""
    return 1 + (GATE in labels)


def halves(x: jax.Array, labels: Labels) -> list[jax.Array]:
    """The `width(labels)` arrays that `x` holds."""
    return list(jnp.unstack(x, axis=labels.index(GATE))) if GATE in labels else [x]


def unpacked(x: Any, labels: Labels) -> Any:
    """Gives `GATE` an axis of its own, where `x` has it within the axis of the columns that it is next to."""
    if GATE not in labels:
        return x
    at = labels.index(GATE)
    is_outer = at + 1 < len(labels) and labels[at + 1] == max(labels)  # The columns have the highest label.
    axis = at if is_outer else at - 1
    half = x.shape[axis] // 2
    return x.reshape(*x.shape[:axis], *((2, half) if is_outer else (half, 2)), *x.shape[axis + 1 :])


def chain_labels(stages: Sequence[Stage]) -> list[Labels]:
    return [labels for i, stage in enumerate(stages) for labels in stage.labels.flat[i > 0 :]]


def chained(stages: Sequence[Stage], flat: Sequence[T]) -> Iterator[tuple[Stage, list[T]]]:
    """Each stage with its arrays. Those of a later one lack its lhs, which is the result of the one before."""
    counts = [len(stage.labels.flat) - (i > 0) for i, stage in enumerate(stages)]
    return zip(stages, grouped(flat, counts), strict=True)
