"""Mixtures whose experts MLX has stacked. tests/producers has mlx-lm itself write and load them."""

import shutil
from dataclasses import replace

import pytest

from harness.llama import read_config, read_weights
from harness.mlx import save_mixture
from harness.program import codes
from harness.tensors import write_safetensors
from harness.text import write_random_text

FAMILIES = ["mixtral", "qwen3_moe"]
UP = "model.layers.1.mlp.switch_mlp.up_proj"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "mlx"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("family", FAMILIES)
def test_floats_get_the_usual_names(tonsor, source, out, family):
    values = save_mixture(family, source, quantized=False)
    tonsor("convert", source, out)
    assert read_weights(out) == values


@pytest.mark.parametrize("family", FAMILIES)
def test_codes_are_decoded_and_stay_stacked(tonsor, tmp_path, source, out, family):
    values, dense = save_mixture(family, source), tmp_path / "dense"
    tonsor("convert", source, dense, "--dtype", "f32")
    assert read_weights(dense) == values
    tonsor("convert", source, out)
    assert read_weights(out) == read_weights(source)

    report = tonsor.json("inspect", source, "--tensors")
    assert {t["name"] for t in report["tensors"]} == read_weights(source).keys()
    assert report["tensor_count"] == len(report["tensors"])
    data = ["--data", write_random_text(tmp_path / "text.txt", 64), "--seq-len", 16]
    assert len({tonsor.json("eval", each, *data)["perplexity"] for each in (source, dense)}) == 1


def test_a_bare_file_takes_its_config_from_like(tonsor, tmp_path, source, out):
    save_mixture("mixtral", source)
    bare = shutil.copy(source / "model.safetensors", tmp_path)
    assert not codes(tonsor.json("convert", bare, out, "--like", source), "warning")
    assert read_weights(out) == read_weights(source)


def test_a_modules_settings_follow_its_block(tonsor, tmp_path, source, out):
    values = save_mixture("mixtral", source)
    tonsor("drop", source, out, "--blocks", 0)
    config = read_config(out)
    assert config["quantization"] == config["quantization_config"]
    tonsor("convert", out, tmp_path / "dense", "--dtype", "f32")
    name = "model.layers.{}.block_sparse_moe.experts.2.w2.weight"
    assert read_weights(tmp_path / "dense")[name.format(0)] == values[name.format(1)]


def test_damage_is_refused_by_name(tonsor, source, out):
    values = save_mixture("qwen3_moe", source)
    stored, single = read_weights(source), "model.layers.1.mlp.experts.3.up_proj.weight"
    parts = [f"{UP}.{ending}" for ending in ("weight", "scales", "biases")]
    words, scales = stored[parts[0]], stored[parts[1]]
    for code, says, changes in [
        ("no-scales", parts[1], {parts[1]: None}),
        ("shape-mismatch", UP, {parts[1]: scales.rows(range(4))}),
        ("shape-mismatch", UP, {parts[0]: replace(words, shape=(5 * 64, 4))}),
        ("missing-tensor", "experts.4.up_proj", {k: stored[k].rows(range(4)) for k in parts}),
        ("duplicate-tensor", single, {single: values[single]}),
    ]:
        damaged = {name: t for name, t in (stored | changes).items() if t is not None}
        write_safetensors(source / "model.safetensors", damaged)
        tonsor.refuses("convert", source, out, code=code, says=says)
