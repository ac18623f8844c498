"""Copies the small operands of a grouped problem together, where a copy of each would take a launch of its own."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jaxgemm._backends.hopper import copies
from jaxgemm._backends.hopper.traits import SLAB, is_k_minor, is_packed, operand_dtype
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Problem, Side

_LEAST_DEPTH = 512


class Place(NamedTuple):
    """Where a member's matrices are. In a pack they lie side by side along M or N, from `start` and `stride` apart."""

    array: int
    start: int = 0
    stride: int | None = None


def packed(members: Sequence[Problem], side: Side, stacks: Sequence[jax.Array]) -> tuple[list[jax.Array], list[Place]]:
    """The arrays that the kernel reads for one side, and each member's place in them."""
    k_minor, dtype = is_k_minor(members[0], side), operand_dtype(members[0])
    packs = collections.defaultdict[tuple[bool, int], list[int]](list)
    for i, p in enumerate(members):  # A pack is as deep as its largest K, so it takes those of about one size.
        packs[(True, (max(p.k, _LEAST_DEPTH) - 1).bit_length()) if is_packed(p, side) else (False, i)].append(i)

    arrays, places = list[jax.Array](), dict[int, Place]()
    for indices in packs.values():
        if len(indices) == 1:
            x, places[indices[0]] = stacks[indices[0]], Place(len(arrays))
        else:
            pieces, start, depth = list[jax.Array](), 0, SLAB * cdiv(max(members[i].k for i in indices), SLAB)
            for i in indices:
                piece = _side_by_side(stacks[i].astype(dtype), depth, k_minor)
                length = piece.size // depth
                pieces, places[i] = [*pieces, piece], Place(len(arrays), start, length // len(stacks[i]))
                start += length
            # Left to choose this array's layout, XLA would transpose each piece.
            x = with_layout_constraint(jnp.concatenate(pieces, axis=0 if k_minor else 1), Layout((0, 1)))[None]
        arrays.append(copies.readable(x, dtype, k_minor=k_minor))
    return arrays, [places[i] for i in range(len(members))]


def _side_by_side(stack: jax.Array, depth: int, k_minor: bool) -> jax.Array:
    """A tile may reach into the next matrix, but only for results that are not stored."""
    _, rows, cols = stack.shape
    if k_minor:
        return jnp.pad(stack, ((0, 0), (0, 0), (0, depth - cols))).reshape(-1, depth)
    return jnp.pad(stack, ((0, 0), (0, depth - rows), (0, -cols % SLAB))).swapaxes(0, 1).reshape(depth, -1)
