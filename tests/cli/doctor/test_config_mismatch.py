"""A config and tensors that disagree."""

import pytest

from harness.doctor import UP, Encoder, edit_json, finding, healthy
from harness.program import codes


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"num_attention_heads": 12, "head_dim": 8}, ("num_attention_heads is 12", "say 6")),
        ({"num_attention_heads": 12}, ("num_attention_heads", 12, "num_attention_heads=6")),
        ({"num_key_value_heads": 6}, ("num_key_value_heads is 6", "say 2")),
        ({"hidden_size": 96}, ("hidden_size is 96", "say 48")),
        ({"intermediate_size": 64}, ("intermediate_size is 64", "say 56")),
        ({"vocab_size": 99}, ("vocab_size is 99", "say 100")),
        ({"num_hidden_layers": 2}, ("num_hidden_layers is 2", "have 3")),
        ({"num_hidden_layers": 4}, ("num_hidden_layers is 4", "have 3")),
        ({"layer_types": ["full_attention"] * 4}, ("layer_types has 4", "is 3")),
        ({"text_config": {"num_hidden_layers": 2, "layer_types": [""]}}, ("has 1", "is 2")),
    ],
)
def test_a_config_that_disagrees(broken, folder, change, says):
    edit_json(folder / "config.json", **change)
    broken(folder, "config-mismatch", *says)


@pytest.mark.parametrize(
    ("old", "new", "code", "says"),
    [
        ('"\n}', '",\n}', "bad-json", "comma"),
        ("{", "// mine\n{", "bad-json", "comment"),
        ("{", "<html>", "bad-json", "web page"),
        ("false", '"false"', "bad-config", "without quotes"),
        (": 48", ': "48"', "bad-config", "hidden_size"),
    ],
)
def test_a_config_edited_by_hand(broken, folder, old, new, code, says):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))
    broken(folder, code, says)


def test_a_class_that_holds_a_whole_model_keeps_its_names(opens, llama, tmp_path):
    llama.config["model_type"] = "shieldgemma2"
    llama.tensors = {f"model.{name}": tensor for name, tensor in llama.tensors.items()}
    assert codes(opens(llama.save(tmp_path / "shield")), "warning") == []


def test_widths_that_differ_by_layer(broken, llama, tmp_path):
    llama.tensors[UP] = llama.tensors[UP].rows(range(40))
    broken(llama.save(tmp_path / "llama"), "shape-mismatch", "intermediate_size is 56", UP, 40)


@pytest.mark.parametrize("name", ["lm_head.weight", UP, "model.norm.weight"])
def test_a_missing_tensor(broken, llama, tmp_path, name):
    del llama.tensors[name]
    broken(llama.save(tmp_path / "llama"), "missing-tensor", name, "random")


@pytest.mark.parametrize(("layers", "layer"), [(2, 0), (2, 1), (4, 0), (4, 2), (4, 3)])
def test_a_missing_tensor_in_a_family_without_a_table(tonsor, broken, tmp_path, layers, layer):
    model, name = Encoder(layers), f"bert.encoder.layer.{layer}.output.dense.weight"
    healthy(tonsor, model.save(tmp_path / "bert"))
    del model.tensors[name]
    broken(model.save(tmp_path / "bert"), "missing-tensor", name, "random")


@pytest.mark.parametrize(
    ("key", "said", "found"),
    [
        ("num_hidden_layers", 2, 3),
        ("num_hidden_layers", 4, 3),
        ("hidden_size", 16, 8),
        ("intermediate_size", 16, 12),
        ("vocab_size", 21, 20),
    ],
)
def test_a_wrong_config_in_a_family_without_a_table(tonsor, broken, tmp_path, key, said, found):
    folder = Encoder(**{key: said}).save(tmp_path / "bert")
    broken(folder, "config-mismatch", f"{key} is {said}", f"{key}={found}")
    healthy(tonsor, folder, "--set", f"{key}={found}")


def test_an_unheard_of_family_may_have_unequal_layers(tonsor, tmp_path):
    model, layer = Encoder(4, model_type="hybrid"), "bert.encoder.layer."
    del model.tensors[f"{layer}0.output.LayerNorm.weight"]
    healthy(tonsor, model.save(tmp_path / "a"))
    mixer = model.tensors.pop(f"{layer}2.attention.self.query.weight")
    report = tonsor.json("doctor", model.save(tmp_path / "b"))
    finding(report, "warning", "missing-tensor", f"{layer}2.attention.self.query.weight")
    model.tensors[f"{layer}2.mixer.weight"] = mixer
    healthy(tonsor, model.save(tmp_path / "c"))


@pytest.mark.parametrize("model_type", ["olmo", "olmo2"])
def test_an_untied_config_with_no_head_and_no_table_that_fits(broken, llama, tmp_path, model_type):
    llama.config["model_type"] = model_type
    del llama.tensors["lm_head.weight"]
    broken(llama.save(tmp_path / "olmo"), "missing-tensor", "lm_head", "random")
