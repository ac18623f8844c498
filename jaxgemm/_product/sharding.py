"""Products of operands whose types say how they are spread over a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._product.spec import GROUP, ROW, Spec, within, without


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


def on_shards(
    bind: Callable[..., jax.Array], spec: Spec, operands: Sequence[jax.Array], out_sharding: Any
) -> jax.Array:
    """Runs `bind` under `shard_map` if an operand is sharded over explicit mesh axes."""
    shardings = [jax.typeof(x).sharding for x in operands]
    mesh = next((s.mesh for s in shardings if any(s.spec)), None)
    if mesh is None:
        out = bind(*operands)
    else:
        axes = _mesh_axes(spec, [s.spec for s in shardings[:2]])
        labels = (spec.lhs, spec.rhs, (*spec.bounds, GROUP))[: len(operands)]
        in_specs = tuple(PartitionSpec(*map(axes.get, own)) for own in labels)
        summed = tuple(name for label, names in axes.items() if label not in spec.out for name in names)
        out = jax.shard_map(
            lambda *local: lax.psum(bind(*local), summed),
            mesh=mesh,
            in_specs=in_specs,
            out_specs=PartitionSpec(*map(axes.get, spec.out)),
            axis_names=frozenset(mesh.explicit_axes),
        )(*(jax.reshard(x, NamedSharding(mesh, s)) for x, s in zip(operands, in_specs, strict=True)))
    return out if out_sharding is None else jax.reshard(out, out_sharding)


def _mesh_axes(spec: Spec, partitions: Sequence[PartitionSpec]) -> dict[int, tuple[Any, ...]]:
    """The mesh axes that each label stays split over. Operands are gathered over the rest."""
    lhs, rhs = (
        {label: names if isinstance(names, tuple) else (names,) for label, names in zip(own, p, strict=False) if names}
        for own, p in zip((spec.lhs, spec.rhs), partitions, strict=True)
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
    return axes
