"""Runs a problem on the Hopper kernel, with the XLA steps that some problems need around it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._backends.hopper import blocks, copies, packs, rescale, tables
from jaxgemm._backends.hopper.geometry import Geometry, kernel_ports
from jaxgemm._backends.hopper.launch import Factors, launch, launch_alone
from jaxgemm._backends.hopper.traits import needs_rescaling, pads_runs
from jaxgemm._core.config import Config
from jaxgemm._core.epilogue import Port
from jaxgemm._core.gathered import Gathered, source_of
from jaxgemm._core.problem import Problem
from jaxgemm._core.sequences import evenly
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
    has none. They are `Gathered` where the problem says so. `bounds` has one array if the problem is ragged.
    A grouped problem has the factors, operands and results of one member after another.
    """
    if needs_rescaling(problem):
        half, wide, factors = np.dtype(jnp.float16), int(problem.rhs_dtype == jnp.float32), list(factors)
        factors[wide], exponents = rescale.into_float16(problem, factors[wide], *bounds)
        scaled = dataclasses.replace(problem, lhs_dtype=half, rhs_dtype=half, out_dtype=np.dtype(jnp.float32))
        (out,) = run(scaled, config, factors, bounds, [], cores=cores, interpret=interpret)
        return [jnp.ldexp(out, exponents).astype(problem.out_dtype)]

    with jax.enable_x64(False):
        staged, arrays, bounds = _staged(problem, factors, bounds)
        schedule, geometries = schedule_for(staged, config), [Geometry(own, config) for own in staged.products]
        ports = [(g, port) for g in geometries if g.problem.epilogue for port in g.problem.epilogue.operands]
        operands = [x for own, whole in zip(ports, operands, strict=True) for x in _operand(*own, whole)]
        table = (schedule.table if interpret else functools.partial(tables.table, schedule))(next(iter(bounds), None))
        if factors:
            outputs = iter(launch(schedule, arrays, operands, table, cores=cores, interpret=interpret))
        else:
            outputs = iter(launch_alone(schedule, operands, table, interpret=interpret))
    return [x for geometry in geometries for x in _results(geometry, outputs)]


def _staged(
    problem: Problem, factors: Sequence[Any], bounds: Sequence[jax.Array]
) -> tuple[Problem, Factors, Sequence[jax.Array]]:
    """The problem, its factors and its bounds as the kernel sees them."""
    tokens = next((x.tokens[None] for x in factors if isinstance(x, Gathered)), None)
    if not factors:
        return problem, Factors([], []), bounds
    if problem.members:
        lhs, lhs_places = packs.packed(problem.members, "lhs", factors[0::2])
        rhs, rhs_places = packs.packed(problem.members, "rhs", factors[1::2])
        staged = Problem.of_members(list(map(copies.as_read, problem.members)))
        return staged, Factors(lhs, rhs, places=(lhs_places, rhs_places)), bounds
    if pads_runs(problem):
        problem, factors, bounds = blocks.with_padded_runs(problem, factors, *bounds)
    if problem.blocking:
        problem, factors, tokens = blocks.as_held(problem, *factors)
    terms = [copies.factors(problem, x, ws, bounds) for x, *ws in evenly(list(map(source_of, factors)), problem.terms)]
    (staged, _, _, bounds), places = terms[0], list(map(packs.Place, range(problem.terms)))
    lhs, rhs = [term[1] for term in terms], [w for term in terms for w in term[2]]
    return staged, Factors(lhs, rhs, tokens, (places, places)), bounds


def _results(geometry: Geometry, outputs: Iterator[jax.Array]) -> list[jax.Array]:
    """Takes as many of the kernel's outputs as one product has."""
    p, parts = geometry.problem, geometry.config.split_k
    if p.epilogue:
        return [_result(geometry, port, [next(outputs) for _ in kernel_ports(p, port)]) for port in p.epilogue.results]
    sums = _upright(geometry, next(outputs)).reshape(*p.out_shape[:-2], parts, p.m, p.n)
    return [(sums.sum(-3) if parts > 1 else sums.squeeze(-3)).astype(p.out_dtype)]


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
    return [copies.with_aligned_rows(x.transpose(2, 0, 1) if geometry.turns_output else x) for x in arrays]


def _upright(geometry: Geometry, x: jax.Array) -> jax.Array:
    return x.transpose(1, 2, 0) if geometry.turns_output else x


def _result(geometry: Geometry, port: Port, arrays: Sequence[jax.Array]) -> jax.Array:
    x = _upright(geometry, arrays[0]) if port.is_matrix else arrays[0]
    if len(arrays) == 2:
        x = jnp.stack(arrays, -1 if geometry.epilogue.packing == "interleaved" else -2)
    elif geometry.is_in_words(port):
        x = lax.bitcast_convert_type(x, port.dtype)
    return x.reshape(geometry.problem.result_shape(port)).astype(port.dtype)
