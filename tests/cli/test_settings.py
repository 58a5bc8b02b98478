"""What --like and --set lend, change and refuse."""

import json

from harness.llama import Llama, read_config
from harness.program import codes, findings
from harness.tensors import Tensor
from harness.torchfile import write_torch


def test_a_lender_without_a_table_must_fit(tonsor, llama, tmp_path):
    weights, out = write_torch(tmp_path / "weights.pt", llama.tensors), tmp_path / "out"
    config = llama.config | {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    lender = tmp_path / "lender.json"
    lender.write_text(json.dumps(config | {"num_hidden_layers": 2}))
    tonsor.refuses("convert", weights, out, "--like", lender, says="num_hidden_layers")
    lender.write_text(json.dumps(config))
    tonsor("convert", weights, out, "--like", lender)
    assert read_config(out) == config


def test_a_lender_must_know_every_tensor_of_the_family(tonsor, llama, folder, tmp_path):
    norms = {
        f"model.layers.{layer}.self_attn.{part}_norm.weight": Tensor.of(range(8))
        for layer in range(3)
        for part in "qk"
    }
    weights = write_torch(tmp_path / "qwen3.pt", llama.tensors | norms)
    tonsor.refuses("convert", weights, tmp_path / "out", "--like", folder, says=["q_norm", "qwen3"])


def test_a_head_that_the_lender_lacks_is_warned_of(tonsor, llama, folder, tmp_path):
    score = {"score.weight": Tensor.of(range(48))}
    weights = write_torch(tmp_path / "reward.pt", llama.tensors | score)
    [warning] = findings(tonsor.json("inspect", weights, "--like", folder), "warning")
    assert "score.weight" in warning["message"]


def test_an_unused_lender_is_mentioned(tonsor, llama, folder, tmp_path):
    other = Llama(rms_norm_eps=0.25).save(tmp_path / "other")
    tonsor("convert", folder, tmp_path / "c.pt", "--to", "composer")
    for source in (folder, tmp_path / "c.pt"):
        report = tonsor.json("inspect", source, "--like", other)
        assert report["config"]["rms_norm_eps"] == llama.config["rms_norm_eps"]
        assert "skipped" in codes(report, "note")


def test_a_scaling_factor_does_not_pin_the_old_base(tonsor, tmp_path):
    llama = Llama(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    del llama.config["rope_theta"]
    source, out = llama.save(tmp_path / "llama"), tmp_path / "out"
    tonsor("convert", source, out, "rope_scaling.factor=4.0", "rope_theta=700.0")
    assert read_config(out)["rope_scaling"] == {"rope_type": "linear", "factor": 4.0}
    assert read_config(out)["rope_theta"] == 700


def test_a_word_is_not_a_flag(tonsor, folder):
    tonsor.refuses("inspect", folder, "tie_word_embeddings=no", says="tie_word_embeddings")


def test_a_mistyped_model_type(tonsor, folder):
    assert codes(tonsor.json("inspect", folder, "model_type=lama"), "warning") == ["unknown-key"]
