"""Products of operands whose types say how they are spread over a mesh.

On explicit mesh axes the primitive is bound on whole arrays, and becomes a `shard_map` only when
it is lowered. JAX cannot batch or transpose every `shard_map` that it can lower.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._product.spec import GROUP, ROW, Labels, Spec, within, without


def vary_together(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks each operand as varying over every axis that any of them does.

    JAX transposes the mark into the sum that a replicated operand's gradient needs.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(sorted(union - own, key=str)), to="varying") if union - own else x
        for x, own in zip(operands, varying, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Split:
    """The explicit mesh axes that each label is split over. Operands are gathered over the rest."""

    spec: Spec
    mesh: Any
    axes: dict[int, tuple[Any, ...]]

    @classmethod
    def of(cls, spec: Spec, avals: Sequence[Any]) -> "Split":
        shardings = [aval.sharding for aval in avals]
        if any(s.spec.reduced or s.spec.unreduced for s in shardings):
            raise ValueError(f"reduced and unreduced shardings are not supported, got {[s.spec for s in shardings]}")
        lhs, rhs = (
            {label: n if isinstance(n, tuple) else (n,) for label, n in zip(own, s.spec, strict=False) if n}
            for own, s in zip((spec.lhs, spec.rhs), shardings, strict=False)
        )
        if (lhs | rhs).keys() & {ROW, GROUP}:
            raise ValueError(
                "a ragged product cannot be split along its rows or groups from sharded types alone, because each "
                "device needs its own group sizes: call it inside jax.shard_map, with group_offset for sharded groups"
            )
        summed = without(within(spec.lhs, spec.rhs), spec.out)
        wanted = [(label, lhs.get(label) or rhs.get(label)) for label in spec.out]
        wanted += [(label, lhs.get(label)) for label in summed if lhs.get(label) == rhs.get(label)]
        axes: dict[int, tuple[Any, ...]] = {}
        for label, names in wanted:
            if names and set(names).isdisjoint(sum(axes.values(), ())):
                axes[label] = names
        return cls(spec, next((s.mesh for s in shardings if not s.mesh.empty), shardings[0].mesh), axes)

    @property
    def out(self) -> NamedSharding:
        return self._sharding(self.spec.out)

    @property
    def operands(self) -> list[NamedSharding]:
        bounds = [(*self.spec.bounds, GROUP)] if self.spec.is_ragged else []
        return [self._sharding(labels) for labels in (self.spec.lhs, self.spec.rhs, *bounds)]

    def place(self, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if not self.mesh.explicit_axes:
            return operands
        return [jax.reshard(x, sharding) for x, sharding in zip(operands, self.operands, strict=True)]

    def on_shards(self, product: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        summed = tuple(name for label, names in self.axes.items() if label not in self.spec.out for name in names)
        return jax.shard_map(
            lambda *shards: lax.psum(product(*shards), summed),
            mesh=self.mesh,
            in_specs=tuple(sharding.spec for sharding in self.operands),
            out_specs=self.out.spec,
            axis_names=frozenset(self.mesh.explicit_axes),
            check_vma=False,
        )

    def _sharding(self, labels: Labels) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*map(self.axes.get, labels)))
