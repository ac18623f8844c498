"""What the benchmark knows about a computation: its operands, its cost, and who can compute it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Operand:
    """Random normal values times `scale` plus `mean`, unless `values` lists them."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    scale: float = 1.0
    mean: float = 0.0
    values: tuple[int, ...] | None = None
    drawn_in: str = "bfloat16"

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function of the operands, which for `"torch"` are tensors. Of its variants, the fastest counts."""

    name: str
    function: Function
    variant: str = ""


@dataclasses.dataclass(frozen=True)
class Workload:
    """A computation with a result, or a list of them. Costs are those of the forward pass.

    Attributes:
      operands: The arguments of `plain` and of each contender. The random ones have gradients.
      plain: The computation in plain JAX. In float32 it is the reference.
      contenders: jaxgemm and its peers, whether or not they are installed.
      flops: Those of its products.
      least_bytes: What any implementation must read and write.
      bare: M, N and K of each dense product in it, to be timed with no elementwise work.
      probe: Stands in for the reference where that costs too much. Given the operands and the results,
        it returns pairs of arrays that should agree.
    """

    operands: Sequence[Operand]
    plain: Function
    contenders: Sequence[Contender]
    flops: int
    least_bytes: int
    bare: Sequence[tuple[int, int, int]] = ()
    probe: Function | None = None

    def arguments(self, gradients: bool) -> list[Operand]:
        """The operands and, for gradients, a cotangent for each result."""
        results = jax.tree.leaves(result_of(self.plain, self.operands)) if gradients else []
        return [*self.operands, *(Operand(x.shape) for x in results)]

    def computation(self, function: Function, gradients: bool) -> Function:
        """`function` as one of `arguments`, which returns its results and then any gradients."""

        def listed(*operands: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(jax.tree.leaves(function(*operands)))

        def differentiated(*arguments: jax.Array) -> tuple[jax.Array, ...]:
            out, pull = jax.vjp(listed, *arguments[: len(self.operands)])
            found = zip(pull(arguments[len(self.operands) :]), self.operands, strict=True)
            return *out, *(d for d, x in found if x.values is None)

        return differentiated if gradients else listed


def result_of(function: Function, operands: Sequence[Operand]) -> Any:
    return jax.eval_shape(function, *(x.struct for x in operands))


def saved_bytes(function: Function, operands: Sequence[Operand]) -> int:
    """What `function` keeps for its backward pass, apart from its own arguments.

    An argument is recognised by its shape and dtype, since Tokamax hands its own back from inside a primitive.
    """
    jaxpr = jax.make_jaxpr(lambda *xs: jax.vjp(function, *xs)[1])(*(x.struct for x in operands)).jaxpr
    residuals: dict[int, Any] = {id(v): v.aval for v in jaxpr.outvars}
    kept = collections.Counter(Operand(x.shape, x.dtype.name) for x in residuals.values())
    return sum(x.nbytes for x in (kept - collections.Counter(Operand(x.shape, x.dtype) for x in operands)).elements())


def traffic(function: Function, operands: Sequence[Operand]) -> int:
    """The bytes of reading each operand once and writing each result once."""
    results = jax.tree.leaves(result_of(function, operands))
    return sum(x.nbytes for x in operands) + sum(x.size * x.dtype.itemsize for x in results)
