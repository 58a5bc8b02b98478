"""FP8 in Meta's and Hugging Face's forms, checked against PyTorch's arithmetic."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations import fbgemm_fp8

import judge
import meta_judge
import newer_families
from harness.llama import read_config
from harness.program import codes

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FP8 = torch.float8_e4m3fn


def everywhere(name):
    return name.endswith("_proj.weight")


def as_meta_has_it(name):
    return ".1.mlp." in name


def by_rows(weight):
    scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    return (weight.float() / scale).to(FP8), scale


def quantized(tensors, chosen):
    result = dict(tensors)
    for name in filter(chosen, tensors):
        result[name], result[f"{name}_scale"] = by_rows(tensors[name])
    return result


def products(tensors, block=None):
    """The float32 values of all that is in FP8."""
    values = {}
    for name, weight in tensors.items():
        if weight.dtype != FP8:
            continue
        grid = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
        grid = (grid.float() - 127).exp2() if grid.dtype == torch.uint8 else grid.float()
        if block:
            grid = grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            grid = grid[: weight.shape[0], : weight.shape[1]]
        values[name] = weight.float() * grid
    return values


def in_bf16(tensors):
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def save(folder, model, tensors, scheme):
    folder.mkdir()
    config = model.config.to_diff_dict() | {"quantization_config": scheme, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def model():
    return judge.random_model(dtype=torch.bfloat16, rope_theta=5e5, intermediate_size=192)


def logits_with(model, values):
    model.float().load_state_dict(values, strict=False)
    # The rotary buffer has been rounded to bf16 along with the weights.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return judge.logits_of(model)


# ---- The specimen --------------------------------------------------------------------------------


@pytest.mark.parametrize("flags", [[], ["--dtype", "bf16"]])
def test_the_specimen_is_dequantised(tonsor, specimens, assert_logits, tmp_path, flags):
    expected, out = specimens / "meta-fp8-expected", tmp_path / "out"
    report = tonsor.json("convert", specimens / "meta-fp8-rank-folders", out, *flags)
    assert ("dequantized" in codes(report, "warning")) == (not flags)
    judge.assert_same_bits(judge.weights(out), judge.weights(expected))
    assert_logits(out, judge.logits(expected))


def test_the_specimen_is_repaired(tonsor, specimens, tmp_path):
    source, out = specimens / "meta-fp8-rank-folders/original", tmp_path / "out"
    tonsor("convert", source.parent, out, "--to", "meta")
    for rank in range(4):
        parts = map(judge.load_torch, (source / f"consolidated.0{rank}").iterdir())
        union = {name: tensor for part in parts for name, tensor in part.items()}
        judge.assert_same_bits(judge.load_torch(out / f"consolidated.0{rank}.pth"), union)
        judge.assert_same_bits(
            *(judge.load_torch(f / f"fp8_scales_{rank}.pt") for f in (out, source))
        )


# ---- Hugging Face's forms ------------------------------------------------------------------------


def blocks(size, **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": size} | more


def compressed(strategy, **more):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy} | more
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
ROWS = (1, 1000)
FORMS = {  # the config, the block (None: a scalar) and the scales' dtype
    "fbgemm": (FBGEMM, ROWS, torch.float32),
    "blocks": (blocks([16, 8]), (16, 8), torch.float32),
    "ragged": (blocks([32, 40]), (32, 40), torch.float32),
    "unstated": ({"quant_method": "fp8"}, (128, 128), torch.float32),
    "scalar": (blocks(None), None, torch.float32),
    "ue8m0": (blocks([32, 40], scale_fmt="ue8m0"), (32, 40), torch.float8_e8m0fnu),
    "ue8m0-bytes": (blocks([1, 8], scale_fmt="ue8m0"), (1, 8), torch.uint8),
    "compressed-tensor": (compressed("tensor"), (1000, 1000), torch.float16),
    "compressed-channel": (compressed("channel"), ROWS, torch.bfloat16),
    "compressed-block": (compressed("block", block_structure=[32, 40]), (32, 40), torch.bfloat16),
}


def in_form(model, form, chosen=everywhere):
    """Random codes, and scales that all differ."""
    scheme, block, dtype = FORMS[form]
    torch.manual_seed(0)
    tensors = dict(model.state_dict())
    for name in list(filter(chosen, tensors)):
        shape = tensors[name].shape
        grid = [-(-length // size) for length, size in zip(shape, block or ())]
        scale = torch.rand(grid) / 200 + 1e-3
        scale = torch.randint(116, 121, grid) if dtype == torch.uint8 else scale
        tensors[name] = (torch.randn(shape) * 80).clamp(-448, 448).to(FP8)
        tensors[name + ("_scale_inv" if scheme["quant_method"] == "fp8" else "_scale")] = scale.to(
            dtype
        )
        if form == "compressed-tensor":
            tensors[name.replace("weight", "input_scale")] = torch.ones(1)
    return tensors


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_kept_or_dequantised(tonsor, model, tmp_path, form):
    scheme, block, _ = FORMS[form]
    tensors = in_form(model, form)
    source = save(tmp_path / "source", model, tensors, scheme)
    tonsor("convert", source, kept := tmp_path / "kept")
    judge.assert_same_bits(judge.weights(kept), tensors)
    assert read_config(kept)["quantization_config"] == scheme

    values = products(tensors, block)
    for dtype in ("bfloat16", "float32"):
        tonsor("convert", source, out := tmp_path / dtype, "--dtype", dtype)
        wanted = {k: v.to(getattr(torch, dtype)) for k, v in (model.state_dict() | values).items()}
        judge.assert_same_bits(judge.weights(out), wanted)
        assert "quantization_config" not in read_config(out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers dequantises only on a CPU")
def test_blocks_mean_what_transformers_takes_them_to(tonsor, model, tmp_path):
    source = save(tmp_path / "source", model, in_form(model, "blocks"), FORMS["blocks"][0])
    tonsor("convert", source, tmp_path / "out", "--dtype", "bf16")
    judge.assert_same_bits(judge.weights(tmp_path / "out"), judge.load(source).state_dict())


def test_scales_that_are_absent_or_do_not_fit(tonsor, model, tmp_path):
    tensors, name = in_form(model, "fbgemm"), "model.layers.1.mlp.up_proj.weight_scale"
    source = save(tmp_path / "short", model, tensors | {name: torch.ones(5, 1)}, FBGEMM)
    tonsor.refuses("inspect", source, code="shape-mismatch", says=name)
    del tensors[name]
    source = save(tmp_path / "absent", model, tensors, FBGEMM)
    tonsor.refuses("convert", source, tmp_path / "out", "--dtype", "bf16", code="no-scales")


@pytest.mark.parametrize(
    ("form", "chosen", "exact"),
    [
        ("fbgemm", as_meta_has_it, True),
        ("compressed-channel", as_meta_has_it, True),
        ("scalar", as_meta_has_it, True),
        ("blocks", as_meta_has_it, False),
        ("fbgemm", everywhere, False),
    ],
)
def test_to_meta_in_fp8_where_that_is_exact(tonsor, model, tmp_path, form, chosen, exact):
    tensors, out = in_form(model, form, chosen), tmp_path / "out"
    source = save(tmp_path / "source", model, tensors, FORMS[form][0])
    report = tonsor.json("convert", source, out, "--to", "meta", "--mp", 2)
    assert ("dequantized" not in codes(report, "warning")) == exact
    assert (out / "fp8_scales_1.pt").exists() == exact
    values = products(tensors, FORMS[form][1])
    wanted = logits_with(model, values if exact else in_bf16(values))
    torch.testing.assert_close(meta_judge.logits(out), wanted, atol=3e-4, rtol=1e-4)


# ---- Quantising ----------------------------------------------------------------------------------


def assert_fits_fbgemm(folder, monkeypatch, kind=transformers.AutoModelForCausalLM):
    """Its kernels need a GPU, so this compares with the modules that transformers builds."""
    monkeypatch.setattr(fbgemm_fp8, "get_quantize_fp8_per_row", lambda: None)
    config = transformers.AutoConfig.from_pretrained(folder)
    scheme = transformers.FbgemmFp8Config.from_dict(config.quantization_config)
    assert (config.quantization_config["quant_method"], scheme.activation_scale_ub) == (
        "fbgemm_fp8",
        1200,
    )
    model = fbgemm_fp8.replace_with_fbgemm_fp8_linear(
        kind.from_config(config, dtype=torch.bfloat16), scheme.modules_to_not_convert, scheme, True
    )
    wanted = {name: (tensor.dtype, tensor.shape) for name, tensor in model.named_parameters()}
    assert {name: (t.dtype, t.shape) for name, t in judge.weights(folder).items()} == wanted


@pytest.mark.parametrize("tied", [False, True])
def test_quantising(tonsor, tmp_path, monkeypatch, tied):
    model = judge.random_model(dtype=torch.bfloat16, tie_word_embeddings=tied)
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    model.save_pretrained(source := tmp_path / "source")
    report = tonsor.json("convert", source, out := tmp_path / "out", "--dtype", "fp8")
    assert codes(report, "warning") == ["lossy"]
    judge.assert_same_bits(judge.weights(out), quantized(judge.weights(source), everywhere))
    assert_fits_fbgemm(out, monkeypatch)


def test_a_classifiers_head_is_left_alone(tonsor, model, tmp_path, monkeypatch):
    kind = transformers.AutoModelForSequenceClassification
    kind.from_config(model.config, dtype=torch.bfloat16).save_pretrained(tmp_path / "source")
    tonsor("convert", tmp_path / "source", tmp_path / "out", "--dtype", "fp8")
    assert_fits_fbgemm(tmp_path / "out", monkeypatch, kind)


@pytest.mark.parametrize("apart", [False, True])
def test_llama_4s_experts_stay_a_stack_of_floats(tonsor, tmp_path, monkeypatch, apart):
    newer_families.random_model("llama4_text", torch.bfloat16).save_pretrained(
        source := tmp_path / "in"
    )
    if apart:
        tonsor(
            "convert", source, source := tmp_path / "apart", "--dtype", "w8a16", "--group-size", -1
        )
    tonsor("convert", source, tmp_path / "out", "--dtype", "fp8")
    assert_fits_fbgemm(tmp_path / "out", monkeypatch)


def test_experts_are_left_alone(tonsor, tmp_path):
    judge.random_model("mixtral", torch.bfloat16).save_pretrained(source := tmp_path / "source")
    tonsor("convert", source, tmp_path / "out", "--dtype", "fp8")
    wanted = quantized(judge.weights(source), lambda name: "self_attn" in name)
    judge.assert_same_bits(judge.weights(tmp_path / "out"), wanted)


def test_quantising_for_meta_and_back(tonsor, model, tmp_path, monkeypatch):
    model.save_pretrained(source := tmp_path / "source")
    out, back = tmp_path / "out", tmp_path / "back"
    tonsor("convert", source, out, "--to", "meta", "--mp", 2, "--dtype", "fp8")
    tensors = quantized(judge.weights(source), as_meta_has_it)
    wanted = logits_with(model, products(tensors))
    torch.testing.assert_close(meta_judge.logits(out), wanted, atol=3e-4, rtol=1e-4)

    # Both ranks have the same scales for w2, so Hugging Face's form is exact.
    assert "dequantized" not in codes(tonsor.json("convert", out, back), "warning")
    judge.assert_same_bits(judge.weights(back), tensors)
    assert_fits_fbgemm(back, monkeypatch)


def test_quantising_again(tonsor, model, tmp_path):
    """What Meta's loader does not read in FP8 becomes bf16; the rest starts from float32."""
    tensors = in_form(model, "blocks")
    source = save(tmp_path / "source", model, tensors, FORMS["blocks"][0])
    report = tonsor.json("convert", source, tmp_path / "meta", "--to", "meta", "--dtype", "fp8")
    assert "lossy" in codes(report, "warning")
    tonsor("convert", tmp_path / "meta", tmp_path / "back")
    values = products(tensors, FORMS["blocks"][1])
    values |= in_bf16({name: t for name, t in values.items() if not as_meta_has_it(name)})
    wanted = quantized(model.state_dict() | values, as_meta_has_it)
    judge.assert_same_bits(judge.weights(tmp_path / "back"), wanted)
