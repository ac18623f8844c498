"""Runs an expert layer and its gradients on a mesh with a data axis and an expert axis.

    python examples/expert_parallel.py

It uses four GPUs if there are that many, and otherwise four simulated CPU devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm

BY_TOKEN, BY_EXPERT = P(("data", "expert")), P("expert")
SPECS = (BY_TOKEN,) * 3 + (BY_EXPERT,) * 2  # For x, the expert ids, the router's weights, w_in and w_out.
on_one_device = functools.partial(jaxgemm.moe, gate_layout="halves")


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.reshape(devices[:4], (2, 2)), ("data", "expert"))


def on_mesh(mesh: Mesh) -> Callable[..., jax.Array]:
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=SPECS, out_specs=BY_TOKEN)
    def layer(x: jax.Array, ids: jax.Array, weights: jax.Array, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
        # Each device sees all tokens of its data shard. Their choices of other experts cost it no product.
        x, ids, weights = jax.lax.all_gather((x, ids, weights), "expert", tiled=True)
        offset = jax.lax.axis_index("expert") * len(w_in)
        local = jaxgemm.moe(x, ids, weights, w_in, w_out, gate_layout="halves", expert_offset=offset)
        return jax.lax.psum_scatter(local, "expert", tiled=True)

    return layer


def step(layer: Callable[..., jax.Array], *arrays: jax.Array) -> dict[str, jax.Array]:
    """The layer's result, and the gradients of half its sum of squares."""
    out, pull = jax.vjp(layer, *arrays)
    x, _, weights, w_in, w_out = pull(out)
    return {"result": out, "d x": x, "d router_weights": weights, "d w_in": w_in, "d w_out": w_out}


def random_arrays(tokens: int = 512, hidden: int = 128, width: int = 64, experts: int = 8) -> list[np.ndarray]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return (rng.standard_normal(shape) / shape[1] ** 0.5).astype(jnp.bfloat16)

    scores = rng.dirichlet(np.ones(experts), tokens).astype(np.float32)
    ids = np.argsort(-scores)[:, :2].astype(np.int32)
    weights = np.take_along_axis(scores, ids, 1)
    return [normal(tokens, hidden), ids, weights, normal(experts, hidden, 2 * width), normal(experts, width, hidden)]


def main(devices: Sequence[Any]) -> None:
    mesh, arrays = mesh_of(devices), random_arrays()
    shards = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in SPECS])
    got = jax.jit(functools.partial(step, on_mesh(mesh)))(*shards)
    want = jax.jit(functools.partial(step, on_one_device))(*jax.device_put(arrays, devices[0]))
    print(f"Relative difference between a mesh {dict(mesh.shape)} and one {devices[0].device_kind} device")
    for name in got:
        ours, alone = (np.asarray(x[name], np.float32) for x in (got, want))
        print(f"{name:17}{np.linalg.norm(ours - alone) / np.linalg.norm(alone):.4f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(jax.devices() if jax.device_count() >= 4 else jax.devices("cpu"))
