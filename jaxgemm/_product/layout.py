"""Folds a product with any number of axes into a `Problem`, copying as little as possible."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.epilogue import Port
from jaxgemm._core.gathered import Gathered
from jaxgemm._core.problem import Problem, Side, Structure
from jaxgemm._product.options import Options
from jaxgemm._product.spec import GATE, GROUP, ROW, Labels, Spec, within, without
from jaxgemm._schedules.groups import group_bounds, group_of_rows

# For each axis of a folded array, the labels that merge into it.
Folding = tuple[Labels, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which labels make up batch, M, N and K. `spec` has its operands exchanged if `exchanged`."""

    spec: Spec
    sizes: dict[int, int]
    exchanged: bool
    batch: Labels

    @classmethod
    def choose(cls, spec: Spec, shapes: Sequence[tuple[int, ...]], others: Sequence[Labels] = ()) -> "Layout":
        """`others` labels the operands and results of an epilogue."""
        sizes = spec.sizes(shapes) | {GATE: 2}
        # `rhs` is the operand with the groups, or else the one with the output's minor axis.
        minor = GROUP if GROUP in spec.lhs + spec.rhs else (without(spec.out, (GROUP,)) or (None,))[-1]
        exchanged = minor in spec.lhs and minor not in spec.rhs
        if exchanged:
            spec = dataclasses.replace(spec, lhs=spec.rhs, rhs=spec.lhs)
        required = within(spec.lhs, spec.out)
        required = without(required, (ROW,)) if GROUP in spec.rhs else within(required, spec.rhs)
        if GATE in spec.out:  # N is then nothing but the two projections.
            required += without(spec.out[:-2], spec.lhs)
        # A leading axis that one operand lacks may join M or N, or be a batch that shares it.
        choices = [
            cls(spec, sizes, exchanged, within(spec.out, required + without(spec.out[:count], (ROW, GROUP))))
            for count in range(max(len(spec.out) - 1, 1))
        ]
        usable = [c for c in choices if (bool(c._m), bool(c._n)) == (bool(choices[0]._m), bool(choices[0]._n))]
        return min(usable, key=lambda choice: choice._copied_elements(others))

    def problem(self, dtypes: Sequence[np.dtype], options: Options) -> Problem:
        lhs_dtype, rhs_dtype = self._ordered(dtypes)
        return Problem(
            self._structure,
            m=self._size(self._m),
            n=self._size(self._n),
            k=self._size(self._k),
            lhs_dtype=lhs_dtype,
            rhs_dtype=rhs_dtype,
            out_dtype=options.out_dtype,
            batch=self._size(self.batch),
            groups=self.sizes.get(GROUP, 1),
            trans_lhs=self._trans_lhs,
            trans_rhs=self._trans_rhs,
            shared_lhs=bool(self.batch) and not self._lhs[0],
            shared_rhs=bool(self.batch) and not self._rhs[0],
            precision=options.precision,
            may_round=options.may_round,
            skips_dead_rows=options.skips_dead_rows and self._structure == "ragged_m",
            gathered=self.side(1) if options.blocking else None,
            blocking=options.blocking,
        )

    def side(self, factor: int) -> Side:
        """What the problem calls a factor of the spec that was given."""
        return self._ordered(["lhs", "rhs"])[factor]

    def fold(self, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Lays out lhs, rhs and, if ragged, the bounds, as `Problem` describes."""
        lhs, rhs = self._ordered(operands)
        lhs, rhs = self._fold(lhs, self.spec.lhs, self._lhs), self._fold(rhs, self.spec.rhs, self._rhs)
        if not self.spec.is_ragged:
            return lhs, rhs
        bounds = self.fold_bounds(operands[2])
        if bounds.shape[1] > 1:
            return _merge_row_sets(lhs, rhs, bounds)
        return lhs, rhs, bounds[:, 0]

    def fold_bounds(self, bounds: jax.Array) -> jax.Array:
        """As `[batch, sets of rows, groups + 1]`."""
        row_sets = self._k[:-1] if self._structure == "ragged_k" else ()
        edges = dataclasses.replace(self, sizes=self.sizes | {GROUP: self.sizes[GROUP] + 1})
        return edges._fold(bounds, (*self.spec.bounds, GROUP), (self.batch, row_sets, (GROUP,)))

    def unfold(self, out: jax.Array) -> jax.Array:
        return unfolded(out, self._out, self.spec.out, self.sizes)

    def operand_port(self, labels: Labels, dtype: np.dtype) -> Port:
        batch, groups, m, n = map(bool, self._operand(labels))
        return Port(dtype, batch, groups, m, n, packed=GATE in labels)

    def fold_operand(self, x: jax.Array, labels: Labels) -> jax.Array:
        return self._fold(x, labels, self._operand(labels))

    def result_port(self, labels: Labels, dtype: np.dtype) -> Port:
        _, _, m, n = self._result(labels)
        return Port(dtype, has_m=bool(m or not self._m), has_n=bool(n or not self._n), packed=GATE in labels)

    def unfold_result(self, x: jax.Array, labels: Labels) -> tuple[jax.Array, Labels]:
        """Also returns the axes that it has. Those missing from `labels` are still to be reduced."""
        folding = self._result(labels)
        present = sum(folding, ())
        found = labels if len(labels) == len(present) else present
        return unfolded(x, folding, found, self.sizes), found

    def _operand(self, labels: Labels) -> Folding:
        """Having one of the labels of a folded axis, an array is broadcast to all of them."""
        axes = self.batch, (GROUP,), self._m, without(self._n, (GATE,))
        batch, groups, m, n = (axis if within(axis, labels) else () for axis in axes)
        gate = within(labels, (GATE,))
        return batch, groups, m, n + gate if labels[-1:] == gate else gate + n

    def _result(self, labels: Labels) -> Folding:
        return self.batch, within(self.spec.out, (GROUP,)), *self._operand(labels)[2:]

    @property
    def _structure(self) -> Structure:
        return "ragged_m" if GROUP in self.spec.rhs else "ragged_k" if GROUP in self.spec.out else "dense"

    @property
    def _m(self) -> Labels:
        return without(within(self.spec.out, self.spec.lhs), self.batch)

    @property
    def _n(self) -> Labels:
        return without(within(self.spec.out, self.spec.rhs), self.batch)

    @property
    def _k(self) -> Labels:
        summed = without(self.spec.lhs, self.spec.out)
        return without(summed, (ROW,)) + within(summed, (ROW,))

    @property
    def _trans_lhs(self) -> bool:
        if self.spec.is_ragged:
            return self._structure == "ragged_k"
        return bool(within(self.spec.lhs[-1:], self._m))

    @property
    def _trans_rhs(self) -> bool:
        return self._structure != "ragged_k" and bool(within(self.spec.rhs[-1:], self._k))

    @property
    def _lhs(self) -> Folding:
        matrix = (self._k, self._m) if self._trans_lhs else (self._m, self._k)
        return self._leading(self.spec.lhs) + matrix

    @property
    def _rhs(self) -> Folding:
        matrix = (self._n, self._k) if self._trans_rhs else (self._k, self._n)
        return self._leading(self.spec.rhs) + matrix

    @property
    def _out(self) -> Folding:
        return (*self._leading(self.spec.out), self._m, self._n)

    def _leading(self, labels: Labels) -> Folding:
        batch = self.batch if within(labels, self.batch) else ()
        return (batch, (GROUP,)) if GROUP in labels else (batch,)

    def _copied_elements(self, others: Sequence[Labels]) -> int:
        ones = tuple(x for x, size in self.sizes.items() if size == 1)
        arrays = [(self.spec.lhs, self._lhs), (self.spec.rhs, self._rhs), (self.spec.out, self._out)]
        arrays += [(labels, self._operand(labels)) for labels in others]
        flat = [(without(labels, ones), without(sum(folding, ()), ones)) for labels, folding in arrays]
        return sum(self._size(target) for labels, target in flat if labels != target)

    def _fold(self, x: Any, labels: Labels, folding: Folding) -> Any:
        if isinstance(x, Gathered):  # It is a matrix with its rows first, as every folding has them.
            return dataclasses.replace(x, source=x.source[None])
        return folded(x, labels, folding, self.sizes)

    def _size(self, labels: Labels) -> int:
        return math.prod(self.sizes[x] for x in labels)

    def _ordered(self, pair: Sequence[Any]) -> tuple[Any, Any]:
        return (pair[1], pair[0]) if self.exchanged else (pair[0], pair[1])


def folded(x: jax.Array, labels: Labels, folding: Folding, sizes: dict[int, int]) -> jax.Array:
    """Merges the axes of `x`, and broadcasts it along those that it lacks."""
    target = sum(folding, ())
    x = spread(x, labels, target, [sizes[label] for label in target])
    return x.reshape([math.prod(sizes[label] for label in merged) for merged in folding])


def unfolded(x: jax.Array, folding: Folding, target: Labels, sizes: dict[int, int]) -> jax.Array:
    labels = sum(folding, ())
    return x.reshape([sizes[label] for label in labels]).transpose(list(map(labels.index, target)))


def spread(x: jax.Array, labels: Labels, target: Labels, shape: Sequence[int], sharding: Any = None) -> jax.Array:
    """Broadcasts `x` to an array with the `target` labels."""
    present = within(target, labels)
    x = x.transpose(list(map(labels.index, present)))
    return lax.broadcast_in_dim(x, shape, list(map(target.index, present)), out_sharding=sharding)


def _merge_row_sets(lhs: jax.Array, rhs: jax.Array, bounds: jax.Array) -> Sequence[jax.Array]:
    """Sorts several ragged sets of rows into one, given `bounds [batch, sets, groups + 1]`.

    The gradient of weights that a batch shares needs this. It copies the rows once, where a
    product per set would write all the weights once per set.
    """
    batch, sets, edges = bounds.shape
    rows = lhs.shape[1]
    order = jnp.argsort(group_of_rows(bounds, rows // sets).reshape(batch, rows))
    lhs, rhs = (jnp.take_along_axis(x, order[: len(x), :, None], axis=1) for x in (lhs, rhs))
    return lhs, rhs, group_bounds(jnp.diff(bounds).sum(1), rows, edges - 1)
