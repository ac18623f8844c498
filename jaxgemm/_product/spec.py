"""A product written as an einsum, which makes its transposes and batchings relabellings."""

import dataclasses
from collections.abc import Sequence

Labels = tuple[int, ...]
DotDimensions = tuple[tuple[Labels, Labels], tuple[Labels, Labels]]

# The three special labels. Every other one is a non-negative number.
ROW = -1  # The ragged axis. Two of the three arrays have it.
GROUP = -2  # The third has this instead, and each row meets only its own group.
GATE = -3  # Next to the last axis or after it, and of length 2: an epilogue sees both elements at once.


@dataclasses.dataclass(frozen=True)
class Spec:
    """One label per axis of each array. Labels that are missing from `out` are summed over.

    `bounds` labels the leading axes of a ragged product's group bounds. Both arrays that have
    `ROW` have these labels too.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    bounds: Labels = ()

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
    def operands(self) -> tuple[Labels, ...]:
        """The labels of lhs, rhs and, if ragged, the bounds."""
        return (self.lhs, self.rhs, (*self.bounds, GROUP)) if self.is_ragged else (self.lhs, self.rhs)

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
        return Spec(*(tuple(names.get(x, x) for x in labels) for labels in dataclasses.astuple(self)))

    def sizes(self, shapes: Sequence[tuple[int, ...]]) -> dict[int, int]:
        """Each label's length, given the shapes of lhs, rhs and, if ragged, the bounds."""
        sizes = dict(zip(self.lhs + self.rhs, shapes[0] + shapes[1], strict=True))
        return sizes | {GROUP: shapes[2][-1] - 1} if self.is_ragged else sizes

    def __repr__(self) -> str:
        def spell(labels: Labels) -> str:
            return "".join({ROW: "R", GROUP: "G", GATE: "2"}.get(x, chr(ord("a") + x)) for x in labels)

        return f"{spell(self.lhs)},{spell(self.rhs)}->{spell(self.out)}"


def within(labels: Labels, others: Labels) -> Labels:
    return tuple(x for x in labels if x in others)


def without(labels: Labels, others: Labels) -> Labels:
    return tuple(x for x in labels if x not in others)
