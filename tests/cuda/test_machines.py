"""Machines that the stand-ins can pretend to be: with no GPU, a failing one, or several."""

import os
import shutil

import pytest

from harness.program import Program, codes, findings, snapshot
from harness.ranks import ranks_beside

GPU = ["--device", "cuda"]


@pytest.mark.parametrize(
    ("machine", "device", "says"),
    [
        ({"TONSOR_CUDA_PLUGIN": None}, "cuda", "libtonsor-cuda.so, is not installed"),
        ({"TONSOR_CUDA_PLUGIN": "missing.so"}, "cuda", "names a file that does not exist"),
        ({"TONSOR_CUDA_PLUGIN": __file__}, "cuda", "cannot be loaded"),
        ({"STANDIN_DRIVER": 0}, "cuda", "driver is not installed"),
        ({"STANDIN_CARDS": 0}, "cuda", "shows no card"),
        ({"STANDIN_CAPABILITY": 75}, "cuda", "compute capability is 7.5"),
        ({"STANDIN_CARDS": 2}, "cuda:7", "there is no cuda:7: the last card is cuda:1"),
    ],
)
def test_a_missing_gpu_is_explained(tonsor, dense, data, tmp_path, machine, device, says):
    alone = Program(shutil.copy(tonsor.path, tmp_path))  # with no plug-in beside it
    words = ["prune", dense, tmp_path / "out", "--sparsity", "2:4", *data]
    alone.refuses(*words, "--device", device, code="no-device", says=says, env=machine)
    assert os.listdir(tmp_path) == ["tonsor"]
    assert alone.json("devices", env=machine)["devices"][0]["name"] == "cpu"


def test_the_cpu_is_the_default_and_leaves_cuda_alone(tonsor, dense, data, usage):
    assert tonsor.json("eval", dense, *data, env=usage.env)["device"] == "cpu"
    assert not usage.path.exists()


def test_a_job_says_that_no_real_card_has_run_it(tonsor, dense, data):
    assert codes(tonsor.json("eval", dense, *data, *GPU), "warning") == ["untested-device"]


def test_every_card_is_listed(tonsor):
    _, *cards = tonsor.json("devices", env={"STANDIN_CARDS": 2, "STANDIN_MEMORY_MIB": 3})["devices"]
    found = [(card["name"], card["kind"], card["memory_bytes"]) for card in cards]
    assert found == [("cuda:0", "cuda", 3 << 20), ("cuda:1", "cuda", 3 << 20)]


def test_a_job_keeps_to_its_card_and_its_limit(tonsor, dense, data, usage):
    words = ["score", dense, *data, "--device", "cuda:1"]
    tonsor(*words, "--device-memory", "6MB", env=usage.env | {"STANDIN_CARDS": 2})
    ((first, second),) = (process["cards"] for process in usage.take())
    assert first["peak_bytes"] == second["leaked_bytes"] == 0
    assert 0 < second["peak_bytes"] <= 6_000_000


def test_a_job_leaves_the_thread_with_no_card_as_it_found_it(tonsor, dense, data, usage):
    tonsor("eval", dense, *data, "--device", "cuda:1", env=usage.env | {"STANDIN_CARDS": 2})
    assert not usage.take()[0]["has_context"]


@pytest.mark.parametrize(("buffers", "waits"), [(1, "012345"), (2, "001234"), (3, "001234")])
def test_weights_arrive_while_the_last_sublayer_computes(tonsor, buffers, waits):
    overlap = Program(tonsor.path.parent / "tests/cuda/cuda_overlap")
    assert overlap(buffers).stdout.split() == list(waits)


def test_a_fault_at_any_stage_is_reported_once(tonsor, mixture, data, usage):
    """The first calls open the card, and each of them is tried. The last ones close it."""
    words = ["eval", mixture, *data, *GPU]
    tonsor(*words, env=usage.env)
    calls = usage.take()[0]["calls"]
    for call in [*range(1, 14), *range(14, calls - 300, calls // 12)]:
        report = tonsor.json(*words, env=usage.env | {"STANDIN_FAIL_AT": call}, status=2)
        assert codes(report, "error") == ["device-failed"], call
        assert "perplexity" not in report
        assert usage.take()[0]["cards"][0]["leaked_bytes"] == 0


def test_a_cut_resumes_after_a_fault(tonsor, dense, data, tmp_path, usage):
    """Most of a job's calls are the check's, which comes first."""
    flags = ["--count", 1, *data, *GPU]
    tonsor("generate", dense, "--prompt", "ā", "--max-tokens", 1, *GPU, env=usage.env)
    tonsor("drop", dense, tmp_path / "whole/out", *flags, env=usage.env)
    check, whole = (process["calls"] for process in usage.take())
    fault = {"STANDIN_FAIL_AT": check + (whole - check) * 4 // 5}

    words = ["drop", dense, tmp_path / "parent/out", *flags]
    report = tonsor.json(*words, env=fault, status=2)
    (error,) = findings(report, "error")
    assert error["code"] == "device-failed"
    assert "an injected fault" in error["message"] or "cusolver" in error["message"]
    assert "resumable" in codes(report, "note")
    assert not (tmp_path / "parent/out").exists()

    assert "resumed" in codes(tonsor.json(*words), "note")
    assert snapshot(tmp_path / "parent") == snapshot(tmp_path / "whole")


def test_ranks_take_the_cards_in_turn(tonsor, dense, data, tmp_path, usage):
    flags = ["--sparsity", "2:4", "--method", "sparsegpt", "--heal", *data]
    machine = usage.env | {"STANDIN_CARDS": 2, "STANDIN_MEMORY_MIB": 32}
    shared = ranks_beside(tonsor).json("prune", dense, tmp_path / "a", *flags, *GPU, env=machine)
    used = [[i for i, card in enumerate(p["cards"]) if card["peak_bytes"]] for p in usage.take()]
    assert sorted(used) == [[0], [0], [1]]
    alone = tonsor.json("prune", dense, tmp_path / "b", *flags)
    assert shared["kl_divergence"] == pytest.approx(alone["kl_divergence"], rel=0.01)
