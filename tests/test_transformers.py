"""`moe` follows the expert blocks of the transformers package, on their parameters as they are stored."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxgemm
from tests.oracle import BF16, F32, ROUNDED, assert_close, eighths, normal, with_gradients

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")  # Which stacks the experts' weights.
HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 40, 6, 2
SIZES = {"hidden_size": HIDDEN, "num_experts_per_tok": TOP_K, "experts_implementation": "eager"}


def mixtral():
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    config = transformers.MixtralConfig(intermediate_size=WIDTH, num_local_experts=EXPERTS, **SIZES)
    return MixtralSparseMoeBlock(config), swiglu_block


def qwen3():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = transformers.Qwen3MoeConfig(moe_intermediate_size=WIDTH, num_experts=EXPERTS, norm_topk_prob=True, **SIZES)
    return Qwen3MoeSparseMoeBlock(config), swiglu_block


def gpt_oss():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    return GptOssMLP(transformers.GptOssConfig(intermediate_size=WIDTH, num_local_experts=EXPERTS, **SIZES)), oss_block


def route(x, weight, bias=0):
    logits, ids = jax.lax.top_k(jnp.matmul(x, weight.T, precision="highest") + bias, TOP_K)
    return ids, jax.nn.softmax(logits)


def swiglu_block(x, state, **options):
    w_in, w_out = state["experts.gate_up_proj"], state["experts.down_proj"]
    options |= {"gate_layout": "halves", "trans_weights": True}
    return jaxgemm.moe(x, *route(x, state["gate.weight"]), w_in, w_out, **options)


def clamped(gate, up):
    gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def oss_block(x, state, **options):
    return jaxgemm.moe(
        x,
        *route(x, state["router.weight"], state["router.bias"]),
        state["experts.gate_up_proj"],
        state["experts.down_proj"],
        b_in=state["experts.gate_up_proj_bias"],
        b_out=state["experts.down_proj_bias"],
        activation=clamped,
        gate_layout="interleaved",
        **options,
    )


def parameter(seed, name, shape, dtype):
    """Pre-activations often pass gpt-oss's limit of 7. None equals it, where JAX and PyTorch differ on the slope."""
    if not name.startswith("experts"):
        return normal(seed, *shape, dtype=F32) / 4
    values = eighths(seed, *shape, dtype=F32)
    return (values + 1 / 16 if name.endswith("bias") else 8 * values).astype(dtype)


def in_torch(block, x, state):
    """What `with_gradients` returns, in float64."""
    block.double().load_state_dict({name: torch.tensor(value.astype(float)) for name, value in state.items()})
    x = torch.tensor(x.astype(float), requires_grad=True)
    (out, *_) = jax.tree.leaves(block(x))
    out.backward(torch.tensor(eighths(9, *out.shape, dtype=float)))
    gradients = {name: value.grad.numpy() for name, value in block.named_parameters()}
    return out.detach().numpy(), (x.grad.numpy(), gradients)


@pytest.mark.parametrize("model", [mixtral, qwen3, gpt_oss])
@pytest.mark.parametrize(
    "dtype, options, error", [(F32, {"precision": "highest"}, 1e-4), (BF16, {}, ROUNDED)], ids=["float32", "bfloat16"]
)
def test_values_and_gradients(model, dtype, options, error):
    block, ours = model()
    state = {name: parameter(i, name, x.shape, dtype) for i, (name, x) in enumerate(block.named_parameters())}
    x = eighths(0, 2, 50, HIDDEN, dtype=dtype)
    got = jax.jit(with_gradients(functools.partial(ours, **options)))(x, state)
    assert got[0].dtype == dtype
    assert_close(got, in_torch(block, x, state), error)
