"""Configs are read, refused and mended as the real transformers would have them."""

import ast
import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import judge
import newer_families
from harness.llama import read_config
from harness.program import codes, findings
from harness.tensors import Tensor, read_safetensors, write_safetensors


def saved(folder, family, without=(), **keys):
    """A small model of the family, whose config is then rewritten."""
    settings = judge.FAMILIES.get(family, {"head_dim": 8}) | {"num_hidden_layers": 4}
    judge.random_model(family, **settings).save_pretrained(folder)
    return rewritten(folder, without, **keys)


def rewritten(folder, without=(), **keys):
    config = {key: value for key, value in read_config(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


def assert_read_alike(tonsor, source, tmp_path):
    """Tonsor finds no difference from the config as transformers restates it, nor does a copy."""
    model, restated, copy = judge.load(source), tmp_path / "restated", tmp_path / "copy"
    model.save_pretrained(restated)
    rewritten(restated, ["rope_theta", "partial_rotary_factor"])
    tonsor("diff", source, restated)
    tonsor("diff", source, restated, "--logits", "--seq-len", 12)
    tonsor("convert", source, copy)
    torch.testing.assert_close(judge.logits(copy), judge.logits_of(model), atol=0, rtol=0)


LINEAR = {"rope_type": "linear", "factor": 2.0}
NEWER = LINEAR | {"rope_theta": 50.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TWO = {"full_attention": NEWER, "sliding_attention": NEWER | {"factor": 3.0}}
READINGS = [
    ("llama", {"rope_scaling": NEWER, "rope_theta": 700.0}),
    ("llama", {"rope_scaling": {}, "rope_parameters": NEWER}),
    ("llama", {"rope_scaling": LINEAR | {"factor": 3.0}, "rope_parameters": NEWER}),
    ("llama", {"rope_scaling": {"factor": 3.0}, "rope_parameters": NEWER}),
    ("qwen2", {"rope_scaling": YARN, "original_max_position_embeddings": 8}),
    ("gpt_neox", {"partial_rotary_factor": 1.0, "rope_theta": 50.0}),
    ("gpt_neox", {"rotary_pct": 1.0, "rope_scaling": NEWER | {"partial_rotary_factor": 0.5}}),
    ("phi3", {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 0.75}}),
    ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}),
    ("gemma3_text", {"rope_scaling": {"factor": 8.0}, "rope_parameters": TWO}),
    ("mixtral", {"num_local_experts": 9, "num_experts": 4}),
    ("qwen3_moe", {"num_experts": 9, "num_local_experts": 4}),
    ("gpt2", {"n_head": 2, "num_attention_heads": 6}),
    (
        "ministral",
        {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"] * 2},
    ),
]


@pytest.mark.parametrize(("family", "keys"), READINGS)
def test_readings(tonsor, tmp_path, family, keys):
    source = saved(tmp_path / "source", family, ["rope_parameters", "rope_theta"], **keys)
    assert_read_alike(tonsor, source, tmp_path)


@pytest.mark.parametrize("keys", [{"rope_scaling": NEWER}, {"rope_parameters": YARN}])
def test_a_copy_is_for_both_versions(tonsor, tmp_path, assert_logits, keys):
    source = saved(tmp_path / "source", "mixtral", ["rope_parameters", "num_local_experts"])
    rewritten(source, num_experts=4, head_dim=8, **keys)
    tonsor("convert", source, tmp_path / "copy")
    assert_logits(tmp_path / "copy", judge.logits(source))


def loads(family, config):
    try:
        transformers.CONFIG_MAPPING[family].from_dict(json.loads(json.dumps(config)))
    except Exception:
        return False
    return True


# Each family that has a class in transformers, and a tiny model that has it.
MODELS = {name: name for name in judge.known_types() if name not in ("baichuan", "deepseek")}
MODELS |= {"qwen2_5_vl_text": "qwen2_5_vl", "qwen3_vl_text": "qwen3_vl"}


def fields_of(family):
    kind = transformers.CONFIG_MAPPING[family]
    passed_over = ("id2label", "label2id", "problem_type", "dtype", "transformers_version")
    return {f.name: f.default for f in dataclasses.fields(kind) if f.name not in passed_over}


# No arithmetic at inference depends on these, or the tensors show them.
IDLE = r".*(drop|dropout|_token_id|_range|_cache|_tp|_step|_std)|(summary|router|return|chunk)_.*"
IDLE += "|num_mtp_layers"


@pytest.mark.parametrize("family", MODELS)
def test_defaults(tonsor, tmp_path, family):
    """To a config that says nothing, each default is a value that it has already."""
    defaults = {key: value for key, value in fields_of(family).items() if value is not None}
    rope = getattr(transformers.AutoConfig.for_model(family), "rope_parameters", {})
    if "sliding_attention" in rope:
        defaults["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    for key, value in rope.get("full_attention", rope).items():
        if key in ("rope_theta", "partial_rotary_factor"):
            defaults[key] = value
        elif key not in ("rope_type", "type", "max_position_embeddings") and value:
            defaults[f"rope_scaling.{key}"] = value
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    write_safetensors(tmp_path / "model.safetensors", {"any": Tensor.of([0])})
    for key, value in defaults.items():
        if not re.fullmatch(IDLE, key):  # a flag that is absent is false, so it must not be true
            setting = f"{key}={value or True}"
            report = tonsor.json("inspect", tmp_path, setting, status=None)
            assert ("no-change" in codes(report, "note")) == bool(value), key


@pytest.mark.parametrize("family", MODELS)
def test_types(tonsor, tmp_path, family):
    """`doctor` names just those fields that transformers refuses, and a copy has none of them."""
    is_newer = MODELS[family] in newer_families.DECODERS | newer_families.WRAPPERS
    source = (newer_families.saved if is_newer else saved)(tmp_path / "source", MODELS[family])
    whole = read_config(source)
    config = whole.get("text_config", whole)
    changes = {
        "null": lambda _: None,
        "other kind of number": lambda v: {int: float, float: round, bool: int}.get(
            type(v), lambda x: x
        )(v),
    }
    for name, change in changes.items():
        wrong = {
            key: change(config.get(key, default)) for key, default in fields_of(family).items()
        }
        refused = {key for key in wrong if not loads(family, config | {key: wrong[key]})}
        rewritten(source, **wrong if config is whole else {"text_config": config | wrong})
        errors = findings(tonsor.json("doctor", source, status=1), "error")
        found = (re.search(r"refuses this config: [\w.]*?(\w+) is", e["message"]) for e in errors)
        named = {match[1] for match in found if match}
        assert named - {"head_dim"} == refused - {"head_dim"}, name
    tonsor("convert", source, tmp_path / "copy")
    judge.logits(tmp_path / "copy")


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_gemma_is_sheared_only_to_shapes_that_load(tonsor, tmp_path, family):
    settings = {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 256}
    judge.random_model(family, head_dim=8, **settings).save_pretrained(
        source := tmp_path / "source"
    )
    few = ["--samples", 4, "--seq-len", 16, "--no-heal"]
    error = tonsor.refuses("shear", source, tmp_path / "out", "--heads", 5, *few, code="impossible")
    assert error["fix"].endswith("--heads 4 or --heads 6")
    for target in (["--heads", 6], ["--keep", 0.9], ["--keep", 0.8]):
        tonsor("shear", source, tmp_path / "out", *target, *few, "--force")
        judge.logits(tmp_path / "out")


def test_phi3_runs_without_its_published_code(tonsor, tmp_path):
    code = {"AutoModelForCausalLM": "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"}
    source = saved(tmp_path / "source", "phi3", auto_map=code)
    report = tonsor.json("diff", source, saved(tmp_path / "stock", "phi3"), "--logits")
    assert codes(report, "warning") == ["custom-code"]


def kept_in_f32():
    """Folder of transformers.models, module name and whether in bf16 too, from the source."""
    pattern = re.compile(r"^    _keep_in_fp32_modules(_strict)? = (\[.*?\])", re.M | re.S)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        text = path.read_text()
        for strict, names in pattern.findall(text) if "_keep_in_fp32" in text else []:
            yield from ((path.parent.name, name, bool(strict)) for name in ast.literal_eval(names))


def test_what_transformers_keeps_in_f32(tonsor, tmp_path):
    kept = list(kept_in_f32())
    assert len(kept) > 50
    types = {
        "blip_2": "blip-2",
        "inkling": "inkling_text",
        "granite_speech5": "granite_speech5_ctc",
    }
    for family in {family for family, _, _ in kept}:
        assert types.get(family, family) in transformers.CONFIG_MAPPING
        strict = {
            f"model.{name}{'' if 'bias' in name else '.weight'}": s
            for f, name, s in kept
            if f == family
        }
        (folder := tmp_path / family).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": types.get(family, family)}))
        write_safetensors(folder / "model.safetensors", dict.fromkeys(strict, Tensor.of([0.1])))
        for dtype in ("f16", "bf16"):
            tonsor("convert", folder, out := tmp_path / f"{family}-{dtype}", "--dtype", dtype)
            found = {
                name: t.dtype for name, t in read_safetensors(out / "model.safetensors").items()
            }
            assert found == {n: "f32" if s or dtype == "f16" else dtype for n, s in strict.items()}
