"""Runs a problem on the Hopper kernel, with the XLA steps that some problems need around it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._backends.hopper import kernel, rescale
from jaxgemm._backends.hopper.limits import PANEL_BYTES, is_addressable, operand_dtype
from jaxgemm._backends.hopper.output import Epilogue
from jaxgemm._core.config import Config
from jaxgemm._core.problem import Problem
from jaxgemm._schedules import schedule_for
from jaxgemm._schedules.groups import group_of_rows


def run(
    problem: Problem,
    config: Config,
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array | None = None,
    *,
    cores: int,
    epilogue: Epilogue | None = None,
    interpret: Any = None,
) -> jax.Array:
    """Computes `epilogue(lhs @ rhs)` on operands laid out as `Problem` describes.

    The epilogue is an elementwise function of the f32 sums.
    """
    dtype, split = operand_dtype(problem), config.split_k > 1
    if dtype == jnp.float16 and lhs.dtype != rhs.dtype:
        wide = int(rhs.dtype != dtype)
        operands = [lhs, rhs]
        operands[wide], exponents = rescale.into_float16(problem, operands[wide], bounds)
        scaled = dataclasses.replace(problem, lhs_dtype=dtype, rhs_dtype=dtype, out_dtype=np.dtype(jnp.float32))
        out = run(scaled, config, operands[0], operands[1], bounds, cores=cores, interpret=interpret)
        return _finish(problem, jnp.ldexp(out, exponents), bounds, epilogue)

    with jax.enable_x64(False):
        schedule = schedule_for(problem, config)
        out = kernel.launch(
            schedule,
            _as_stack(problem, lhs),
            _as_stack(problem, rhs),
            schedule.table(bounds),
            cores=cores,
            epilogue=None if split else epilogue,
            interpret=interpret,
        )
    if not split:
        return out.reshape(problem.out_shape)
    parts = out.reshape(*problem.out_shape[:-2], config.split_k, problem.m, problem.n)
    return _finish(problem, parts.sum(-3), bounds, epilogue)


def _finish(problem: Problem, sums: jax.Array, bounds: jax.Array | None, epilogue: Epilogue | None) -> jax.Array:
    """Does on whole arrays what the kernel does to a tile that is complete."""
    if epilogue is not None:
        sums = epilogue(sums)
        if bounds is not None and problem.structure == "ragged_m":
            sums = jnp.where((group_of_rows(bounds, problem.m) < problem.groups)[..., None], sums, 0)
    return sums.astype(problem.out_dtype)


def _as_stack(problem: Problem, x: jax.Array) -> jax.Array:
    """Flattens to 3 axes, and pads with zeros what TMA cannot address."""
    x = x.reshape(-1, *x.shape[-2:]).astype(operand_dtype(problem))
    _, rows, width = x.shape
    # Mosaic drops an axis of length 1 from a one-row copy, and so would read that row for the
    # pieces of a partial step that lie past the end.
    more_rows = int(rows == 1 and problem.structure == "ragged_k")
    # A copy that is made anyway may as well align the rows to whole cache lines.
    more_columns = 0 if is_addressable(width, x.dtype) else -width % (PANEL_BYTES // x.dtype.itemsize)
    return jnp.pad(x, ((0, 0), (0, more_rows), (0, more_columns)))
