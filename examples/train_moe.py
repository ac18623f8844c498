"""Trains a small byte-level mixture-of-experts language model, with `jaxgemm.moe` as its expert layer.

    python examples/train_moe.py [FILE]

It then trains the same model with that layer built from `jax.lax.ragged_dot`, and compares the losses and the speeds.
"""

import argparse
import dataclasses
import functools
import importlib.util
import pathlib
import pydoc_data.topics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm

import jaxgemm

Params = dict[str, Any]
Moe = Callable[..., jax.Array]  # Of tokens, their choices of experts, their weights for those, w_in and w_out.
PEERS = {"lax": "jax.lax", "tokamax": "tokamax"}  # Modules that have a `ragged_dot`.


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    experts: int
    expert_width: int
    top_k: int
    batch: int
    context: int
    steps: int


GPU_SIZE = Size(layers=4, hidden=768, experts=32, expert_width=768, top_k=4, batch=64, context=256, steps=100)
CPU_SIZE = Size(layers=1, hidden=64, experts=8, expert_width=64, top_k=2, batch=8, context=64, steps=200)
HEAD_WIDTH = 64


def init(size: Size) -> Params:
    h, e, w = size.hidden, size.experts, size.expert_width
    keys = iter(jax.random.split(jax.random.key(0), 8))

    def normal(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    shapes = {"qkv": (h, 3 * h), "out": (h, h), "router": (h, e), "w_in": (e, h, 2 * w), "w_out": (e, w, h)}
    layers = {name: normal(size.layers, *shape) for name, shape in shapes.items()}
    return {"bytes": normal(256, h), "positions": normal(size.context, h), "head": normal(h, 256), "layers": layers}


def norm(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


def attention(layer: Params, x: jax.Array) -> jax.Array:
    q, k, v = jnp.split(jaxgemm.matmul(x, layer["qkv"]).reshape(*x.shape[:2], -1, HEAD_WIDTH), 3, axis=2)
    return jaxgemm.matmul(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), layer["out"])


def experts(moe: Moe, size: Size, layer: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sends each token to its `top_k` experts. Also returns a loss that keeps their loads even."""
    tokens = x.reshape(-1, size.hidden)
    scores = jax.nn.softmax(jaxgemm.matmul(tokens, layer["router"], out_dtype=jnp.float32))
    weights, choices = jax.lax.top_k(scores, size.top_k)
    out = moe(tokens, choices, weights, layer["w_in"], layer["w_out"])
    return out.reshape(x.shape), size.experts * (scores.mean(0) * loads(choices, size.experts)).sum() / choices.size


def loads(choices: jax.Array, experts: int) -> jax.Array:
    return (choices.reshape(-1, 1) == jnp.arange(experts)).sum(0)


def moe_of(name: str) -> Moe:
    """jaxgemm's layer, or the same in steps around a peer's ragged product."""
    if name == "jaxgemm":
        return functools.partial(jaxgemm.moe, gate_layout="halves")
    ragged_dot = importlib.import_module(PEERS[name]).ragged_dot

    def unfused(x: jax.Array, choices: jax.Array, weights: jax.Array, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
        order, group_sizes = jnp.argsort(choices.ravel()), loads(choices, len(w_in))
        rows = permute(jnp.repeat(x, choices.shape[1], axis=0), order)
        gate, up = jnp.split(ragged_dot(rows, w_in, group_sizes), 2, axis=1)
        rows = permute(ragged_dot(jax.nn.silu(gate) * up, w_out, group_sizes), jnp.argsort(order))
        return (rows.reshape(*weights.shape, -1) * weights[..., None].astype(x.dtype)).sum(1)

    return unfused


@jax.custom_gradient
def permute(x: jax.Array, order: jax.Array) -> Any:
    """`x[order]`, whose gradient is another gather rather than a slower scatter."""
    return x[order], lambda cotangent: (cotangent[jnp.argsort(order)], None)


def losses(moe: Moe, size: Size, params: Params, text: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The training objective, and the part of it that measures prediction."""

    def block(x: jax.Array, layer: Params) -> tuple[jax.Array, jax.Array]:
        x += attention(layer, norm(x))
        y, imbalance = experts(moe, size, layer, norm(x))
        return x + y, imbalance

    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    x = jaxgemm.matmul(jax.nn.one_hot(text[:, :-1], 256, dtype=jnp.bfloat16), params["bytes"]) + params["positions"]
    x, imbalance = jax.lax.scan(block, x, params["layers"])
    logits = jaxgemm.matmul(norm(x), params["head"], out_dtype=jnp.float32)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()
    return loss + 0.01 * imbalance.mean(), loss


def train(name: str, size: Size, text: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns each step's loss, and tokens per second without the step that compiles."""
    objective = functools.partial(losses, moe_of(name), size)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(optax.linear_schedule(0, 0.4 / size.hidden, 20)))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: Any, batch: jax.Array) -> tuple[Params, Any, jax.Array]:
        gradients, loss = jax.grad(objective, has_aux=True)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss  # type: ignore[return-value]

    params = jax.jit(init, static_argnums=0)(size)
    state, rng, history = jax.jit(optimizer.init)(params), np.random.default_rng(0), []
    with tqdm.trange(size.steps, desc=name) as progress:
        for i in progress:
            starts = rng.integers(len(text) - size.context, size=(size.batch, 1))
            params, state, loss = step(params, state, text[starts + np.arange(size.context + 1)].astype(np.int32))
            history.append(loss)
            # Reading the step before leaves the device busy with this one.
            progress.set_postfix_str(f"loss {float(history[max(i - 1, 0)]):.3f}", refresh=False)
            if i == 0:
                start = time.perf_counter()
    loss.block_until_ready()
    seconds = time.perf_counter() - start
    return np.array(jax.device_get(history)), (size.steps - 1) * size.batch * size.context / seconds


def main(argv: Sequence[str], size: Size) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_file = pathlib.Path(pydoc_data.topics.__file__)
    parser.add_argument("file", nargs="?", type=pathlib.Path, default=default_file, help="default: Python's help text")
    parser.add_argument("--steps", type=int, default=size.steps)
    parser.add_argument("--against", nargs="*", choices=PEERS, default=["lax"], help="default: lax")
    args = parser.parse_args(argv)
    try:
        text = np.frombuffer(args.file.read_bytes(), np.uint8)
    except OSError as error:
        parser.error(f"cannot read {args.file}: {error.strerror}")
    if len(text) <= size.context:
        parser.error(f"{args.file} must have more than {size.context} bytes, but has {len(text)}")
    if args.steps < 2:
        parser.error(f"--steps must be at least 2, got {args.steps}")
    if "tokamax" in args.against and not importlib.util.find_spec("tokamax"):
        parser.error("--against tokamax needs the tokamax package")

    size = dataclasses.replace(size, steps=args.steps)
    print(f"{len(text):,} bytes on {jax.devices()[0].device_kind}: {size}")
    runs = {}
    for name in ["jaxgemm", *args.against]:
        try:
            runs[name] = train(name, size, text)
        except jax.errors.JaxRuntimeError as error:  # On a GPU, lax needs 28 GB.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(f"The model on {name} does not fit in this device's memory")
    marks = np.unique(np.linspace(0, size.steps - 1, 5).astype(int))
    print(f"\n{'loss at step':12}", *(f"{mark + 1:7}" for mark in marks), f"{'tokens/s':>12}")
    for name, (history, speed) in runs.items():
        print(f"{name:12}", *(f"{loss:7.3f}" for loss in history[marks]), f"{speed:12,.0f}")


if __name__ == "__main__":
    main(sys.argv[1:], CPU_SIZE if jax.default_backend() == "cpu" else GPU_SIZE)
