"""The example trains, and follows the same model on lax.ragged_dot."""

import numpy as np
import pytest

from examples import train_moe


def test_loss_falls_and_follows_lax(tmp_path, capsys):
    file = tmp_path / "not utf-8.txt"
    file.write_bytes("Voilà, the quick brown fox.\r\n".encode("utf-16") * 40)
    train_moe.main([str(file), "--steps", "40"], train_moe.CPU_SIZE)
    ours, theirs = (np.array(line.split()[1:-1], float) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours[-1] < ours[0] / 3
    np.testing.assert_allclose(ours, theirs, atol=0.03)


@pytest.mark.parametrize("content, message", [(None, "cannot read"), (b"short", "more than 64 bytes")])
def test_unusable_file(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        train_moe.main([str(tmp_path / "text")], train_moe.CPU_SIZE)
    assert message in capsys.readouterr().err
