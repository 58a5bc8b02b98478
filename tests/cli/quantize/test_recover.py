"""--recover: distilling the original into each kind of cut."""

import signal

import pytest

from harness.faults import send
from harness.llama import read_weights
from harness.program import codes, snapshot

RECOVER = "--recover 1k"


def candidates(report):
    """The divergences of the recovered model and of the best before it."""
    *before, after = report["candidates"]
    assert after["recovered"]
    return after["kl_divergence"], min(each["kl_divergence"] for each in before)


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", "drop --blocks 1"),
        ("gpt_neox", "drop --count 1 --target attn --method similarity"),
        ("gemma2", "shear --ffn 48"),
        ("qwen3", "shear --hidden 48"),
        ("mixtral", "prune --sparsity 50% --method wanda"),
        ("llama", "quantize --type w3a16_asym --pure --method rtn"),
        ("gpt2", "quantize --type q4_1 --method rtn"),
        ("gpt2", "quantize --type w2a16 --format gptq --method rtn"),
        ("mixtral", "quantize --type q4_0 --method rtn"),
        ("gpt_neox", "drop --blocks 1 --no-heal --dtype fp8"),
    ],
)
def test_the_figures_are_the_files_and_better_than_without(run, source, family, words):
    report = run(source(family), f"{words} {RECOVER}")
    after, before = candidates(report)
    assert report["recovered"]
    assert after < before
    assert 1000 <= report["recovery"]["tokens"] < 1100


def test_zeros_stay_and_spared_matrices_do_too(run, source, tmp_path):
    words = "prune --sparsity 2:4 --method wanda --exclude self_attn"
    run(source(), words, "plain")
    assert run(source(), f"{words} {RECOVER}")["recovered"]
    plain, recovered = read_weights(tmp_path / "plain"), read_weights(tmp_path / "out")
    for name, tensor in plain.items():
        assert [x == 0 for x in tensor.values] == [x == 0 for x in recovered[name].values]
        assert (tensor != recovered[name]) == (".mlp." in name and name.endswith("weight"))


@pytest.mark.parametrize(("tokens", "changes"), [("1k", False), ("9k", True)])
def test_only_a_long_run_trains_the_embedding(run, source, tmp_path, tokens, changes):
    model = source(num_hidden_layers=2)
    assert run(model, f"prune --sparsity 2:4 --method magnitude --recover {tokens}")["recovered"]
    name = "model.embed_tokens.weight"
    assert (read_weights(model)[name] != read_weights(tmp_path / "out")[name]) == changes


def test_a_quantised_model_keeps_its_codes(run, source, tmp_path):
    words = "quantize --type w3a16_asym --method rtn"
    run(source(), words, "plain")
    assert run(source(), f"{words} {RECOVER}")["recovered"]
    plain, recovered = read_weights(tmp_path / "plain"), read_weights(tmp_path / "out")
    changed = {name.rsplit(".", 1)[1] for name in plain if plain[name] != recovered[name]}
    assert "weight_scale" in changed
    assert not changed & {"weight_packed", "weight_zero_point"}


def test_a_model_that_cannot_be_bettered_is_left_as_it_was(tonsor, run, source, tmp_path):
    """This drop takes a sublayer that an earlier one has zeroed."""
    tonsor("drop", source(), tmp_path / "zeroed", "--mlp", 1)
    report = run(tmp_path / "zeroed", f"drop --mlp 1 --no-heal {RECOVER}")
    assert not report["recovered"]
    assert "not-recovered" in codes(report, "warning")
    tonsor("diff", tmp_path / "zeroed", tmp_path / "out")


def test_without_data_the_original_writes_the_text(tonsor, source, tmp_path):
    flags = ["--blocks", 1, "--seq-len", 32, "--samples", 8, *RECOVER.split()]
    report = tonsor.json("drop", source(), tmp_path / "out", *flags)
    assert report["healed"]
    assert report["recovered"]
    assert "--recover 1000" in report["command"]


def test_a_time_sets_the_length(run, source):
    report = run(source(), "drop --blocks 1 --recover 0.1s")
    assert report["recovery"]["tokens"] > 0


def test_what_cannot_be_done_is_refused(tonsor, source, tmp_path):
    out = tmp_path / "out"
    tonsor.refuses("drop", source(), out, "--blocks", 1, "--recover", "soon", says="--recover")
    tonsor.refuses("shear", source(), out, "--masks", *RECOVER.split(), says="--recover")


def test_a_run_that_is_killed_resumes_to_the_same_bytes(faulty, source, text, tmp_path):
    def to(name):
        (tmp_path / name).mkdir(exist_ok=True)
        words = f"--type q4_0 --to gguf {RECOVER}".split()
        return ["quantize", source(), tmp_path / name / "out", *words, *text.flags]

    faulty(
        send("create=*/recovering.[01]", signal.SIGKILL, 2), *to("killed"), status=-signal.SIGKILL
    )
    findings = faulty("", *to("killed"), threads=2).json["findings"]
    assert any("resuming recovering after" in each["message"] for each in findings)
    faulty("", *to("whole"))
    assert snapshot(tmp_path / "killed") == snapshot(tmp_path / "whole")
