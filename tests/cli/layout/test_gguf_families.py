"""The newer architectures' files are read as their families where they fit, and by their names
where they do not. tests/interop holds their arithmetic to llama.cpp's."""

import pytest

from harness.families import save_family
from harness.gguf import BOOL, Gguf, Value
from harness.llama import read_weights, write_weights
from harness.program import codes, findings
from harness.quantize import Text

SETTINGS = {
    "deepseek_v3": {"rms_norm_eps": 1e-6},
    "gpt_oss": {},
    "qwen3_next": {"linear_key_head_dim": 12, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "gemma4_text": {},
    "cohere2": {},
}


def give_every_block_experts(folder):
    tensors = read_weights(folder)
    mixture = {name: t for name, t in tensors.items() if ".1.mlp." in name}
    tensors = {name: t for name, t in tensors.items() if ".mlp." not in name}
    for layer in range(3):
        tensors |= {name.replace(".1.", f".{layer}.", 1): t for name, t in mixture.items()}
    write_weights(folder, tensors)


@pytest.fixture
def theirs(tonsor, tmp_path):
    """Without the config that Tonsor embeds."""

    def make(family):
        source = save_family(family, tmp_path / "in", **SETTINGS[family])
        if family == "qwen3_next":
            give_every_block_experts(source)
        tonsor("convert", source, tmp_path / "ours.gguf", "--no-sync")
        file = Gguf.read(tmp_path / "ours.gguf")
        del file.keys["tonsor.config"]
        return file

    return make


@pytest.mark.parametrize("family", SETTINGS)
def test_read_as_its_family(tonsor, theirs, tmp_path, family):
    path = (file := theirs(family)).save(tmp_path / "theirs.gguf")
    tonsor("convert", path, tmp_path / "copy.gguf", "--no-sync")
    assert Gguf.read(tmp_path / "copy.gguf").tensors == file.tensors
    if family != "gpt_oss":  # whose YaRN llama.cpp rounds
        assert Text(tmp_path).divergence(tonsor, path, tmp_path / "in") < 1e-6


def without(name):
    return lambda file: file.tensors.pop(name)


def with_key(key, value):
    return lambda file: file.keys.update({key: value})


@pytest.mark.parametrize(
    ("family", "change", "says"),
    [
        ("deepseek_v3", without("blk.1.attn_k_b.weight"), "kv_b_proj"),
        ("deepseek_v3", without("blk.1.attn_v_b.weight"), "blk.1.attn_v_b"),
        ("deepseek_v3", with_key("deepseek2.attention.key_length_mla", 0), "in one matrix"),
        ("deepseek_v3", with_key("deepseek2.attention.head_count", 1 << 27), "do not fit"),
        ("deepseek_v3", with_key("deepseek2.expert_gating_func", 1), "with a softmax"),
        ("deepseek_v3", with_key("deepseek2.nextn_predict_layers", 1), "predict further"),
        ("qwen3_next", with_key("qwen3next.ssm.group_count", 4), "not a multiple"),
        ("qwen3_next", with_key("qwen3next.full_attention_interval", 3), "the tensor blk.1."),
        ("gemma4_text", with_key("gemma4.attention.shared_kv_layers", 2), "the tensor blk.1."),
        ("gemma4_text", without("rope_freqs.weight"), "no rope_freqs"),
        (
            "gpt_oss",
            with_key("gpt-oss.attention.sliding_window_pattern", Value(BOOL, [False, True, True])),
            "for each layer",
        ),
    ],
)
def test_what_does_not_fit_is_read_by_its_names(tonsor, theirs, tmp_path, family, change, says):
    change(file := theirs(family))
    report = tonsor.json("convert", file.save(tmp_path / "odd.gguf"), tmp_path / "copy.gguf")
    [note] = [note for note in findings(report, "note") if note["code"] == "unsupported"]
    assert says in note["message"]
    assert Gguf.read(tmp_path / "copy.gguf") == Gguf.read(tmp_path / "odd.gguf")


def test_its_own_keys_can_still_be_set(tonsor, theirs, tmp_path):
    path = theirs("cohere2").save(tmp_path / "theirs.gguf")
    tonsor("convert", path, tmp_path / "out.gguf", "--set", "context_length=77")
    assert Gguf.read(tmp_path / "out.gguf").value("cohere2.context_length") == 77


def test_prediction_layers_are_left_out(tonsor, tmp_path):
    source = save_family("deepseek_v3", tmp_path / "in", num_nextn_predict_layers=1)
    tensors = read_weights(source)
    last = {name.replace(".2.", ".3.", 1): t for name, t in tensors.items() if "layers.2." in name}
    write_weights(
        source, tensors | last | {"model.layers.3.enorm.weight": tensors["model.norm.weight"]}
    )
    assert "left-out" in codes(tonsor.json("convert", source, tmp_path / "out.gguf"), "note")
    file = Gguf.read(tmp_path / "out.gguf")
    assert file.value("deepseek2.block_count") == 3
    assert not [name for name in file.tensors if name.startswith("blk.3.")]
