"""A product reduced to the facts that decide how to run it."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax import lax

from jaxgemm._core.epilogue import Epilogue, Port

Structure = Literal["dense", "ragged_m", "ragged_k", "grouped"]
Side = Literal["lhs", "rhs"]
Precision = lax.Precision | tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset


class Blocking(NamedTuple):
    """What makes a ragged product a block-sparse one. Its gathered rows come in a `run` for each stored block,
    from an array of `source_rows`.

    The flags say which arrays the caller holds the other way round: the blocks, or the source of the gathered
    rows, with the ragged axis last, and the array with the groups as [other axis, groups, a group's rows].
    """

    run: int
    source_rows: int = 0
    turned_blocks: bool = False
    turned_source: bool = False
    turned_groups: bool = False


@dataclasses.dataclass(frozen=True)
class Problem:
    """One product, with its axes folded to batch, M, N and K.

    | structure | lhs           | rhs                   | out                   |
    |-----------|---------------|-----------------------|-----------------------|
    | dense     | [batch, m, k] | [batch, k, n]         | [batch, m, n]         |
    | ragged_m  | [batch, m, k] | [batch, groups, k, n] | [batch, m, n]         |
    | ragged_k  | [batch, k, m] | [batch, k, n]         | [batch, groups, m, n] |

    `trans_lhs` and `trans_rhs` say that the operand is stored as [k, m] and [n, k]. The ragged
    axis is never the minor one, so `trans_lhs` is false for ragged_m and true for ragged_k.
    An operand that is shared by the whole batch has a batch axis of 1.

    `may_round` marks the gradient of a 16-bit product with a float32 result. It is itself rounded
    to 16 bits, so at default precision its float32 cotangent may be too.

    With an `epilogue`, `out_dtype` is that of the sums which it receives.

    A `gathered` operand's ragged rows are picked from another array as they are loaded. With
    `skips_dead_rows`, whatever reads the output ignores its rows in no group, which may stay unwritten.

    A block-sparse product is a ragged one with a `blocking`. It never copies its gathered rows, since all
    groups pick from the same few. In a ragged K, the rows of lhs are gathered too, from the stored blocks.

    With two `terms` it is the sum of two like products, and `k` counts both, each rounded up to 64.

    A grouped problem stands for its `members`: dense products that differ only in their sizes and batches.
    Its own sizes are their largest.
    """

    structure: Structure
    m: int
    n: int
    k: int
    lhs_dtype: np.dtype
    rhs_dtype: np.dtype
    out_dtype: np.dtype
    batch: int = 1
    groups: int = 1
    trans_lhs: bool = False
    trans_rhs: bool = False
    shared_lhs: bool = False
    shared_rhs: bool = False
    precision: Precision = lax.Precision.DEFAULT
    may_round: bool = False
    epilogue: Epilogue | None = None
    gathered: Side | None = None
    skips_dead_rows: bool = False
    terms: int = 1
    blocking: Blocking | None = None
    members: tuple["Problem", ...] = ()

    @classmethod
    def of_members(cls, members: Sequence["Problem"]) -> "Problem":
        m, n, k, batch = map(max, zip(*((own.m, own.n, own.k, own.batch) for own in members), strict=True))
        return dataclasses.replace(members[0], structure="grouped", m=m, n=n, k=k, batch=batch, members=tuple(members))

    @property
    def products(self) -> tuple["Problem", ...]:
        """Its members, or else itself."""
        return self.members or (self,)

    @property
    def is_ragged(self) -> bool:
        return self.structure in ("ragged_m", "ragged_k")

    @property
    def run(self) -> int | None:
        return self.blocking.run if self.blocking else None

    @property
    def is_sampled(self) -> bool:
        return self.structure == "ragged_m" and self.blocking is not None

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to multiply, so that the result is zeros."""
        return 0 in (self.m, self.n, self.k, self.batch, self.groups)

    @property
    def mean_k(self) -> int:
        """How many terms an output element sums, on average and rounded up."""
        return -(-self.k // self.groups) if self.structure == "ragged_k" else self.k

    @property
    def row_lengths(self) -> tuple[int, int, int]:
        """The minor axes of lhs, rhs and out. A gate and an up projection count apart, unless interleaved."""
        n = self.n if self.epilogue and self.epilogue.packing == "interleaved" else self.out_n
        return self.m if self.trans_lhs else self.k, self.k if self.trans_rhs else n, self.out_n

    @property
    def out_n(self) -> int:
        return self.n // 2 if self.epilogue and self.epilogue.gated else self.n

    @property
    def out_matrices(self) -> int:
        return self.batch * (self.groups if self.structure == "ragged_k" else 1)

    @property
    def out_shape(self) -> tuple[int, ...]:
        groups = (self.groups,) if self.structure == "ragged_k" else ()
        return (self.batch, *groups, self.m, self.n)

    def result_shape(self, port: Port) -> tuple[int, ...]:
        groups, n = self.groups if self.structure == "ragged_k" else 1, self.out_n if port.has_n else 1
        return self.batch, groups, self.m if port.has_m else 1, n * (1 + port.packed)

    def __str__(self) -> str:
        layout = "NT"[self.trans_lhs] + "NT"[self.trans_rhs]
        batch = f" batch={self.batch}" if self.batch != 1 else ""
        groups = f" groups={self.groups}" if self.is_ragged else ""
        dtypes = f"{self.lhs_dtype} x {self.rhs_dtype} -> {self.out_dtype}"
        epilogue = f" {self.epilogue}" if self.epilogue else ""
        gathered = f" gathered {self.gathered}" if self.gathered else ""
        gathered += f" in runs of {self.run}" if self.run else ""
        sizes = f"m={self.m} n={self.n} k={self.k}{f' terms={self.terms}' * (self.terms > 1)}{groups}{batch}"
        sizes = f"members={len(self.members)} up to {sizes}" if self.members else sizes
        return f"{self.structure} {sizes} {layout} {dtypes}{gathered}{epilogue}"
