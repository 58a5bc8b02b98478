"""A run that is stopped, has little memory, or diverges."""

import json
import re
import signal

import pytest

from harness.cuts import save_runnable
from harness.faults import later, send
from harness.llama import Llama, read_weights
from harness.program import codes, findings, snapshot

SAVE = "create=*/training.[01]"


@pytest.fixture(scope="module")
def options(domains, teacher):
    steps = ["--tokens", 9 * 32, "--batch-tokens", 32, "--eval-interval", 2, "--save-interval", 2]
    return [*domains, "--teacher", teacher, *steps]


@pytest.fixture(scope="module")
def whole(tonsor, source, options, new_folder):
    """What the destination's parent holds after a run that nothing disturbed."""
    tonsor("train", source, (parent := new_folder("whole")) / "out", *options, "--threads", 3)
    return snapshot(parent)


def test_a_run_that_is_killed_again_and_again_gives_the_same_bytes(
    faulty, source, options, out, whole
):
    for _ in range(4):
        faulty(send(SAVE, signal.SIGKILL, 2), "train", source, out, *options, status=-9)
    report = faulty("", "train", source, out, *options).json
    assert "resuming training after 8 of" in json.dumps(report["findings"])
    assert snapshot(out.parent) == whole


def test_an_interrupted_run_resumes_and_shows_its_own_rate(faulty, source, options, out, whole):
    words = ["train", source, out, *options]
    report = faulty(send(SAVE, signal.SIGINT, 3), *words, status=2).json
    assert "resumable" in codes(report, "note")
    log = faulty(later(10), *words, "--progress").stderr
    assert snapshot(out.parent) == whole
    shares, rates = zip(*re.findall(r"loss \S+ +(\d+)% of 288 tokens +(\d+)/s", log), strict=True)
    assert shares == ("78", "89", "100")
    assert max(map(int, rates)) <= 32 // 10


def test_another_teacher_starts_afresh(faulty, source, options, out):
    faulty(send(SAVE, signal.SIGKILL, 2), "train", source, out, *options, status=-9)
    report = faulty("", "train", source, out, *options, "--teacher", source).json
    assert "differs in its teacher" in json.dumps(report["findings"])


def test_the_least_memory_gives_the_same_bytes(tonsor, data, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 400, "num_hidden_layers": 2}
    source = save_runnable(Llama(vocab_size=256, **sizes), tmp_path / "source")
    options = [*data, "--tokens", 64, "--batch-tokens", 32, "--threads", 1]
    memory = ["--memory", "1MB"]
    while error := findings(
        report := tonsor.json("train", source, tmp_path / "a", *options, *memory, status=None),
        "error",
    ):
        memory = re.search(r"--memory \d+MB", error[0]["fix"])[0].split()
    assert "streamed" in json.dumps(report["findings"])
    tonsor("train", source, tmp_path / "b", *options)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


# Decay multiplies each matrix by about -30 in a step.
DIVERGING = ["--lr", 0.001, "--weight-decay", 31000, "--schedule", "constant", "--warmup", 0]


def test_the_last_good_weights_are_kept_beside_the_destination(tonsor, source, data, out, tmp_path):
    options = [*data, *DIVERGING, "--batch-tokens", 16, "--save-interval", 1, "--tokens", 16 * 50]
    error = tonsor.refuses("train", source, out, *options, code="not-finite")
    failed, good = map(int, re.findall(r"step (\d+)", error["message"]))
    assert good == failed - 2 > 0
    assert [path.name for path in out.parent.iterdir()] == [f"out.step-{good}"]
    kept = out.with_name(f"out.step-{good}")
    assert error["message"].endswith(str(kept))
    before, after = (read_weights(m)["model.layers.0.mlp.up_proj.weight"] for m in (source, kept))
    growth = max(map(abs, after.values)) / max(map(abs, before.values))
    assert growth == pytest.approx(30.0**good, rel=0.01)
    tonsor.refuses("train", source, out, *options, says=f"out.step-{good}-2")


def test_without_a_checkpoint_nothing_is_kept(tonsor, source, data, out):
    options = [*data, *DIVERGING, "--batch-tokens", 16, "--save-interval", 50, "--tokens", 16 * 50]
    tonsor.refuses("train", source, out, *options, code="not-finite", says="the source's")
    assert not snapshot(out.parent)
