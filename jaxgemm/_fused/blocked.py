"""A stage with a block-sparse factor, as a ragged one whose kernel can apply the epilogue."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxgemm._fused.stage import Stage
from jaxgemm._product.blocked import Blocked


class AsRagged(NamedTuple):
    blocked: Blocked
    original: Stage
    stage: Stage

    @classmethod
    def of(cls, stage: Stage, avals: Sequence[Any]) -> "AsRagged | None":
        """None if the product must run bare."""
        blocked = Blocked.of(stage.spec, stage.arrays(avals).product())
        if not all(map(blocked.can_relabel, (*stage.operands, *(result.labels for result in stage.results)))):
            return None
        ragged = dataclasses.replace(
            stage,
            spec=blocked.ragged,
            options=blocked.options(stage.options),
            operands=tuple(map(blocked.relabelled, stage.operands)),
            results=tuple(result._replace(labels=blocked.relabelled(result.labels)) for result in stage.results),
        )
        return cls(blocked, stage, ragged)

    def fold(self, *flat: jax.Array) -> list[Any]:
        arrays = self.original.arrays(flat)
        *factors, bounds = self.blocked.fold(arrays.factors, self.blocked.walk(*arrays.bounds))
        return [*factors, *map(self.blocked.to_groups, arrays.operands, self.original.operands), bounds]

    def unfold(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        return [self.blocked.from_groups(x, own.labels) for x, own in zip(results, self.original.results, strict=True)]
