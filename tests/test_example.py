"""The examples agree with plain JAX."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding

from examples import expert_parallel, prune_gpt2, train_moe
from tests import absent_gpu
from tests.oracle import normal
from tests.test_compile import needs_compiler


def test_loss_falls_and_follows_lax(tmp_path, capsys):
    file = tmp_path / "not utf-8.txt"
    file.write_bytes("Voilà, the quick brown fox.\r\n".encode("utf-16") * 40)
    # A choice of experts flips on the last bit, and the curves then part. Here every token uses all.
    # Even so, by step 40 a compiler flag alone moves the loss by 0.04.
    size = dataclasses.replace(train_moe.CPU_SIZE, experts=4, top_k=4)
    with jax.default_device(jax.devices("cpu")[0]):
        train_moe.main([str(file), "--steps", "30"], size)
    ours, theirs = (np.array(line.split()[1:-1], float) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours[-1] < ours[0] / 3
    np.testing.assert_allclose(ours, theirs, atol=0.03)


def test_gradients_match_those_through_lax():
    size = train_moe.CPU_SIZE
    params, text = train_moe.init(size), np.random.default_rng(0).integers(0, 256, (size.batch, size.context + 1))
    ours, theirs = (
        jax.jit(jax.grad(functools.partial(train_moe.losses, moe, size), has_aux=True))(params, text)[0]
        for moe in map(train_moe.moe_of, ["jaxgemm", "lax"])
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.linalg.norm(a - b) < 2**-6 * np.linalg.norm(b)  # A few roundings to bfloat16.


@pytest.mark.parametrize("content, message", [(None, "cannot read"), (b"short", "more than 64 bytes")])
def test_unusable_file(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        train_moe.main([str(tmp_path / "text")], train_moe.CPU_SIZE)
    assert message in capsys.readouterr().err


def test_expert_parallelism_matches_one_device(capsys):
    expert_parallel.main(jax.devices("cpu"))
    differences = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(differences) == 5 and all(x < 2**-7 for x in differences)  # Each device rounds its part of a sum.


def test_pruning(tmp_path, capsys):
    arguments = [str(tmp_path), "--block", "8", "--density", "0.25", "--plot", str(tmp_path / "pattern.png")]
    with pytest.raises(SystemExit):
        prune_gpt2.main(arguments)
    assert "cannot read GPT-2's weights" in capsys.readouterr().err

    shapes = {"h.0.mlp.c_fc.weight": (16, 64), "h.0.mlp.c_fc.bias": (64,), "wte.weight": (50, 16)}
    weights = {name: normal(0, *shape, dtype=np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    prune_gpt2.main(arguments)
    assert "[4,8,8]" in capsys.readouterr().out and (tmp_path / "pattern.png").read_bytes().startswith(b"\x89PNG")


@needs_compiler
def test_expert_parallelism_compiles_for_four_gpus():
    mesh = expert_parallel.mesh_of(absent_gpu.devices(4))
    arrays = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(expert_parallel.random_arrays(), expert_parallel.SPECS, strict=True)
    ]
    step = jax.jit(functools.partial(expert_parallel.step, expert_parallel.on_mesh(mesh)))
    text = step.lower(*arrays).compile().as_text()
    kernels = re.findall(r'custom_call_target="mosaic_gpu.*?op_name="[^"]*jaxgemm_(sort|ragged_[mk])', text)
    assert sorted(kernels) == ["ragged_k"] * 2 + ["ragged_m"] * 4 + ["sort"]
    collectives = re.findall(r"= (.*) (all-[a-z-]+?|reduce-scatter|collective-[a-z]+)(?:-start)?\(.*channel_id", text)
    assert {name for _, name in collectives} == {"all-gather", "reduce-scatter", "all-reduce"}
    # Only the weights have three axes. They stay where they are, and their gradients are summed.
    assert not any(re.search(r"\[\d+,\d+,\d+\]", shapes) for shapes, name in collectives if name != "all-reduce")
