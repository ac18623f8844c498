"""Whole mixture-of-experts layers as workloads: from tokens and their routing to the combined result.

The operands are `x`, the expert ids, the router weights, `w_out`, the arrays of `w_in`, and any `b_in` and `b_out`.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tuning import fused, products
from tuning.workload import Contender, Function, Operand, Workload


@dataclasses.dataclass(frozen=True)
class Layer:
    """One kind of layer.

    Attributes:
      layout: jaxgemm's `gate_layout`.
      transposed: Whether weights are stored `[E, N, K]`.
      gpt_oss: Whether it has biases and gpt-oss's clipped activation, or is plain SwiGLU.
      shards: The ids range over this many times the local experts, which come first.
    """

    layout: Any = "halves"
    transposed: bool = False
    gpt_oss: bool = False
    shards: int = 1


WORKLOADS = {
    "moe": Layer(),
    "moe-pair": Layer(layout=None),
    "moe-transposed": Layer(transposed=True),
    "moe-gpt-oss": Layer(layout="interleaved", gpt_oss=True),
    "moe-shard": Layer(shards=8),
}


def workload(name: str, sizes: Sequence[int], *, gradients: bool) -> Workload:
    """`gradients` only decides which peers take part."""
    layer, (tokens, hidden, inner, experts, top_k) = WORKLOADS[name], sizes
    ids = routing(tokens, experts * layer.shards, top_k)
    local = ids < experts
    loads = np.bincount(ids[local], minlength=experts)
    parameters = _parameters(layer, hidden, inner, experts)
    route = [
        Operand(ids.shape, "int32", values=tuple(ids.ravel().tolist())),
        Operand(ids.shape, scale=0.5 / top_k, mean=1 / top_k),
    ]

    dot = functools.partial(jaxgemm.ragged_dot, trans_rhs=layer.transposed)
    unfused = [Contender("jaxgemm-unfused", dot)]
    if layer.shards == 1 and not layer.transposed:  # The peers would need masks, or a copy of the weights.
        unfused += products.ragged_peers(ids.size, 2 * inner, max(hidden, inner), experts, gradients=gradients)
    contenders = [
        Contender("jaxgemm", functools.partial(_ours, layer)),
        *(dataclasses.replace(c, function=functools.partial(_unfused, layer, c.function)) for c in unfused),
    ]
    if layer.shards == 1:  # torch._grouped_mm does not write the rows that are in no group.
        contenders.append(Contender("torch", _compiled_by_torch(layer)))

    # An expert with no tokens is not read, nor is a token with no local expert.
    weight_bytes = sum(p.nbytes for p in parameters) // experts * int(np.count_nonzero(loads))
    token_bytes = 2 * hidden * (int(local.any(1).sum()) + tokens)
    return Workload(
        [Operand((tokens, hidden)), *route, *parameters],
        functools.partial(_expert_by_expert, layer, max(int(loads.max()), 1)),
        contenders,
        flops=6 * int(loads.sum()) * hidden * inner,
        least_bytes=weight_bytes + token_bytes + sum(x.nbytes for x in route),
    )


def routing(tokens: int, experts: int, top_k: int) -> np.ndarray:
    """Each token's experts. The top k under Gumbel noise are a draw by popularity without replacement."""
    rng = np.random.default_rng(0)
    scores = np.log(products.popularity(rng, experts)) + rng.gumbel(size=(tokens, experts))
    return (-scores).argsort()[:, :top_k]


def _parameters(layer: Layer, hidden: int, inner: int, experts: int) -> list[Operand]:
    def weight(k: int, n: int) -> Operand:
        return Operand((experts, n, k) if layer.transposed else (experts, k, n), scale=k**-0.5)

    w_in = [weight(hidden, 2 * inner)] if layer.layout else [weight(hidden, inner)] * 2
    biases = [Operand((experts, 2 * inner)), Operand((experts, hidden))] if layer.gpt_oss else []
    return [weight(inner, hidden), *w_in, *biases]


def _gpt_oss(gate: Any, up: Any, sigmoid: Function = jax.nn.sigmoid) -> Any:
    gate = gate.clip(max=7)
    return gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)


def _ours(layer: Layer, x: jax.Array, ids: jax.Array, router: jax.Array, w_out: jax.Array, *rest: Any) -> jax.Array:
    w_in = rest[0] if layer.layout else rest
    extras: dict[str, Any] = {"activation": _gpt_oss, "b_in": rest[1], "b_out": rest[2]} if layer.gpt_oss else {}
    return jaxgemm.moe(x, ids, router, w_in, w_out, gate_layout=layer.layout, trans_weights=layer.transposed, **extras)


def _mlp(layer: Layer, nn: Any, dot: Function, add_bias: Function, rows: Any, parameters: Sequence[Any]) -> Any:
    """What the experts do to their rows. `nn` is `jax.nn` or `torch.nn.functional`."""
    if layer.gpt_oss:
        w_out, w_in, b_in, b_out = parameters
        gate, up = fused.gate_and_up(layer.layout, [add_bias(dot(rows, w_in), b_in)])
        return add_bias(dot(_gpt_oss(gate, up, nn.sigmoid), w_out), b_out)
    gate, up = fused.gate_and_up(layer.layout, [dot(rows, w) for w in parameters[1:]])
    return dot(nn.silu(gate) * up, parameters[0])


def _expert_by_expert(
    layer: Layer, capacity: int, x: jax.Array, ids: jax.Array, router: jax.Array, *parameters: jax.Array
) -> jax.Array:
    """The reference: dense products, no sort, and one expert's activations in memory at a time.

    No expert may have more than `capacity` tokens.
    """

    def dot(rows: jax.Array, w: jax.Array) -> jax.Array:
        return rows @ (w.T if layer.transposed else w)

    @jax.checkpoint
    def add_expert(out: jax.Array, expert: tuple[jax.Array, Sequence[jax.Array]]) -> tuple[jax.Array, None]:
        index, own = expert
        token, choice = jnp.nonzero(ids == index, size=capacity)
        share = jnp.where(jnp.arange(capacity) < (ids == index).sum(), router[token, choice], 0)
        return out.at[token].add(share[:, None] * _mlp(layer, jax.nn, dot, operator.add, x[token], own)), None

    return jax.lax.scan(add_expert, jnp.zeros_like(x), (jnp.arange(len(parameters[0])), parameters))[0]


def _unfused(
    layer: Layer, ragged_dot: Function, x: jax.Array, ids: jax.Array, router: jax.Array, *parameters: jax.Array
) -> jax.Array:
    """Sorts the tokens by expert, calls `ragged_dot` for each product, and combines."""
    positions = jnp.arange(ids.size)
    expert, order = jax.lax.sort_key_val(ids.ravel(), positions)
    inverse = jnp.zeros_like(order).at[order].set(positions, unique_indices=True)
    sizes = jnp.bincount(ids.ravel(), length=len(parameters[0]))

    def add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
        return (y + bias.astype("float32")[expert]).astype(y.dtype)  # So its gradient is summed in float32.

    rows = _take(x, order // ids.shape[1], inverse.reshape(ids.shape))
    y = _mlp(layer, jax.nn, lambda lhs, w: ragged_dot(lhs, w, sizes), add_bias, rows, parameters)
    return _combine(_take(y, inverse, order[:, None]).reshape(*ids.shape, -1), router)


@functools.partial(jax.checkpoint, prevent_cse=False)  # The backward pass keeps `y`, not its float32 copy.
def _combine(y: jax.Array, router: jax.Array) -> jax.Array:
    """In float32, since XLA may otherwise sum the router's gradient in bfloat16."""
    return (y.astype("float32") * router[:, :, None]).sum(1).astype(y.dtype)


@jax.custom_vjp
def _take(x: jax.Array, rows: jax.Array, copies: jax.Array) -> jax.Array:
    """`x[rows]`, where `copies[i]` lists the places that row `i` goes to. Its gradient gathers too, with no atomics."""
    return x[rows]


_take.defvjp(lambda x, rows, copies: (x[rows], copies), lambda copies, dy: (dy[copies].sum(1), None, None))


def _compiled_by_torch(layer: Layer) -> Function:
    """`_unfused` under `torch.compile`. Nothing in it waits for the host."""

    @functools.cache
    def compiled() -> Function:
        import torch

        def forward(x: Any, ids: Any, router: Any, *parameters: Any) -> Any:
            expert, order = ids.flatten().sort()
            inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
            every_expert = torch.arange(len(parameters[0]), dtype=ids.dtype, device=x.device)
            ends = torch.searchsorted(expert, every_expert, right=True).int()

            def dot(rows: Any, w: Any) -> Any:
                return torch._grouped_mm(rows, w.transpose(1, 2) if layer.transposed else w, ends)

            def add_bias(y: Any, bias: Any) -> Any:
                return (y + bias.float()[expert.long()]).to(y.dtype)

            y = _mlp(layer, torch.nn.functional, dot, add_bias, x[order // ids.shape[1]], parameters)
            return (router[:, :, None] * y[inverse].view(*ids.shape, -1)).sum(1)

        # Every case shares the code of `forward`, and PyTorch compiles one piece of code only eight times.
        torch.compiler.reset()
        return torch.compile(forward, fullgraph=True, dynamic=False)

    return lambda *operands: compiled()(*operands)
