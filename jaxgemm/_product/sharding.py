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

from jaxgemm._product.spec import GROUP, ROW, Labels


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


def summed_like(gradient: jax.Array, like: Any) -> jax.Array:
    """That sum, for the gradient of an operand of type `like` that was not marked."""
    axes = jax.typeof(gradient).manual_axis_type.varying - like.manual_axis_type.varying
    return lax.psum(gradient, tuple(sorted(axes, key=str))) if axes else gradient


def check_local(name: str, *trees: Any) -> None:
    """Raises unless these are one device's arrays, with static shapes."""
    for x in jax.tree.leaves(trees):
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise TypeError(f"{name} needs static shapes, got {x.shape}")
        if any(jax.typeof(x).sharding.spec):
            raise ValueError(
                f"{name} works on one device's tokens and experts, but got {jax.typeof(x)}: call it inside "
                "jax.shard_map, with expert_offset for sharded experts"
            )


@dataclasses.dataclass(frozen=True)
class Split:
    """The explicit mesh axes that each label is split over. Arrays are gathered over the rest."""

    mesh: Any
    axes: dict[int, tuple[Any, ...]]
    out: Labels

    @classmethod
    def of(cls, labels: Sequence[Labels], avals: Sequence[Any], out: Labels) -> "Split":
        """Earlier arrays have the first say. Only the first two may share a label that `out` lacks."""
        shardings = [aval.sharding for aval in avals]
        if any(s.spec.reduced or s.spec.unreduced for s in shardings):
            raise ValueError(f"reduced and unreduced shardings are not supported, got {[s.spec for s in shardings]}")
        splits = [
            {label: n if isinstance(n, tuple) else (n,) for label, n in zip(own, s.spec, strict=False) if n}
            for own, s in zip(labels, shardings, strict=True)
        ]
        lhs, rhs = (*splits, {})[:2]
        if (lhs | rhs).keys() & {ROW, GROUP}:
            raise ValueError(
                "a ragged product cannot be split along its rows or groups from sharded types alone, because each "
                "device needs its own group sizes: call it inside jax.shard_map, with group_offset for sharded groups"
            )
        wanted = [(label, lhs.get(label) or rhs.get(label)) for label in out]
        wanted += [(label, names) for label, names in lhs.items() if label not in out and names == rhs.get(label)]
        wanted += [(label, split.get(label)) for split in splits[2:] for label in out]
        axes: dict[int, tuple[Any, ...]] = {}
        for label, names in wanted:
            if names and label >= 0 and label not in axes and set(names).isdisjoint(sum(axes.values(), ())):
                axes[label] = names
        return cls(next((s.mesh for s in shardings if not s.mesh.empty), shardings[0].mesh), axes, out)

    @property
    def summed(self) -> tuple[Any, ...]:
        """The mesh axes that hold parts of a contraction."""
        return self.missing_from(self.out)

    def missing_from(self, labels: Labels) -> tuple[Any, ...]:
        return tuple(name for label, names in self.axes.items() if label not in labels for name in names)

    def sharding(self, labels: Labels) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*map(self.axes.get, labels)))

    def place(self, arrays: Sequence[jax.Array], labels: Sequence[Labels]) -> list[jax.Array]:
        return [reshard(x, self.sharding(own)) for x, own in zip(arrays, labels, strict=True)]

    def on_shards(
        self, function: Callable[..., Sequence[jax.Array]], inputs: Sequence[Labels], outputs: Sequence[Labels]
    ) -> Callable[..., Sequence[jax.Array]]:
        return jax.shard_map(
            lambda *shards: tuple(function(*shards)),
            mesh=self.mesh,
            in_specs=tuple(self.sharding(labels).spec for labels in inputs),
            out_specs=tuple(self.sharding(labels).spec for labels in outputs),
            axis_names=frozenset(self.mesh.explicit_axes),
            check_vma=False,
        )


def replicated(x: jax.Array) -> jax.Array:
    return reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec()))


def reshard(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else x
