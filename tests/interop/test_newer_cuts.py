"""Each of the newer families is scored, cut, quantised and distilled, and transformers finds in the
result what Tonsor reported."""

import json
import re

import pytest
import safetensors.torch
import torch

import judge
import newer_families
import published
from harness.manual import SPAN, table
from newer_families import DECODERS, WRAPPERS
from test_cuts import LENGTH, Text, divergence, load, perplexity

SUPPORT = {
    model_type: row
    for row in table("docs/families.md", "Running and cutting")
    for model_type in SPAN.findall(row["`model_type`"])
}
LIKE_OTHERS = {"baichuan-7b", "baichuan-13b", "baichuan2-7b", "deepseek_v2", "olmo3", "ministral3"}
LIKE_OTHERS |= {"qwen3_5_text", "opt"}
NOT_LINEAR = r"embed|lm_head|router|\.gate\.|expert_gate|conv1d|bias|project_|model_projection"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module", params=sorted(DECODERS.keys() - LIKE_OTHERS))
def source(request, tmp_path_factory):
    return newer_families.saved(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def cut(tonsor, command, source, out, *flags, text):
    """Returns the report, once transformers has borne it out."""
    report = tonsor.json(command, source, out, *flags, *text.flags, "--force", "--no-sync")
    wanted = perplexity(load(out), text.held_out)
    assert report["perplexity_after"] == pytest.approx(wanted, rel=1e-3)
    stored = sum(tensor.numel() for tensor in judge.weights(out).values())
    assert report["parameters"] == stored
    return report


def shape_for(source):
    """Less of everything that the family can lose."""
    row = SUPPORT[load(source).config.model_type]
    flags = ["--ffn", 16] + (["--heads", 4] if row["Shear heads"] == "yes" else [])
    return flags + (["--hidden", 44] if row["Shear hidden"] == "yes" else [])


@torch.no_grad()
def test_scores(tonsor, source, text):
    model, wanted = load(source), []
    for block in published.blocks_of(model):
        block.register_forward_hook(
            lambda _, x, y: wanted.append(published.mean_cosine(x[0], published.first_of(y)))
        )
    model(text.calibration, use_cache=False)
    found = tonsor.json("score", source, *text.flags)["similarity"]["block"]
    assert found == pytest.approx(wanted, abs=1e-4)


def test_pruning(tonsor, source, text, out):
    cut(tonsor, "prune", source, out, "--sparsity", "2:4", "--method", "wanda", text=text)
    assert tonsor.json("inspect", out, "--sparsity")["sparsity_pattern"] == "2:4"
    before = judge.weights(source)
    for name, weight in judge.weights(out).items():
        if weight.ndim < 2 or re.search(NOT_LINEAR, name):
            assert torch.equal(weight, before[name]), name
            continue
        is_transposed = weight.ndim == 3 and re.search("oss|llama4", source.name)
        runs = (weight.mT if is_transposed else weight).unflatten(-1, (-1, 4))
        assert torch.all((runs == 0).sum(-1) == 2), name


def test_healing_and_distilling_bring_a_narrower_model_nearer(tonsor, source, text, out):
    """Gemma 4's mixture has little to gain, and overfits so short a text."""
    if "gemma4_text-moe" in source.name:
        text = Text(out.parent, samples=200)
    base, apart = load(source), []
    for way in (["--no-heal"], ["--heal"], ["--recover", 40 * LENGTH]):
        cut(tonsor, "shear", source, out, *shape_for(source), *way, text=text)
        apart.append(divergence(load(out), base, text.calibration))
    assert apart[1] < 0.9 * apart[0]
    assert apart[2] <= apart[1]


@pytest.mark.parametrize(
    "name", ["deepseek_v3", "baichuan2-13b", "phi", "qwen3_5_moe_text", "gemma4_text", "llama4"]
)
def test_quantising(tonsor, text, out, tmp_path, name):
    source = newer_families.saved(tmp_path / "in", name)
    flags = ["--type", "w4a16", "--group-size", -1, *text.flags, "--no-sync"]
    report = tonsor.json("quantize", source, out, *flags)
    tonsor("convert", out, dense := tmp_path / "dense", "--dtype", "f32", "--no-sync")
    wanted = perplexity(load(dense), text.held_out)
    assert report["perplexity_after"] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrappers_decoder_is_cut_and_its_tower_is_left(tonsor, text, tmp_path, out, name):
    source = newer_families.saved(tmp_path / "in", name)
    cut(tonsor, "shear", source, out, *shape_for(source), "--recover", 8 * LENGTH, text=text)
    before, after = (
        {k: v for k, v in judge.weights(folder).items() if re.search("vis|projector", k)}
        for folder in (source, out)
    )
    assert before
    judge.assert_same_bits(after, before)


def in_mxfp4(folder):
    """gpt-oss as it is published, with random codes for its experts."""
    newer_families.saved(folder, "gpt_oss", hidden_size=64, intermediate_size=96)
    tensors, generator = judge.weights(folder), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, how = (experts, outputs, inputs // 32), {"generator": generator}
        tensors[name + "_blocks"] = torch.randint(256, (*shape, 16), **how).byte()
        tensors[name + "_scales"] = torch.randint(121, 124, shape, **how).byte()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "words", ["drop --count 2 --no-heal", "shear --experts 4 --no-heal", "shear --ffn 64"]
)
def test_gpt_oss_in_mxfp4(tonsor, text, tmp_path, out, words):
    source, (command, *flags) = in_mxfp4(tmp_path / "in"), words.split()
    report = tonsor.json(command, source, out, *flags, *text.flags)
    for folder, key in (source, "perplexity_before"), (out, "perplexity_after"):
        wanted = perplexity(judge.load(folder).float(), text.held_out)
        assert report[key] == pytest.approx(wanted, rel=1e-3)
    assert any(name.endswith("_blocks") for name in judge.weights(out)) == ("--no-heal" in flags)
