"""shear --learn-masks, by Tonsor's recipe and by LLM-Shearing's."""

import json
import shlex
import signal
from xml.etree import ElementTree

import pytest

from harness.faults import send
from harness.llama import read_config, read_weights
from harness.program import codes, snapshot

LEARN = "--learn-masks --tokens 1k"
PUBLISHED = f"{LEARN} --method shearing"
SHAPE = {"layers": 2, "hidden": 48, "heads": 2, "kv_heads": 1, "ffn": 40}
SIZES = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in SHAPE.items())


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", SIZES),
        ("qwen3", "--keep 70%"),
        ("gemma2", "--heads 2 --kv-heads 2 --no-heal"),
        ("gpt2", "--layers 2 --ffn 40"),
        ("mixtral", "--layers 2 --kv-heads 1"),
    ],
)
def test_the_default_is_nearer_the_original_than_the_cut_alone(run, source, family, sizes):
    plain = run(source(family), f"shear {sizes}", "plain")
    report = run(source(family), f"shear {sizes} {LEARN}")
    assert report["shape"] == plain["shape"]
    assert report["kl_divergence"] < plain["kl_divergence"]
    assert report["tokens"] == report["learning"]["tokens"] + report["recovery"]["tokens"] >= 1000
    (chosen,) = (each for each in report["candidates"] if each["chosen"])
    assert chosen["kl_divergence"] == min(each["kl_divergence"] for each in report["candidates"])
    assert any(each.get("learned_masks") for each in report["candidates"])


def test_the_published_recipe_reaches_exactly_the_shape(run, source, tmp_path):
    report = run(source(), f"shear {SIZES} {PUBLISHED} --tokens 4k")
    config = read_config(tmp_path / "out")
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size"
    assert [config[key] for key in keys.split()] == list(SHAPE.values())
    assert (report["method"], report["healed"]) == ("shearing", False)
    assert report["learning"]["tokens"] == report["tokens"] == 4000
    masks = report["learning"]["masks"]
    assert masks["ffn"]["target_sparsity"] == pytest.approx(1 - 40 / 96)
    assert masks["ffn"]["expected_sparsity"] == pytest.approx(1 - 40 / 96, abs=0.05)


@pytest.mark.parametrize(("batch", "overshoots"), [(512, False), (32, True)])
def test_masks_that_had_too_few_steps_are_warned_of(run, source, batch, overshoots):
    report = run(source(), f"shear --ffn 72 {PUBLISHED} --batch-tokens {batch}")
    assert (report["learning"]["masks"]["ffn"]["expected_sparsity"] > 0.25) == overshoots
    assert "not-converged" in codes(report, "warning")


def test_the_plot_has_both_runs(tonsor, source, text, tmp_path):
    words = ["shear", source(), tmp_path / "out", "--ffn", 40, *text.flags]
    words += ["--plot", plot := tmp_path / "loss.svg"]
    assert "does none" in tonsor(*words, status=2).stderr
    tonsor(*words, *LEARN.split())
    assert {"Masks", "Recovery"} <= set(ElementTree.parse(plot).getroot().itertext())


def test_reference_losses_shift_the_mix(tonsor, source, text, tmp_path):
    (other := tmp_path / "other.txt").write_bytes((text.folder / "all.txt").read_bytes()[::-1])
    flags = ["--data", text.folder / "all.txt", "--data", other, "--seq-len", 16, "--ffn", 40]
    flags += f"{PUBLISHED} --reference-loss all=9 --reference-loss other=1".split()
    domains = tonsor.json("shear", source(), tmp_path / "out", *flags)["domains"]
    assert [each["name"] for each in domains] == ["all", "other"]
    assert domains[1]["proportion"] > 0.99
    assert len(domains[0]["evaluations"]) == 4  # since more would take longer than the training


@pytest.mark.parametrize("recipe", [LEARN, PUBLISHED])
def test_zeros_stay(run, source, tmp_path, recipe):
    run(source(), "prune --sparsity 2:4 --method magnitude", "sparse")
    run(tmp_path / "sparse", f"shear --layers 2 {recipe}")
    for name, tensor in read_weights(tmp_path / "out").items():
        if name.endswith("proj.weight"):
            assert 2 * list(tensor.values).count(0) == len(tensor.values), name


@pytest.mark.parametrize(("recipe", "says"), [(LEARN, "fills in"), (PUBLISHED, "the zeros stay")])
def test_only_a_rotation_fills_zeros_in(run, source, tmp_path, recipe, says):
    run(source(), "prune --sparsity 2:4 --method magnitude", "sparse")
    report = run(tmp_path / "sparse", f"shear --hidden 48 {recipe}")
    assert [
        says in each["message"] for each in report["findings"] if each["code"] == "densified"
    ] == [True]


@pytest.mark.parametrize(
    "recipe", [f"{LEARN} --recover 200", f"{PUBLISHED} --lr 0.002 --batch-tokens 64 --seed 3"]
)
def test_the_record_has_a_command_that_makes_the_same_bytes(tonsor, run, source, tmp_path, recipe):
    run(source(), f"shear --ffn 40 {recipe}")
    words = shlex.split(json.loads((tmp_path / "out/tonsor-cut.json").read_text())["command"])
    tonsor(*[tmp_path / "again" if word == "OUT" else word for word in words[1:]])
    assert snapshot(tmp_path / "again") == snapshot(tmp_path / "out")


@pytest.mark.parametrize(
    ("recipe", "step"), [(LEARN, "learning"), (LEARN, "recovering"), (PUBLISHED, "learning")]
)
def test_a_run_that_is_killed_resumes_to_the_same_bytes(
    faulty, source, text, tmp_path, recipe, step
):
    def to(name):
        (tmp_path / name).mkdir(exist_ok=True)
        words = f"{SIZES} {recipe}".split()
        return ["shear", source(), tmp_path / name / "out", *words, *text.flags]

    kill = send(f"create=*/*{step}.[01]", signal.SIGKILL, 2)
    faulty(kill, *to("killed"), status=-signal.SIGKILL)
    findings = faulty("", *to("killed"), threads=2).json["findings"]
    assert any(f"{step} after" in each["message"] for each in findings)
    faulty("", *to("whole"))
    assert snapshot(tmp_path / "killed") == snapshot(tmp_path / "whole")


def test_a_time_sets_the_length_and_the_original_may_write_the_text(tonsor, source, tmp_path):
    flags = ["--ffn", 40, "--seq-len", 32, "--samples", 8, "--learn-masks", "--time", "0.01s"]
    report = tonsor.json("shear", source(), tmp_path / "out", *flags)
    assert min(report["learning"]["steps"], report["recovery"]["steps"]) > 0


@pytest.mark.parametrize(
    ("family", "words", "says"),
    [
        ("llama", "--ffn 40 --learn-masks", "how long"),
        ("llama", "--ffn 40 --tokens 1k", "--learn-masks"),
        ("llama", f"--masks {LEARN}", "only one"),
        ("llama", f"--ffn 40 {LEARN} --method wanda", "wanda"),
        ("llama", f"--ffn 40 {LEARN} --lr 0.1", "--method shearing"),
        ("llama", f"--ffn 40 {LEARN} --recover 1min", "in the same way"),
        ("llama", f"--ffn 32 {LEARN} --dtype w4a16", "tonsor quantize"),
        ("llama", f"--ffn 32 {LEARN} --format gptq", "tonsor quantize"),
        ("gpt2", f"--hidden 48 {LEARN}", "RMS"),
        ("mixtral", f"--ffn 40 {LEARN}", "experts"),
    ],
)
def test_what_cannot_be_done_is_refused(tonsor, source, tmp_path, family, words, says):
    tonsor.refuses("shear", source(family), tmp_path / "out", *words.split(), says=says)
    assert not snapshot(tmp_path)


def test_a_run_that_diverges_at_once_keeps_nothing(tonsor, source, text, tmp_path):
    words = [*f"--ffn 40 {PUBLISHED} --lr 1e30".split(), *text.flags]
    tonsor.refuses("shear", source(), tmp_path / "out", *words, says=["no checkpoint", "--lr"])
    assert not snapshot(tmp_path)


def test_a_run_that_diverges_later_keeps_its_last_checkpoint(tonsor, source, text, tmp_path):
    words = [*f"--ffn 40 --layers 2 {PUBLISHED} --tokens 8k --lr 10".split(), *text.flags]
    error = tonsor.refuses("shear", source(), tmp_path / "out", *words, code="not-finite")
    (kept,) = tmp_path.iterdir()
    assert kept.name.startswith("out.step-")
    assert error["message"].endswith(str(kept))
    assert (read_config(kept)["num_hidden_layers"], read_config(kept)["intermediate_size"]) == (
        2,
        40,
    )
