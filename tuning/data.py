"""A case's random operands, and the check of a contender's results against them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tuning.cases import Case
from tuning.compiler import Compiler, Pending
from tuning.workload import Operand, result_of

# Rounding to bfloat16 gives about 0.01 at worst. One missing K step of 64 in 65536 gives 0.1.
MAX_ERROR = 0.03

Arrays = Sequence[jax.Array]


def arguments(case: Case) -> list[Operand]:
    return case.workload.arguments(case.gradients)


def generator(case: Case, compiler: Compiler) -> Callable[[], Arrays]:
    """Makes normal values. Zeros would draw less power, and so run at a higher clock."""
    operands = arguments(case)
    draws = {seed: _draw(x, compiler) for seed, x in enumerate(operands) if x.values is None}

    def make(seed: int, x: Operand) -> jax.Array:
        if x.values is not None:
            return jax.device_put(np.array(x.values, x.dtype).reshape(x.shape))
        return draws[seed].result().compiled(seed, x.scale, x.mean)

    return lambda: jax.block_until_ready([make(seed, x) for seed, x in enumerate(operands)])


def _draw(x: Operand, compiler: Compiler) -> Pending:
    """One program serves every operand of a shape."""

    def draw(seed: jax.Array, scale: jax.Array, mean: jax.Array) -> jax.Array:
        return (jax.random.normal(jax.random.key(seed, impl="rbg"), x.shape, x.drawn_in) * scale + mean).astype(x.dtype)

    return compiler.submit((x.shape, x.dtype, x.drawn_in), draw, (0, 1.0, 0.0), timed=False)


def checker(case: Case, compiler: Compiler) -> Pending:
    """A program from a case's arguments and a contender's results to their largest error."""
    workload, operands = case.workload, arguments(case)
    reference = workload.computation(workload.plain, case.gradients)

    def error(inputs: Arrays, results: Arrays) -> jax.Array:
        inputs, results = ([x if x.dtype == "int32" else x.astype("float32") for x in xs] for xs in (inputs, results))
        if workload.probe:
            pairs = workload.probe(inputs, results)
        else:
            out, *gradients = zip(results, reference(*inputs), strict=True)
            # A bias's gradient counts as one row. XLA may sum it in bfloat16, which leaves single elements 4% off.
            pairs = [out, *(jnp.atleast_2d(*pair) for pair in gradients)]
        return jnp.stack([_worst_row(got, want) for got, want in pairs]).max()

    structs = [x.struct for x in operands], list(result_of(reference, operands))
    return compiler.submit((case, "check"), error, structs, timed=False)


def _worst_row(got: jax.Array, want: jax.Array) -> jax.Array:
    """The largest error of a row, relative to that row or to a typical one, whichever is larger.

    Each element of a vector counts as a row.
    """
    wrong, size = ((x**2).sum(-1) if x.ndim > 1 else x**2 for x in (got - want, want))
    typical = size.sum() / jnp.maximum(jnp.count_nonzero(size), 1)  # The gradient of an empty group is zero.
    return jnp.sqrt(jnp.where(wrong == 0, 0, wrong / jnp.maximum(size, typical)).max())
