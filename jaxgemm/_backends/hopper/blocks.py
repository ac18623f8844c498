"""Lets the kernel read a block-sparse product's arrays where they are, if TMA can.

They arrive transposed into the layout of a ragged product. Transposing them back cancels that copy.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgemm._backends.hopper.traits import TMA_ALIGNMENT, in_runs, is_tf32, run_step
from jaxgemm._core.gathered import Gathered
from jaxgemm._core.integers import cdiv, div
from jaxgemm._core.problem import Problem


def with_padded_runs(
    p: Problem, factors: Sequence[Gathered], bounds: jax.Array
) -> tuple[Problem, Any, list[jax.Array]]:
    """See `pads_runs`."""
    assert p.blocking
    run, whole = p.blocking.run, cdiv(p.blocking.run, run_step(p)) * run_step(p)

    def padded(x: Gathered) -> Gathered:
        (_, rows, width), firsts = x.source.shape, x.tokens[::run, None]
        source = jnp.pad(x.source, ((0, 0), (0, -rows % run), (0, 0))).reshape(-1, run, width)
        tokens = jnp.where(firsts < 0, -1, div(firsts, run) * whole + jnp.arange(whole, dtype=jnp.int32))
        return Gathered(jnp.pad(source, ((0, 0), (0, whole - run), (0, 0))).reshape(1, -1, width), tokens.ravel(), None)

    p = dataclasses.replace(p, k=p.k // run * whole, blocking=p.blocking._replace(run=whole))
    return p, list(map(padded, factors)), [div(bounds, run) * whole]


def as_held(p: Problem, lhs: Gathered, rhs: Any) -> tuple[Problem, list[jax.Array], jax.Array]:
    """The problem with the layouts that the kernel uses, its factors, and the tokens as `launch` takes them."""
    assert p.blocking
    held, gathered = p.blocking, [x for x in (lhs, rhs) if isinstance(x, Gathered)]
    tokens = jnp.stack([x.tokens[:: run_step(p)] for x in gathered]) if in_runs(p) else gathered[-1].tokens[None]
    turns_source = held.turned_source and in_runs(p)

    if p.structure == "ragged_m":
        turns_groups = held.turned_groups and p.n % TMA_ALIGNMENT == 0 and not is_tf32(p)
        factors = [lhs.source.mT if turns_source else lhs.source, rhs[0].transpose(2, 0, 1) if turns_groups else rhs]
        trans_lhs, trans_rhs = turns_source, not turns_groups
    else:
        turns_groups = held.turned_groups and p.m % TMA_ALIGNMENT == 0
        turns_blocks, runs = held.turned_blocks and in_runs(p), lhs.source.reshape(-1, held.run, p.m)
        blocks = runs.mT if turns_blocks else runs if in_runs(p) else _copied(runs, lhs.tokens[:: held.run])
        factors = [blocks, rhs.source.mT if turns_source else rhs.source]
        trans_lhs, trans_rhs = not turns_blocks, turns_source
    held = held._replace(turned_groups=turns_groups)
    return dataclasses.replace(p, trans_lhs=trans_lhs, trans_rhs=trans_rhs, blocking=held), factors, tokens


def _copied(runs: jax.Array, firsts: jax.Array) -> jax.Array:
    """Runs too short for TMA, one after another."""
    index = jnp.where(firsts < 0, len(runs), div(firsts, runs.shape[1]))
    return runs.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False).reshape(1, -1, runs.shape[2])
