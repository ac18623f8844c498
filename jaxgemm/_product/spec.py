"""A product written as an einsum, which makes its transposes and batchings relabellings."""

import dataclasses
from collections.abc import Sequence

from jaxgemm._core.integers import cdiv

Labels = tuple[int, ...]
DotDimensions = tuple[tuple[Labels, Labels], tuple[Labels, Labels]]

# The special labels. Every other one is a non-negative number.
ROW = -1  # The ragged axis. Two of the three arrays have it.
GROUP = -2  # The third has this instead, and each row meets only its own group.
GATE = -3  # Next to the last axis or after it, and of length 2: an epilogue sees both elements at once.
# A block-sparse array has `BLOCKS`: its stored blocks, and their rows and columns. Each of the other two
# arrays has one of the axes of its `MATRIX`. The `PATTERN` has the block rows' bounds, then the blocks' columns.
BLOCK, PATTERN = -4, -9
BLOCKS, MATRIX = (BLOCK, -5, -6), (-7, -8)

_SPELLINGS = dict(zip((ROW, GROUP, GATE, *BLOCKS, *MATRIX), "RG2BIJMK", strict=True))


@dataclasses.dataclass(frozen=True)
class Spec:
    """One label per axis of each array. Labels that are missing from `out` are summed over.

    `bounds` labels the leading axes of a ragged product's group bounds. Both arrays that have
    `ROW` have these labels too. For a block-sparse product it labels those of the pattern, which the
    blocks have too, and `sparse` is the shape of the matrix and then of a block.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    bounds: Labels = ()
    sparse: tuple[int, ...] = ()

    @classmethod
    def of_dot(cls, lhs_rank: int, rhs_rank: int, dimensions: DotDimensions) -> "Spec":
        """The product that `lax.dot_general` computes. Each axis of `lhs` is its own label."""
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimensions
        partner = dict(zip(rhs_summed + rhs_batch, lhs_summed + lhs_batch, strict=True))
        lhs = tuple(range(lhs_rank))
        rhs = tuple(partner.get(axis, lhs_rank + axis) for axis in range(rhs_rank))
        return cls(lhs, rhs, lhs_batch + without(lhs, rhs) + without(rhs, lhs))

    @property
    def is_ragged(self) -> bool:
        return ROW in self.lhs + self.rhs

    @property
    def indices(self) -> list[Labels]:
        """The labels of the bounds or the pattern, unless it is dense."""
        if self.sparse:
            return [(*self.bounds, PATTERN)]
        return [(*self.bounds, GROUP)] * bool(within(self.lhs + self.rhs + self.out, (ROW, GROUP)))

    @property
    def operands(self) -> tuple[Labels, ...]:
        return self.lhs, self.rhs, *self.indices

    @property
    def dot_dimensions(self) -> DotDimensions:
        """The dimension numbers of a dense product, whose result may still need a transpose."""

        def axes(labels: Labels) -> tuple[Labels, Labels]:
            return tuple(map(self.lhs.index, labels)), tuple(map(self.rhs.index, labels))

        paired = within(self.lhs, self.rhs)
        return axes(without(paired, self.out)), axes(within(self.out, paired))

    @property
    def unused_label(self) -> int:
        return max(self.lhs + self.rhs + self.out + (0,)) + 1

    def renamed(self, names: dict[int, int]) -> "Spec":
        lhs, rhs, out, bounds = (tuple(names.get(x, x) for x in labels) for labels in dataclasses.astuple(self)[:4])
        return Spec(lhs, rhs, out, bounds, self.sparse)

    def sizes(self, shapes: Sequence[tuple[int, ...]], labels: Sequence[Labels] | None = None) -> dict[int, int]:
        """Each label's length, given the shapes of the `operands`, or of arrays with other labels that end alike."""
        pairs = zip(labels or self.operands, shapes, strict=True)
        sizes = {label: size for own, shape in pairs for label, size in zip(own, shape, strict=True)}
        sizes |= dict(zip(MATRIX + BLOCKS[1:], self.sparse, strict=False))
        if PATTERN in sizes:
            sizes[BLOCK] = sizes[PATTERN] - 1 - cdiv(sizes[MATRIX[0]], sizes[BLOCKS[1]])
        return sizes | {GROUP: sizes[GROUP] - 1} if GROUP in sizes else sizes  # The bounds have one more.

    def __repr__(self) -> str:
        def spell(labels: Labels) -> str:
            return "".join(_SPELLINGS.get(x, chr(ord("a") + x)) for x in labels)

        return f"{spell(self.lhs)},{spell(self.rhs)}->{spell(self.out)}"


def within(labels: Labels, others: Labels) -> Labels:
    return tuple(x for x in labels if x in others)


def without(labels: Labels, others: Labels) -> Labels:
    return tuple(x for x in labels if x not in others)
