"""The benchmark reports what it ran, and gives no time for a wrong result."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm import blas
from tuning import benchmark, cases, compiler, data, fused, products, sparse, streaming, workload


def run(tmp_path, *arguments, against=("jax", "bare")):
    path = tmp_path / "results.json"
    status = benchmark.main([*arguments, "--against", *against, "--repeats", "1", "--json", str(path)])
    return status, [{r["contender"]: r for r in case["results"]} for case in json.loads(path.read_text())["cases"]]


def assert_wrong(status, results):
    assert status == 1
    assert results["jaxgemm"]["microseconds"] is None and "wrong result" in results["jaxgemm"]["failure"]


def test_table_and_json(tmp_path, capsys):
    status, found = run(tmp_path, "64x32x16", "64x32x16+grad", "96x24x16x3+grad", "--jobs", "1")
    assert status == 0
    assert [list(case) for case in found] == [["jaxgemm", "jax"]] * 3
    results = [r for case in found for r in case.values()]
    assert all(r["microseconds"] > 0 and r["error"] < 0.03 and r["compile_seconds"] > 0 for r in results)
    assert "| 96x24x16x3+grad " in capsys.readouterr().out


def test_one_wrong_row_fails_the_run(tmp_path, monkeypatch):
    right = jaxgemm.matmul
    monkeypatch.setattr(jaxgemm, "matmul", lambda a, b: right(a, b).at[5].multiply(-1))
    status, (case,) = run(tmp_path, "64x32x16")
    assert_wrong(status, case)
    assert case["jax"]["microseconds"] > 0


def test_a_peer_that_raises_does_not_fail_the_run(tmp_path, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("no such shape")

    monkeypatch.setattr(products, "_tokamax_default", refuse)
    monkeypatch.setattr("tuning.contenders._available", lambda name: True)
    path = tmp_path / "results.json"
    assert benchmark.main(["32x8x8x2+grad", "--against", "tokamax", "--repeats", "1", "--json", str(path)]) == 0
    ours, *peers = json.loads(path.read_text())["cases"][0]["results"]
    assert ours["microseconds"] > 0
    assert [peer["failure"] for peer in peers] == ["NotImplementedError: no such shape"] * 2


def test_blas_workloads(tmp_path, capsys):
    status, found = run(tmp_path, *(f"{name}:33x35" for name in streaming.WORKLOADS), "add-transposed:3x8x5:f32")
    assert status == 0
    assert all(list(case) == ["jaxgemm"] and case["jaxgemm"]["microseconds"] > 0 for case in found)
    printed = capsys.readouterr().out
    assert "| add-transposed:3x8x5:f32 " in printed and "of copy rate" in printed and "TFLOP/s" not in printed


@pytest.mark.parametrize("op", ["sum", "product", "max"])
def test_one_misplaced_reduction_fails_the_run(tmp_path, monkeypatch, op):
    right = blas.reduce

    def wrong(*args, **options):
        out = right(*args, **options)
        return out.at[out.argmin()].set(out.max())

    monkeypatch.setattr(blas, "reduce", wrong)
    status, (case,) = run(tmp_path, f"row-{op}:64x4096")
    assert_wrong(status, case)


@pytest.mark.parametrize(
    ("text", "flops", "least_bytes"),
    [
        ("3x5x7+grad", 3 * 2 * 105, 3 * 2 * (21 + 35 + 15)),
        ("swiglu-halves:3x5x7", 2 * 2 * 105, 2 * (21 + 70 + 15)),
        ("mlp-gelu:3x5x7", 2 * 2 * 105, 2 * (21 + 35 + 35 + 5 + 7 + 21)),
        ("moe:1x3x5x64x2", 2 * 3 * 2 * 15, 2 * (2 * 3 * 15 + 3 + 3) + 2 * (4 + 2)),  # Two experts of 64 are read.
        ("moe-shard:1x3x5x2x16", 2 * 3 * 2 * 15, 2 * (2 * 3 * 15 + 3 + 3) + 16 * (4 + 2)),  # Two ids of 16 are local.
        ("add:2x3x5:f32", 0, 4 * 3 * 30),
        ("strided-read:3x5", 0, 2 * (10 + 6)),
        ("row-sum:3x5", 0, 2 * (15 + 3)),
    ],
)
def test_costs(text, flops, least_bytes):
    case = cases.Case.parse(text)
    assert (case.name, case.flops, case.least_bytes) == (text, flops, least_bytes)


@pytest.mark.parametrize(
    "text",
    [
        "64x64",
        "0x8x8",
        "raged",
        "gelo:8x8x8",
        "gelu:8x8x8x2",
        "gelu:8x8x8:f32",
        "copy:8",
        "copy:8x8+grad",
        "moe:8x8x8x2",
        "moe:8x8x8x2x3",
        "sparse:8x8x8x3x50",
        "sampled:8x8x8x4x101",
    ],
)
def test_bad_case(text, capsys):
    with pytest.raises(SystemExit):
        benchmark.main([text])
    assert repr(text) in capsys.readouterr().err


@pytest.mark.parametrize("name", fused.WORKLOADS)
@pytest.mark.grid
def test_fused_workloads(tmp_path, capsys, name):
    status, found = run(tmp_path, f"{name}:64x48x32", f"{name}:64x48x32+grad")
    assert status == 0
    for case in found:
        assert list(case) == ["jaxgemm", "jax", "bare"] and all(r["microseconds"] > 0 for r in case.values())
        assert all(case[who]["error"] < 0.03 and case[who]["temporary_bytes"] >= 0 for who in ("jaxgemm", "jax"))
    assert "jax, temporary MiB" in capsys.readouterr().out


@pytest.mark.parametrize("where", ["output", "gradient of x", "gradient of the bias"])
def test_one_wrong_fused_row_fails_the_run(tmp_path, monkeypatch, where):
    def halve_gradient(x, index):
        return x.at[index].set(x[index] / 2 + jax.lax.stop_gradient(x[index] / 2))

    def wrong(x, w, *, bias, activation):
        x = halve_gradient(x, 5) if where == "gradient of x" else x
        bias = halve_gradient(bias, ...) if where == "gradient of the bias" else bias
        out = jax.nn.gelu(jnp.matmul(x, w, preferred_element_type="float32") + bias).astype(x.dtype)
        return out.at[5].add(1) if where == "output" else out

    monkeypatch.setattr(jaxgemm, "gemm", wrong, raising=False)
    status, (case,) = run(tmp_path, "gelu:2048x48x32+grad")
    assert_wrong(status, case)
    assert case["jax"]["microseconds"] > 0


@pytest.mark.parametrize(
    "name", [name if name == "sparse-rhs" else pytest.param(name, marks=pytest.mark.slow) for name in sparse.WORKLOADS]
)
def test_sparse_workloads(tmp_path, name):
    status, (case,) = run(tmp_path, f"{name}:64x8x32x16x100", against=[])
    assert status == 0 and case["jaxgemm"]["microseconds"] > 0 and case["jaxgemm"]["error"] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grouped", "grouped-gelu"])
def test_grouped_workloads(tmp_path, name):
    status, (case,) = run(tmp_path, f"{name}:3x8x16x32+grad", against=["jax"])
    assert status == 0 and case["jaxgemm"]["error"] < 0.02 and case["jax"]["microseconds"] > 0


def test_moe_workload(tmp_path, capsys):
    status, (case,) = run(tmp_path, "moe-gpt-oss:32x64x32x4x2+grad", against=["jaxgemm-unfused"])
    assert status == 0
    assert list(case) == ["jaxgemm", "jaxgemm-unfused"] and all(r["saved_bytes"] > 0 for r in case.values())
    assert "jaxgemm, saved MiB" in capsys.readouterr().out


def test_one_wrong_row_of_any_moe_result_fails_the_check():
    case = cases.Case.parse("moe:32x64x32x4x2+grad")
    with compiler.Compiler(1) as programs:
        arguments, error = data.generator(case, programs)(), data.checker(case, programs).result().compiled
    (peer,) = (c.function for c in case.workload.contenders if c.name == "jax")
    right = [np.array(x) for x in jax.jit(case.workload.computation(peer, gradients=True))(*arguments)]
    assert error(arguments, right) < data.MAX_ERROR
    for index in range(5):  # The output, and the gradients of x, the router weights, w_out and w_in.
        wrong = [x.copy() for x in right]
        wrong[index][(-1,) * (wrong[index].ndim - 1)] = 0
        assert error(arguments, wrong) > data.MAX_ERROR


def test_saved_bytes_leave_out_the_arguments():
    operands = [workload.Operand((3, 5)), workload.Operand((5, 7))]
    assert workload.saved_bytes(jnp.matmul, operands) == 0
    assert workload.saved_bytes(lambda x, w: jnp.exp(x @ w), operands) == 2 * 3 * 7
