"""Labels the axes of `a @ b`, where either operand may be block-sparse."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._ops import arguments
from jaxgemm._ops.block_sparse import BlockSparse
from jaxgemm._product.spec import BLOCKS, MATRIX, Labels, Spec, within


def checked(a: Any, b: Any) -> list[Any]:
    if isinstance(a, BlockSparse) and isinstance(b, BlockSparse):
        raise TypeError("only one of a and b may be a BlockSparse, got two")
    return [x if isinstance(x, BlockSparse) else arguments.as_array(name, x) for name, x in (("a", a), ("b", b))]


class Factors(NamedTuple):
    spec: Spec
    arrays: Sequence[jax.Array]  # Without the batch axes that broadcast.
    pattern: Sequence[jax.Array] = ()  # One array if the product is block-sparse.

    @classmethod
    def of(cls, a: Any, b: Any, trans_a: bool, trans_b: bool, trans_out: bool = False) -> "Factors":
        operands = [x if isinstance(x, BlockSparse) else jnp.asarray(x) for x in (a, b)]
        shapes = [x.blocks.shape[:-3] + x.shape if isinstance(x, BlockSparse) else x.shape for x in operands]
        spec, shared = _labelled(shapes[0], shapes[1], trans_a, trans_b, trans_out)
        arrays, pattern = [], []
        for side, x, axes in zip(("lhs", "rhs"), operands, shared, strict=True):
            if isinstance(x, BlockSparse):
                own = x.safe_pattern()
                pattern = [lax.squeeze(own, axes if own.ndim > 1 else ())]
                spec, x = _with_blocks(spec, side, x, pattern[0].ndim - 1), x.blocks
            arrays.append(lax.squeeze(x, axes))
        return cls(spec, arrays, pattern)

    def sampled(self, pattern: BlockSparse, stack: tuple[int, ...]) -> "Factors":
        """The same with a block-sparse result. `stack` is empty if all its matrices share the pattern."""
        own = pattern.safe_pattern()
        spec = _with_blocks(self.spec, "out", pattern, len(stack))
        return Factors(spec, self.arrays, [jnp.broadcast_to(own, stack + own.shape[-1:])])


def _labelled(
    a: tuple[int, ...], b: tuple[int, ...], trans_a: bool, trans_b: bool, trans_out: bool
) -> tuple[Spec, list[list[int]]]:
    """Given two shapes. Also returns each one's batch axes that broadcast, which get no label."""
    if not (a and b):
        raise ValueError(f"a and b must have at least one axis, got shapes {a} and {b}")
    batch_rank = max(len(a), len(b), 2) - 2
    m, n, k = range(batch_rank, batch_rank + 3)

    def label(shape: Sequence[int], matrix: Labels) -> Labels:
        return (*range(batch_rank), *matrix)[-len(shape) :] if len(shape) > 1 else (k,)

    a_labels, b_labels = label(a, (k, m) if trans_a else (m, k)), label(b, (n, k) if trans_b else (k, n))
    a_sizes, b_sizes = dict(zip(a_labels, a, strict=True)), dict(zip(b_labels, b, strict=True))
    came = f"a of shape {a} (trans_a={trans_a}) and b of shape {b} (trans_b={trans_b})"
    if a_sizes[k] != b_sizes[k]:
        raise ValueError(f"a and b must have the same K, got {a_sizes[k]} and {b_sizes[k]} from {came}")
    for axis in range(batch_rank):
        if axis in a_sizes and axis in b_sizes and a_sizes[axis] != b_sizes[axis]:
            if 1 not in (a_sizes[axis], b_sizes[axis]):
                raise ValueError(f"the batch axes of a and b must broadcast, got {came}")
            del (a_sizes if a_sizes[axis] == 1 else b_sizes)[axis]  # The batch shares this operand.

    out = within((*range(batch_rank), *((n, m) if trans_out else (m, n))), (*a_sizes, *b_sizes))
    pairs = (a_labels, a_sizes), (b_labels, b_sizes)
    shared = [[axis for axis, name in enumerate(labels) if name not in kept] for labels, kept in pairs]
    return Spec(tuple(a_sizes), tuple(b_sizes), out), shared


def _with_blocks(spec: Spec, side: str, matrix: BlockSparse, pattern_rank: int) -> Spec:
    """Makes one array of a dense product block-sparse. The pattern has that many of its leading axes."""
    labels = getattr(spec, side)
    spec = spec.renamed(dict(zip(labels[-2:], MATRIX, strict=True)))
    stored: dict[str, Any] = {side: labels[:-2] + BLOCKS}
    return dataclasses.replace(spec, **stored, bounds=labels[:pattern_rank], sparse=matrix.shape + matrix.block_shape)
