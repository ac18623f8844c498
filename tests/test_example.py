"""The example trains, and follows the same model on lax.ragged_dot."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxgemm
from examples import train_moe


def test_loss_falls_and_follows_lax(tmp_path, capsys):
    file = tmp_path / "not utf-8.txt"
    file.write_bytes("Voilà, the quick brown fox.\r\n".encode("utf-16") * 40)
    # A choice of experts flips on the last bit, and the curves then part. Here every token uses all.
    size = dataclasses.replace(train_moe.CPU_SIZE, experts=4, top_k=4)
    with jax.default_device(jax.devices("cpu")[0]):
        train_moe.main([str(file), "--steps", "40"], size)
    ours, theirs = (np.array(line.split()[1:-1], float) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours[-1] < ours[0] / 3
    np.testing.assert_allclose(ours, theirs, atol=0.03)


def test_gradients_match_those_through_lax():
    size = train_moe.CPU_SIZE
    params, text = train_moe.init(size), np.random.default_rng(0).integers(0, 256, (size.batch, size.context + 1))
    ours, theirs = (
        jax.jit(jax.grad(functools.partial(train_moe.losses, ragged_dot, size), has_aux=True))(params, text)[0]
        for ragged_dot in (jaxgemm.ragged_dot, jax.lax.ragged_dot)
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
