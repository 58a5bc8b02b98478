"""Publishers' configs and files differ from those that transformers writes. Each quirk is put into
a tiny model here, which Tonsor must still run as transformers does."""
# ruff: noqa: F811

import json

import pytest
import safetensors.torch
import torch
import transformers

import judge
from harness.llama import read_config
from harness.program import codes
from newer_families import WRAPPERS, YARN, random_model, saved
from test_configs import rewritten
from test_engine import agrees, reference  # noqa: F401

NEWER_KEYS = ["rope_parameters", "layer_types", "per_layer_config", "head_dim"]
OLDER_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 32}
OLDER_YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707}
DEEPSEEK = {"rope_scaling": OLDER_YARN, "rope_theta": 10000, "moe_layer_freq": 1, "ep_size": 1}
DEEPSEEK |= {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
MROPE = {"mrope_section": [4, 2, 2], "mrope_interleaved": True, "rope_type": "default"}

# By a model of newer_families: what takes the place of NEWER_KEYS, and what else is left out.
QUIRKS = {
    "deepseek_v2-lite": (DEEPSEEK | {"scoring_func": "softmax"}, []),
    "deepseek_v3": (DEEPSEEK | {"topk_method": "noaux_tc"}, ["rope_interleave", "qk_head_dim"]),
    "gpt_oss": (
        {"rope_scaling": YARN | {"truncate": False}, "head_dim": 16, "experts_per_token": 2},
        [],
    ),
    "glm4_moe": ({"rope_theta": 1000000, "partial_rotary_factor": 0.5, "head_dim": 16}, []),
    "olmo3": ({"rope_theta": 500, "rope_scaling": YARN | {"attention_factor": 1.2}}, []),
    "cohere2": ({"rope_theta": 500, "sliding_window_pattern": 3, "rotary_pct": 1.0}, []),
    "phi": ({"partial_rotary_factor": 0.75, "rope_scaling": None}, []),
    "qwen3_next": ({"full_attention_interval": 3, "head_dim": 16, "rope_theta": 500}, []),
    "gemma3": (
        {"head_dim": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ["rms_norm_eps", "query_pre_attn_scalar", "hidden_activation", "sliding_window_pattern"],
    ),
    "llava": ({}, ["hidden_act", "rms_norm_eps", "tie_word_embeddings", "model_type"]),
    "qwen3_vl": ({"rope_scaling": MROPE, "rope_theta": 5000, "head_dim": 16}, []),
    "llama4": ({"no_rope_layers": [], "head_dim": 16, "rope_theta": 500.0}, ["moe_layers"]),
}


def with_decoder_keys(folder, without, keys):
    config = read_config(folder)
    if "text_config" not in config:
        return rewritten(folder, without, **keys)
    text = {k: v for k, v in config["text_config"].items() if k not in without}
    return rewritten(folder, text_config=text | keys)


def with_weights(folder, change):
    weights = change(judge.weights(folder))
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_read_alike(agrees, tonsor, folder):
    """Nor does `diff` find a difference from the config as transformers restates it."""
    agrees(folder, model := reference(folder))
    model.save_pretrained(restated := folder.with_name("restated"))
    tonsor("diff", folder, restated)


@pytest.mark.parametrize("name", QUIRKS)
def test_older_and_terser_keys(agrees, tonsor, tmp_path, name):
    keys, without = QUIRKS[name]
    folder = with_decoder_keys(saved(tmp_path / "in", name), NEWER_KEYS + without, keys)
    assert_read_alike(agrees, tonsor, folder)


def test_gemma_4_names_its_larger_heads_global(agrees, tonsor, tmp_path):
    keys = {"global_head_dim": 16, "num_global_key_value_heads": 1}
    folder = saved(tmp_path / "in", "gemma4_text-moe")
    assert_read_alike(agrees, tonsor, with_decoder_keys(folder, ["per_layer_config"], keys))


def test_diff_sees_the_settings_of_a_tower(tonsor, tmp_path):
    a, b = (saved(tmp_path / side, "llava") for side in "ab")
    report = tonsor.json("diff", a, rewritten(b, vision_feature_layer=-1), status=1)
    assert [each["name"] for each in report["differences"]] == ["vision_feature_layer"]


def test_qwen_2_5_vl_is_flat(agrees, tonsor, tmp_path):
    text = read_config(folder := saved(tmp_path / "in", "qwen2_5_vl"))["text_config"]
    text = {k: v for k, v in text.items() if k not in [*NEWER_KEYS, "model_type"]}
    text["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 1, 1]}
    agrees(rewritten(folder, ["text_config"], **text))
    tonsor("convert", folder, tmp_path / "alone", "--text-only")
    torch.testing.assert_close(judge.logits(tmp_path / "alone"), judge.logits(folder))
    tonsor("drop", folder, tmp_path / "fewer", "--blocks", 1)
    wanted = judge.logits_of(judge.skipping(judge.load(folder), blocks=[1]))
    torch.testing.assert_close(judge.logits(tmp_path / "fewer"), wanted)


def test_kimi_k2_is_a_deepseek(agrees, tmp_path):
    model = reference(folder := saved(tmp_path / "in", "deepseek_v3"))
    agrees(rewritten(folder, model_type="kimi_k2", auto_map=DEEPSEEK["auto_map"]), model)


def test_llama_4_has_a_number_for_a_flag(agrees, tonsor, tmp_path):
    model = reference(folder := saved(tmp_path / "in", "llama4"))
    agrees(with_decoder_keys(folder, [], {"attn_temperature_tuning": 4}), model)
    tonsor("convert", folder, tmp_path / "out")
    agrees(folder, reference(tmp_path / "out"))


def test_mistral_small_is_tied_by_default_and_has_a_head(agrees, tonsor, tmp_path):
    folder = saved(tmp_path / "in", "mistral3", model_type="mistral", rope_parameters=None)
    head = {"language_model.lm_head.weight": torch.randn(256, 48, generator=torch.manual_seed(0))}
    agrees(rewritten(with_weights(folder, lambda w: w | head), ["tie_word_embeddings"]))
    tonsor("convert", folder, tmp_path / "alone", "--text-only")
    agrees(folder, reference(tmp_path / "alone"))


def test_opt_350m_has_no_prefix(agrees, tmp_path):
    folder = saved(tmp_path / "in", "opt-350m", tie_word_embeddings=True)
    agrees(with_weights(folder, lambda w: {k.removeprefix("model."): v for k, v in w.items()}))


@pytest.mark.parametrize("name", WRAPPERS)
def test_who_decides_the_tie(tonsor, tmp_path, name):
    """As transformers loads it, so with the head left out wherever it is tied."""
    config = read_config(folder := saved(tmp_path / "in", name))
    config.pop("tie_word_embeddings", None)
    for inner in (False, True):
        config["text_config"]["tie_word_embeddings"] = inner
        (folder / "config.json").write_text(json.dumps(config))
        with torch.device("meta"):
            loaded = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForImageTextToText.from_config(loaded)
        report = tonsor.json("inspect", folder, status=None)
        lacks_head = "missing-tensor" in codes(report, "error")
        assert bool(model.all_tied_weights_keys) == (not lacks_head and report["tied"]), inner


@pytest.mark.parametrize("name", ["baichuan-7b", "baichuan-13b"])
def test_baichuan_without_its_code(agrees, tmp_path, name):
    (saved(tmp_path / "in", name) / "modeling_baichuan.py").unlink()
    agrees(tmp_path / "in")


@pytest.mark.parametrize("name", ["baichuan2-7b", "deepseek"])
def test_llm_drops_saves_keep_their_code(agrees, tonsor, tmp_path, name):
    model = reference(folder := saved(tmp_path / "in", name))
    module = f"modeling_dropped_{model.config.model_type}"
    (folder / f"modeling_{model.config.model_type}.py").rename(folder / f"{module}.py")
    code = {"AutoModelForCausalLM": f"{module}.{type(model).__name__}"}
    rewritten(folder, auto_map=code, drop_attn_list=[1], drop_mlp_list=[False] * 4 + [True])
    agrees(folder, judge.skipping(model, attn=[1], mlp=[4]))
    tonsor("drop", folder, out := tmp_path / "out", "--attn", 2)
    agrees(out, judge.skipping(model, attn=[2]))
    assert read_config(out)["auto_map"] == code
    assert (out / f"{module}.py").exists()


@pytest.mark.parametrize("name", ["gemma4", "qwen2_5_vl", "deepseek_v3", "opt"])
def test_a_trainers_state_dict_takes_the_config_of_its_like(tonsor, tmp_path, name):
    base = saved(tmp_path / "base", name)
    trained = judge.randomized(random_model(name), seed=1)
    torch.save(trained.state_dict(), state := tmp_path / "state.pt")
    tonsor("convert", state, out := tmp_path / "out", "--like", base)
    tonsor("patch", base, patched := tmp_path / "patched", "--update", state)
    for folder in (out, patched):
        torch.testing.assert_close(judge.logits(folder), judge.logits_of(trained))
    tonsor("diff", out, patched)
    assert tonsor.json("inspect", state, "--like", base)["family"]


def test_token_ids_that_only_the_text_config_has(tonsor, tmp_path):
    (folder := saved(tmp_path / "in", "qwen3_vl")).joinpath("generation_config.json").unlink()
    flags = ["generate", with_decoder_keys(folder, [], {"bos_token_id": 77}), "--max-tokens", 9]
    report = tonsor.json(*flags)
    assert report["prompt_tokens"] == [77]
    with_decoder_keys(folder, [], {"eos_token_id": report["tokens"][1]})
    assert len(tonsor.json(*flags)["tokens"]) <= 2 < len(report["tokens"])
