"""How the kernel reads a problem's factors, whatever the config: in which dtype, and by which kind of copy."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.problem import Problem, Side, Structure

SLAB = 64  # Rows of one wgmma instruction.
PANEL_BYTES = 128  # Width of the swizzle, and so of every TMA copy.
TMA_ALIGNMENT = 16  # TMA needs every row of an array to start on a multiple of these bytes.
LEAST_TF32_RUN = 8  # Padded to a step, it is four times as long.
BF16, F16, F32 = np.dtype(jnp.bfloat16), np.dtype(jnp.float16), np.dtype(jnp.float32)
ALGORITHMS = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: BF16,
    lax.DotAlgorithmPreset.F16_F16_F32: F16,
    lax.DotAlgorithmPreset.TF32_TF32_F32: F32,
}


def operand_dtype(problem: Problem) -> np.dtype:
    """The type that the tensor cores multiply in. They read float32 as tf32."""
    p = problem
    if p.precision in ALGORITHMS:
        return ALGORITHMS[p.precision]
    dtypes = {p.lhs_dtype, p.rhs_dtype} - ({F32} if p.may_round and p.precision == lax.Precision.DEFAULT else set())
    return dtypes.pop() if len(dtypes) == 1 else F32


def is_tf32(problem: Problem) -> bool:
    return operand_dtype(problem) == F32


def needs_rescaling(problem: Problem) -> bool:
    """Whether a float32 cotangent must be brought into float16's range."""
    return operand_dtype(problem) == F16 and problem.lhs_dtype != problem.rhs_dtype


def block_k(problem: Problem) -> int:
    return PANEL_BYTES // operand_dtype(problem).itemsize


def run_step(problem: Problem) -> int:
    """The gathered rows that one TMA copy takes."""
    return block_k(problem) if problem.structure == "ragged_k" else SLAB


def in_runs(problem: Problem) -> bool:
    """Whether gathered rows come in runs that are long enough for TMA. Otherwise threads copy them."""
    return problem.run is not None and (problem.run % run_step(problem) == 0 or pads_runs(problem))


def pads_runs(problem: Problem) -> bool:
    """Threads cannot gather along a minor K, which tf32 needs. So XLA fills each run up to whole steps with zeros."""
    run = problem.run or 0
    return (
        is_tf32(problem) and problem.structure == "ragged_k" and run >= LEAST_TF32_RUN and run % block_k(problem) != 0
    )


def masks_k(problem: Problem) -> bool:
    """Whether a tile may end inside a step, and not at the end of the array. In tf32, groups are padded instead."""
    return problem.structure == "ragged_k" and not (is_tf32(problem) or in_runs(problem))


def has_groups_inside(problem: Problem, structure: Structure) -> bool:
    """Whether the stack of matrices that has the groups in `structure` is laid out [major, stack, minor]."""
    return problem.structure == structure and problem.blocking is not None and problem.blocking.turned_groups


def picks_rows(problem: Problem) -> bool:
    return bool(problem.gathered) and not in_runs(problem)


def is_addressable(width: int, dtype: np.dtype) -> bool:
    """Whether TMA can read or write an array with rows of this many elements."""
    return width * dtype.itemsize % TMA_ALIGNMENT == 0


def is_k_minor(problem: Problem, side: Side) -> bool:
    return not problem.trans_lhs if side == "lhs" else problem.trans_rhs


def is_copied(problem: Problem, side: Side) -> bool:
    """Whether XLA must convert, align or transpose a factor for the kernel."""
    p, dtype = problem, operand_dtype(problem)
    own, width = (p.lhs_dtype, p.row_lengths[0]) if side == "lhs" else (p.rhs_dtype, p.row_lengths[1])
    return own != dtype or not is_addressable(width, dtype) or (is_tf32(p) and not is_k_minor(p, side))


def is_packed(member: Problem, side: Side) -> bool:
    """Whether that copy is so small that it had better be made along with other members'."""
    return is_copied(member, side) and member.batch * member.k * (member.m if side == "lhs" else member.n) <= 1 << 20
