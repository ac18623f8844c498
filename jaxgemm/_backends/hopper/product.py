"""Runs a problem on the Hopper kernel, with the XLA steps that some problems need around it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._backends.hopper import copies, rescale, tables
from jaxgemm._backends.hopper.geometry import Geometry, kernel_ports, needs_rescaling
from jaxgemm._backends.hopper.launch import launch, launch_alone
from jaxgemm._core.config import Config
from jaxgemm._core.epilogue import Port
from jaxgemm._core.gathered import Gathered, source_of
from jaxgemm._core.problem import Problem
from jaxgemm._core.sequences import grouped
from jaxgemm._schedules import schedule_for


def run(
    problem: Problem,
    config: Config,
    factors: Sequence[Any],
    bounds: Sequence[jax.Array],
    operands: Sequence[jax.Array],
    *,
    cores: int,
    interpret: Any = None,
) -> list[jax.Array]:
    """Computes the product, or each result of its epilogue, from arrays laid out as `Problem` describes.

    `factors` are each term's lhs and rhs, of which a gate that is not packed has two. An epilogue alone
    has none. One is `Gathered` if the problem says so. `bounds` has one array if the problem is ragged.
    """
    if needs_rescaling(problem):
        half, wide, factors = np.dtype(jnp.float16), int(problem.rhs_dtype == jnp.float32), list(factors)
        factors[wide], exponents = rescale.into_float16(problem, factors[wide], *bounds)
        scaled = dataclasses.replace(problem, lhs_dtype=half, rhs_dtype=half, out_dtype=np.dtype(jnp.float32))
        (out,) = run(scaled, config, factors, bounds, [], cores=cores, interpret=interpret)
        return [jnp.ldexp(out, exponents).astype(problem.out_dtype)]

    with jax.enable_x64(False):
        staged, tokens = problem, next((x.tokens for x in factors if isinstance(x, Gathered)), None)
        if factors := list(map(source_of, factors)):
            lhs, rhs = list[jax.Array](), list[jax.Array]()
            for term in grouped(factors, [len(factors) // problem.terms] * problem.terms):
                staged, own_lhs, own_rhs, bounds = copies.factors(problem, term[0], term[1:], bounds)
                lhs, rhs = [*lhs, own_lhs], [*rhs, *own_rhs]
        schedule, geometry = schedule_for(staged, config), Geometry(staged, config)
        ports = problem.epilogue.operands if problem.epilogue else ()
        operands = [x for port, whole in zip(ports, operands, strict=True) for x in _operand(geometry, port, whole)]
        table = (schedule.table if interpret else functools.partial(tables.table, schedule))(next(iter(bounds), None))
        if factors:
            outputs = iter(launch(schedule, lhs, rhs, tokens, operands, table, cores=cores, interpret=interpret))
        else:
            outputs = iter(launch_alone(schedule, operands, table, interpret=interpret))
    if problem.epilogue:
        return [
            _result(geometry, port, [next(outputs) for _ in kernel_ports(problem, port)])
            for port in problem.epilogue.results
        ]
    parts = next(outputs).reshape(*problem.out_shape[:-2], config.split_k, problem.m, problem.n)
    return [(parts.sum(-3) if config.split_k > 1 else parts.squeeze(-3)).astype(problem.out_dtype)]


def _operand(geometry: Geometry, port: Port, x: jax.Array) -> list[jax.Array]:
    """Turns `[batch, groups, m, n]` into what the kernel reads, for each of `kernel_ports`."""
    own, *other = kernel_ports(geometry.problem, port)
    stack, m, n = x.shape[0] * x.shape[1], x.shape[2], x.shape[3] // (1 + port.packed)
    is_interleaved = geometry.epilogue.packing == "interleaved"
    x = x.astype(own.dtype).reshape(stack, m, *((n,) if not port.packed else (n, 2) if is_interleaved else (2, n)))
    arrays = list(jnp.unstack(x, axis=3 if is_interleaved else 2)) if other else [x]
    if not port.is_matrix:
        return [x.reshape(stack, m * n) for x in arrays]
    if geometry.is_in_words(own):
        arrays = [lax.bitcast_convert_type(x, jnp.uint32)]
    return list(map(copies.with_aligned_rows, arrays))


def _result(geometry: Geometry, port: Port, arrays: Sequence[jax.Array]) -> jax.Array:
    x = arrays[0]
    if len(arrays) == 2:
        x = jnp.stack(arrays, -1 if geometry.epilogue.packing == "interleaved" else -2)
    elif geometry.is_in_words(port):
        x = lax.bitcast_convert_type(x, port.dtype)
    return x.reshape(geometry.problem.result_shape(port)).astype(port.dtype)
