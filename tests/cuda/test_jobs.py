"""Each job gives on the GPU what it gives on the CPU. These run on a real card too."""

import re

import pytest

from harness.cuts import data_flags, save_runnable
from harness.families import FAMILIES, save_family
from harness.llama import Llama
from harness.program import findings, snapshot
from harness.tasks import read_lines, task_flags

GPU = ["--device", "cuda"]
# Relative. Sums differ in their order, and in bf16 that can tip the rounding of the next factor.
TOLERANCES = {"f32": 1e-5, "bf16": 1e-3}


def on_both(tonsor, *words):
    return tonsor.json(*words, "--device", "cpu"), tonsor.json(*words, *GPU)


def test_the_conformance_suite_passes(tonsor):
    """A card also gets the cases that take its products and factorisations in small parts."""
    report = tonsor.json("devices", "--check", *GPU)
    (cpu,) = tonsor.json("devices", "--check", "--device", "cpu")["devices"]
    (card,) = report["devices"]
    assert (card["kind"], card["failures"], report["passed"]) == ("cuda", 0, True)
    assert card["cases"] > cpu["cases"]


@pytest.mark.parametrize(
    ("family", "precision"),
    [(family, "bf16") for family in FAMILIES] + [(f, "f32") for f in ("gemma2", "gpt2", "mixtral")],
)
def test_eval(tonsor, tmp_path, family, precision):
    """Windows of 70 tokens cross the edges of attention's tiles."""
    _, text, *_ = data_flags(tmp_path / "text.txt")
    words = ["eval", save_family(family, tmp_path / "model"), "--data", text, "--seq-len", 70]
    cpu, gpu = on_both(tonsor, *words, "--precision", precision)
    assert (gpu["device"], gpu["precision"]) == ("cuda", precision)
    assert gpu["loss"] == pytest.approx(cpu["loss"], rel=TOLERANCES[precision])


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "gpt_oss", "baichuan", "qwen3_next", "llama4_text", "gemma4_text"]
)
def test_each_kind_of_attention_runs_and_trains(tonsor, tmp_path, family):
    """They have latent attention, sinks, ALiBi, the delta rule, chunks and borrowed keys."""
    source = save_family(family, tmp_path / "model")
    _, text, *_ = data_flags(tmp_path / "text.txt")
    data = ["--data", text, "--seq-len", 20]
    flags = [*data, "--tokens", 20, "--lr", 0.001, "--warmup", 0, "--precision", "f32"]
    cpu = tonsor.json("train", source, tmp_path / "cpu", *flags)
    gpu = tonsor.json("train", source, tmp_path / "gpu", *flags, *GPU)
    assert gpu["perplexity_before"] == pytest.approx(cpu["perplexity_before"], rel=1e-4)
    apart, moved = (
        tonsor.json("eval", other, "--against", tmp_path / "cpu", *data)["kl_divergence"]
        for other in (tmp_path / "gpu", source)
    )
    assert apart < 1e-4 * moved


def test_eval_against_another_model(tonsor, dense, mixture, data):
    cpu, gpu = on_both(tonsor, "eval", mixture, "--against", dense, *data, "--precision", "f32")
    for field in (
        "perplexity",
        "base_perplexity",
        "kl_divergence",
        "top1_agreement",
        "acceptance_rate",
    ):
        assert gpu[field] == pytest.approx(cpu[field], rel=1e-4)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_tasks(tonsor, tmp_path, precision):
    model = save_family("gemma2", tmp_path / "model")
    words = ["eval", model, *task_flags(tmp_path, ["arc_easy"], 3), "--precision", precision]
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    tonsor(*words, "--save-items", cpu)
    tonsor(*words, "--save-items", gpu, *GPU)
    for ours, theirs in zip(read_lines(gpu), read_lines(cpu), strict=True):
        wanted = pytest.approx(theirs["loglikelihoods"], rel=10 * TOLERANCES[precision])
        assert ours["loglikelihoods"] == wanted


@pytest.mark.parametrize("temperature", [0, 1])
def test_generate(tonsor, mixture, temperature):
    words = ["generate", mixture, "--prompt", "āĉēğħ", "--max-tokens", 12, "--precision", "f32"]
    cpu, gpu = on_both(tonsor, *words, "--temperature", temperature)
    assert gpu["tokens"] == cpu["tokens"]
    assert gpu["text"] == cpu["text"]


def test_score(tonsor, dense, data):
    cpu, gpu = on_both(tonsor, "score", dense, *data, "--precision", "f32")
    for kind, scores in cpu["similarity"].items():
        assert gpu["similarity"][kind] == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "precision", "cut"),
    [
        ("dense", "f32", "prune --sparsity 2:4"),
        ("dense", "f32", "prune --sparsity 0.5 --method sparsegpt"),
        ("dense", "bf16", "drop --count 1"),
        ("dense", "f32", "shear --hidden 36 --heads 4 --ffn 40"),
        ("dense", "f32", "prune --sparsity 2:4 --method magnitude --recover 100"),
        ("dense", "f32", "shear --hidden 36 --ffn 40 --learn-masks --tokens 64 --method shearing"),
        ("mixture", "f32", "prune --sparsity 2:4 --method wanda --heal"),
        ("mixture", "bf16", "prune --sparsity 2:4 --method sparsegpt --heal"),
    ],
)
def test_a_cut(tonsor, request, tmp_path, model, precision, cut):
    """Rounding can tip a close choice of what to cut. So the two results need not be equal, but
    they are far nearer to each other than to the source."""
    command, *flags = cut.split()
    source = request.getfixturevalue(model)
    data = request.getfixturevalue("data" if model == "dense" else "mixture_data")
    flags += [*data, "--precision", precision]
    cpu = tonsor.json(command, source, tmp_path / "cpu", *flags)
    gpu = tonsor.json(command, source, tmp_path / "gpu", *flags, *GPU)
    assert (gpu["device"], gpu["precision"]) == ("cuda", precision)
    assert gpu["healed"] == cpu["healed"] == ("--method" not in cut or "--heal" in cut)
    assert gpu["parameters"] == cpu["parameters"]
    assert gpu["kl_divergence"] == pytest.approx(cpu["kl_divergence"], rel=0.1)
    apart = tonsor.json("eval", tmp_path / "gpu", "--against", tmp_path / "cpu", *data)
    assert apart["kl_divergence"] < {"f32": 1e-3, "bf16": 0.3}[precision] * cpu["kl_divergence"]


@pytest.mark.parametrize("flags", ["w3a16_asym --group-size 8 --heal", "fp8 --method gptq"])
def test_quantize(tonsor, dense, data, tmp_path, flags):
    """Sums in another order round a few weights the other way."""
    cpu, cuda = (
        tonsor.json(
            *("quantize", dense, tmp_path / device, "--type", *flags.split(), *data),
            *("--device", device, "--precision", "f32"),
        )["kl_divergence"]
        for device in ("cpu", "cuda")
    )
    assert cuda == pytest.approx(cpu, rel=0.1)


def test_a_cut_has_the_same_bytes_in_any_order_of_threads(tonsor, dense, data, tmp_path):
    """A card chooses its own order, and the stand-ins take theirs from the seed."""
    for seed in (1, 2):
        words = ["drop", dense, tmp_path / str(seed), "--count", 1, *data, *GPU]
        tonsor(*words, "--threads", seed, env={"STANDIN_SEED": seed})
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2")


def least(tonsor, option, *words):
    """The least that the option may be, as the refusal of less gives it."""
    error = tonsor.refuses(*words, option, "1MB", code="too-little-memory")
    return [option, re.search(rf"pass {option} (\d+MB)", error["fix"])[1]]


def spills(report):
    return [each["message"] for each in findings(report, "note") if each["code"] == "spilling"]


def test_activations_spill_to_the_host_and_then_to_disk(tonsor, tmp_path):
    """They must pass 1 MB, to which the least memory is rounded up."""
    sizes = {"hidden_size": 600, "intermediate_size": 16, "head_dim": 4, "vocab_size": 256}
    wide = save_runnable(Llama(**sizes, num_hidden_layers=2), tmp_path / "wide")
    words = ["score", wide, *data_flags(tmp_path / "text.txt", samples=40), *GPU]
    on_card = tonsor.json(*words)
    words += least(tonsor, "--device-memory", *words)
    on_host = tonsor.json(*words)
    words += least(tonsor, "--memory", *words)
    on_disk = tonsor.json(*words, "--scratch", tmp_path)
    assert not spills(on_card)
    assert "kept in the host's memory" in spills(on_host)[0]
    assert "do not fit in --memory" in spills(on_disk)[0]
    assert on_disk["similarity"] == on_host["similarity"]
    for kind, scores in on_card["similarity"].items():
        assert on_host["similarity"][kind] == pytest.approx(scores, abs=1e-4)


def test_a_cut_needs_no_more_than_the_least_that_it_asks_for(tonsor, dense, data, tmp_path):
    words = ["shear", dense, tmp_path / "out", "--hidden", 36, *data, *GPU]
    limit = least(tonsor, "--device-memory", *words)
    assert not snapshot(tmp_path)
    assert tonsor.json(*words, *limit)["healed"]
