"""Layers that predict further tokens are numbered on from the last block."""

import pytest

from harness.doctor import healthy
from harness.gguf import Gguf, small_llama
from harness.llama import Llama, read_config, read_weights
from harness.tensors import Tensor


def with_predictor(folder, stored=True, **config):
    llama = Llama(num_hidden_layers=5 if stored else 4)
    if stored:
        llama.tensors["model.layers.4.eh_proj.weight"] = Tensor.of(range(96))
    llama.config |= {"model_type": "glm4_moe_lite", "num_hidden_layers": 4} | config
    return llama.save(folder)


@pytest.mark.parametrize("config", [{"num_nextn_predict_layers": 1}, {"num_mtp_layers": 1}, {}])
def test_they_follow_the_blocks(tonsor, tmp_path, config):
    source, out = with_predictor(tmp_path / "source", **config), tmp_path / "out"
    healthy(tonsor, source)
    tonsor("drop", source, out, "--blocks", "1,3")
    before, after = read_weights(source), read_weights(out)
    for old, new in ((0, 0), (2, 1), (4, 2)):
        name = "model.layers.{}.mlp.up_proj.weight"
        assert after[name.format(new)] == before[name.format(old)]
    assert [name for name in after if "eh_proj" in name] == ["model.layers.2.eh_proj.weight"]
    assert read_config(out) == read_config(source) | {"num_hidden_layers": 2}
    healthy(tonsor, out)


def test_so_does_what_the_config_says_of_them(tonsor, tmp_path):
    kept = ["model.layers.1.mlp.gate", "model.layers.4.eh_proj"]
    source = with_predictor(
        tmp_path / "source",
        num_nextn_predict_layers=1,
        layer_types=["full_attention"] * 4 + ["sliding_attention"],
        quantization_config={"quant_method": "fp8", "modules_to_not_convert": kept},
    )
    tonsor("drop", source, tmp_path / "out", "--blocks", 1)
    config = read_config(tmp_path / "out")
    assert config["layer_types"] == ["full_attention"] * 3 + ["sliding_attention"]
    assert config["quantization_config"]["modules_to_not_convert"] == ["model.layers.3.eh_proj"]


def test_one_that_was_not_saved(tonsor, tmp_path):
    source = with_predictor(tmp_path / "source", stored=False, num_nextn_predict_layers=1)
    tonsor("drop", source, tmp_path / "out", "--blocks", 1)
    assert read_config(tmp_path / "out")["num_hidden_layers"] == 3


def test_they_are_no_blocks_and_excuse_no_others(tonsor, tmp_path):
    source = with_predictor(tmp_path / "source", num_nextn_predict_layers=1)
    tonsor.refuses("drop", source, tmp_path / "out", "--blocks", 4)
    error = ["--blocks", 1, "num_hidden_layers=3"]
    tonsor.refuses("drop", source, tmp_path / "out", *error, code="unsure")


def test_gguf_counts_them_among_the_blocks(tonsor, tmp_path):
    model = small_llama(layers=4, architecture="glm4moe")
    model.keys["glm4moe.nextn_predict_layers"] = 1
    source, out = model.save(tmp_path / "in.gguf"), tmp_path / "out.gguf"
    tonsor.refuses("drop", source, out, "--blocks", 3)
    tonsor("drop", source, out, "--blocks", 1)
    before, after = Gguf.read(source), Gguf.read(out)
    assert after.value("glm4moe.block_count") == 3
    assert after.tensors["blk.2.attn_q.weight"] == before.tensors["blk.3.attn_q.weight"]
