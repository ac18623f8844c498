"""The benchmark reports what it ran, and gives no time for a wrong result."""

import json

import pytest

import jaxgemm
from tuning import benchmark


def run(tmp_path, *cases):
    path = tmp_path / "results.json"
    status = benchmark.main([*cases, "--against", "jax", "--repeats", "1", "--json", str(path)])
    return status, [{r["contender"]: r for r in case["results"]} for case in json.loads(path.read_text())["cases"]]


def test_table_and_json(tmp_path, capsys):
    status, cases = run(tmp_path, "64x32x16", "96x24x16x3+grad")
    assert status == 0
    assert [list(case) for case in cases] == [["jaxgemm", "jax"]] * 2
    assert all(r["microseconds"] > 0 and r["error"] < 0.03 for case in cases for r in case.values())
    assert "| 96x24x16x3+grad " in capsys.readouterr().out


def test_one_wrong_row_fails_the_run(tmp_path, monkeypatch):
    right = jaxgemm.matmul
    monkeypatch.setattr(jaxgemm, "matmul", lambda a, b: right(a, b).at[5].multiply(-1))
    status, (case,) = run(tmp_path, "64x32x16")
    assert status == 1
    assert case["jaxgemm"]["microseconds"] is None and "wrong result" in case["jaxgemm"]["failure"]
    assert case["jax"]["microseconds"] > 0


@pytest.mark.parametrize("text", ["64x64", "0x8x8", "raged"])
def test_bad_case(text, capsys):
    with pytest.raises(SystemExit):
        benchmark.main([text])
    assert repr(text) in capsys.readouterr().err
