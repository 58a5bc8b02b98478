"""A family's tensors in a form that its table lacks are taken as of no known family."""

import json

import pytest

from harness.families import save_family
from harness.llama import read_config, read_weights
from harness.program import codes
from harness.tensors import write_safetensors


def renamed(folder, old, new, metadata=None):
    tensors = {name.replace(old, new): t for name, t in read_weights(folder).items()}
    write_safetensors(folder / "model.safetensors", tensors, metadata)
    return folder


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gpt_oss", "experts.down_proj", "experts.down_projs.0"),
        ("llama4_text", "experts.down_proj", "experts.down_proj.weight"),
        ("qwen3_next", "model.layers", "transformer.h"),
    ],
)
def test_it_still_loses_blocks(tonsor, tmp_path, family, old, new):
    source = renamed(save_family(family, tmp_path / "in"), old, new, {"format": "mlx"})
    report = tonsor.json("inspect", source)
    assert report["family"] is None
    assert "other-form" in codes(report, "note")
    tonsor("drop", source, tmp_path / "out", "--blocks", 2)
    assert read_config(tmp_path / "out")["num_hidden_layers"] == 2
    tonsor.refuses("generate", source, code="unsupported")


def test_a_wrapper_of_an_unknown_decoder_says_so(tonsor, tmp_path):
    source = save_family("llama", tmp_path / "in")
    config = {"model_type": "llava", "text_config": read_config(source) | {"model_type": "other"}}
    (source / "config.json").write_text(json.dumps(config))
    tonsor.refuses("generate", source, code="unsupported", says=["whose decoder"])


def test_a_damaged_model_is_no_such_form(tonsor, tmp_path):
    source = renamed(save_family("gpt_oss", tmp_path / "in"), "model.layers.1.mlp.router", "other")
    tonsor.refuses("inspect", source, code="missing-tensor")
