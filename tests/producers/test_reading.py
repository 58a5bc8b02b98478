"""Each producer quantises a model, and Tonsor must decode the values that the producer does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import bitsandbytes
import gptqmodel
import mlx.core as mx
import mlx_lm
import peft
import pytest
import safetensors.torch
import torch
import transformers
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
from modelopt.torch import export, quantization
from modelopt.torch.quantization.qtensor import NVFP4QTensor

import compress
import judge
from harness.llama import read_config
from harness.packed import FIXTURES
from harness.program import codes
from harness.text import write_byte_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 320}
KEPT = "model.layers.0.self_attn.k_proj."
TOKENS = torch.randint(3, 256, (8, 1, 64), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    judge.random_model("llama", torch.float16, **SIZES).save_pretrained(folder)
    return write_byte_tokenizer(folder)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "packed"


def keep(case, folder, values, module):
    """One module as the producer stored it, and under "values" what it decoded."""
    stored = judge.weights(folder)
    stored = {k: t for k, t in stored.items() if k.startswith(module) and not k.endswith("bias")}
    [value] = [t for name, t in values.items() if name.startswith(module)]
    config = {k: v for k, v in read_config(folder).items() if k.startswith("quantization")}
    config["quantization_config"].pop("meta", None)
    FIXTURES.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(
        stored | {"values": value.contiguous()},
        FIXTURES / f"{case}.safetensors",
        {"config": json.dumps(config)},
    )


@pytest.fixture
def decodes(tonsor, tmp_path, keeps_fixtures):
    """Checks every packed weight, bit for bit unless a tolerance is given."""

    def check(case, folder, values, rtol=0.0, module=KEPT):
        [dtype] = {str(t.dtype).removeprefix("torch.") for t in values.values()}
        tonsor("doctor", folder, "--deep")
        tonsor("convert", folder, tmp_path / "dense", "--dtype", dtype, "--force")
        dense = judge.weights(tmp_path / "dense")
        for name, wanted in values.items():
            torch.testing.assert_close(dense[name], wanted, rtol=rtol, atol=0)
        judge.load(tmp_path / "dense")
        assert "quantization_config" not in read_config(tmp_path / "dense")
        if keeps_fixtures and case:
            keep(case, folder, values, module)

    return check


# ---- GPTQ and AWQ


def loaded_with(folder, config):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def products_with_identity(model):
    packed = {name: m for name, m in model.named_modules() if hasattr(m, "qweight")}
    assert len(packed) == 7
    return {
        f"{name}.weight": m(torch.eye(m.in_features, dtype=torch.float16)).T.contiguous()
        for name, m in packed.items()
    }


GPTQ = {
    "gptq-4": {"bits": 4, "desc_act": False},
    "gptq-4-desc_act": {"bits": 4, "sym": False, "desc_act": True, "act_group_aware": False},
    "gptq-3": {"bits": 3, "sym": False},
    "gptq-2": {"bits": 2, "sym": False, "group_size": 16},
    "gptq-8": {"bits": 8, "sym": False, "group_size": -1, "act_group_aware": False},
    "gptq-v2": {"bits": 4, "sym": False, "format": "gptq_v2"},
    "gptq-dynamic": {"bits": 4, "dynamic": {r".*\.k_proj": {"bits": 8, "group_size": 16}}},
}


@pytest.mark.parametrize("case", GPTQ)
def test_gptqmodel(decodes, base, out, monkeypatch, case):
    monkeypatch.chdir(out.parent)  # where it leaves its logs
    settings = {"group_size": 32, "device": "cpu", "offload_to_disk": False} | GPTQ[case]
    model = gptqmodel.GPTQModel.load(str(base), gptqmodel.QuantizeConfig(**settings))
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in TOKENS])
    model.save(str(out))
    if "dynamic" in settings:  # which transformers does not follow
        model = gptqmodel.GPTQModel.load(str(out), device="cpu", backend="torch", dtype=torch.half)
        decodes(None, out, products_with_identity(model.model))
    else:
        config = transformers.GPTQConfig(settings["bits"], backend="torch")
        decodes(case, out, products_with_identity(loaded_with(out, config)))


def test_desc_act_is_repacked(tonsor, old, out):
    tonsor("convert", old / "ct-actorder", out, "--format", "gptq")
    assert read_config(out)["quantization_config"]["desc_act"]
    wanted = safetensors.torch.load_file(old / "ct-actorder.safetensors")
    found = products_with_identity(loaded_with(out, transformers.GPTQConfig(4, backend="torch")))
    torch.testing.assert_close(
        {k: t.bfloat16() for k, t in found.items()}, wanted, rtol=2**-7, atol=0
    )


def test_awq(decodes, base, out):
    """Its search needs a GPU, but its packer does not."""
    model = judge.load(base)
    for name, linear in compress.linears(model).items():
        groups = linear.weight.data.float().view(linear.out_features, -1, 32)
        scales = (groups.amax(2) - groups.amin(2)) / 15
        zeros = (-groups.amin(2) / scales).round()
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1).half()
        sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
        packed = AwqTorchLinear(4, 32, sym=False, desc_act=False, bias=False, **sizes)
        packed.pack(linear, scales.half(), zeros)
        model.set_submodule(name.removesuffix(".weight"), packed)
    model.config.quantization_config = transformers.AwqConfig(4, 32).to_dict()
    model.save_pretrained(out)
    config = transformers.AwqConfig(backend="torch_awq")
    decodes("awq", out, products_with_identity(loaded_with(out, config)))


# ---- compressed-tensors

GROUPS = {"strategy": "group", "group_size": 32}
CURRENT = {
    "ct-4": [GROUPS | {"num_bits": 4}],
    "ct-3-zero-points": [GROUPS | {"num_bits": 3, "symmetric": False}],
    "ct-8-rows": [{"num_bits": 8, "strategy": "channel"}],
    "ct-5-tensor": [{"num_bits": 5, "strategy": "tensor"}],
    "ct-w8a8": ["W8A8"],
    "ct-fp8": ["FP8"],
    "ct-nvfp4": ["NVFP4"],
    "ct-mxfp4": ["MXFP4A16"],
}
OLD = {
    "ct-3-unsplit": [GROUPS | {"num_bits": 3, "symmetric": False}],
    "ct-actorder": [GROUPS | {"num_bits": 4, "actorder": "group"}],
    "ct-bitmask": [None, "sparse-bitmask"],
    "ct-24-bitmask": [None, "sparse-24-bitmask"],
    "ct-24-bitmask-fp8": ["FP8_DYNAMIC", "sparse-24-bitmask"],
    "ct-24-bitmask-int8": ["W8A8", "sparse-24-bitmask"],
}


@pytest.mark.parametrize("case", CURRENT)
def test_compressed_tensors(decodes, base, out, case):
    # It rounds NVFP4's scale to bf16 before it multiplies.
    rtol = 2**-7 if "nvfp4" in case else 0
    decodes(case, out, compress.compress(base, out, *CURRENT[case]), rtol)


@pytest.mark.parametrize(
    "scheme",
    [
        *(GROUPS | {"num_bits": bits} for bits in (1, 2, 6, 7)),
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]},
        "MXFP8A16",
    ],
    ids=str,
)
def test_compressed_tensors_without_fixtures(decodes, base, out, scheme):
    decodes(None, out, compress.compress(base, out, scheme))


def test_compressed_tensors_that_are_not_decoded(tonsor, base, tmp_path, out):
    compress.compress(base, out, "MXFP6A16")
    tonsor.refuses("convert", out, tmp_path / "no", "--dtype", "f16", code="quantized", says="fp6")


@pytest.fixture(scope="session")
def old(base, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("old")
    path = [os.environ["OLD_PRODUCERS"], f"{sys.prefix}/transformers4", os.environ["PYTHONPATH"]]
    command = [sys.executable, compress.__file__, base, scratch, json.dumps(OLD)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(path)}, check=True)
    return scratch


@pytest.mark.parametrize("case", OLD)
def test_old_compressed_tensors(decodes, old, case):
    decodes(case, old / case, safetensors.torch.load_file(old / f"{case}.safetensors"))


# ---- bitsandbytes

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
BITSANDBYTES = {
    "bnb-nf4": NF4,
    "bnb-fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "bnb-double": NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "bnb-int8": {"load_in_8bit": True},
}


def with_bitsandbytes(base, settings):
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


def values_in(model):
    return {
        name: bitsandbytes.functional.int8_vectorwise_dequant(p.data, p.SCB)
        if p.dtype == torch.int8
        else bitsandbytes.functional.dequantize_4bit(p.data, p.quant_state)
        for name, p in model.named_parameters()
        if isinstance(p, (bitsandbytes.nn.Params4bit, bitsandbytes.nn.Int8Params))
    }


@pytest.mark.parametrize("case", BITSANDBYTES)
def test_bitsandbytes(decodes, base, out, case):
    model = with_bitsandbytes(base, BITSANDBYTES[case])
    model.save_pretrained(out)
    decodes(case, out, values_in(model), rtol=2**-22)


def test_bitsandbytes_with_conv1d(decodes, tmp_path, out):
    settings = SIZES | {"n_inner": 128, "tie_word_embeddings": True}
    judge.random_model("gpt2", **settings).save_pretrained(tmp_path / "gpt2")
    model = with_bitsandbytes(tmp_path / "gpt2", NF4)
    model.save_pretrained(out)
    decodes(None, out, {name: t.T for name, t in values_in(model).items()}, rtol=2**-22)


def test_qlora(tonsor, base, tmp_path, out):
    model = with_bitsandbytes(base, NF4 | {"bnb_4bit_use_double_quant": True})
    model.save_pretrained(out)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(model, config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    report = tonsor.json("patch", out, tmp_path / "merged", "--update", tmp_path / "adapter")
    assert "dequantized" in codes(report, "warning")
    wanted = judge.logits_of(tuned.train())  # whose kernels do not round the activations
    torch.testing.assert_close(judge.logits(tmp_path / "merged"), wanted, atol=1e-3, rtol=1e-3)


# ---- MLX

MLX = {f"mlx-{bits}": {"q_bits": bits, "q_group_size": 32} for bits in (2, 3, 4, 5, 6, 8)}
MLX |= {f"mlx-{mode}": {"q_mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")}
MLX["mlx-mixed"] = {
    "quant_predicate": lambda name, _: {"bits": 6, "group_size": 32} if "k_proj" in name else True
}


@pytest.mark.parametrize("case", MLX)
def test_mlx(decodes, base, out, case):
    mlx_lm.convert(str(base), str(out), quantize=True, **MLX[case])
    values = {}
    for name, m in mlx_lm.load(str(out))[0].named_modules():
        if "scales" in m:
            affine = m.mode == "affine"
            scales = [t.astype(mx.float32) for t in (m.scales, m.biases)] if affine else [m.scales]
            settings = {"group_size": m.group_size, "bits": m.bits, "mode": m.mode}
            wide = mx.dequantize(m.weight, *scales, **settings, dtype=mx.float32)
            values[f"{name}.weight"] = torch.tensor(wide.tolist()).half()
    assert len(values) == 9  # the embedding and the head too
    decodes(case if case not in ("mlx-2", "mlx-4", "mlx-8") else None, out, values)


def mlx_logits(folder):
    model = mlx_lm.load(str(folder))[0]
    return torch.tensor(model(mx.array(judge.TOKENS)).tolist())


def one_stack_apart(name, _):
    return {"bits": 6, "group_size": 32} if ".1." in name and "mlp.down_proj" in name else True


MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": judge.EXPERTS | {"num_experts": 4, "moe_intermediate_size": 192, "head_dim": 16},
}
MLX_MIXTURES = {
    "floats": {},
    "4": {"quantize": True},
    "mixed": {"quantize": True, "quant_predicate": one_stack_apart},
}


@pytest.mark.parametrize("case", MLX_MIXTURES)
@pytest.mark.parametrize("family", MIXTURES)
def test_mlx_mixtures(tonsor, tmp_path, out, family, case):
    """Floats go to both loaders, and codes back to mlx-lm."""
    source, dense, cut = tmp_path / "in", tmp_path / "dense", tmp_path / "cut"
    settings = SIZES | MIXTURES[family] | {"num_hidden_layers": 3, "eos_token_id": 256}
    judge.random_model(family, **settings).save_pretrained(source)
    config = read_config(source)  # mlx-lm knows only the keys that published models have
    config |= config.pop("rope_parameters") | {"num_experts": 4}
    (source / "config.json").write_text(json.dumps(config))
    mlx_lm.convert(str(write_byte_tokenizer(source)), str(out), **MLX_MIXTURES[case])
    assert not codes(tonsor.json("doctor", out, "--deep"), "warning")
    for flags in ([], ["--blocks", 0], ["--mlp", 1]):
        tonsor("drop" if flags else "convert", out, cut, *flags, "--force")
        tonsor("convert", cut, dense, "--dtype", "f32", "--force")
        wanted = mlx_logits(cut if flags else out)
        for found in (judge.logits(dense), mlx_logits(dense), mlx_logits(cut)):
            torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-4)


# ---- ModelOpt and gpt-oss


def with_modelopt(base, out, kind):
    model = judge.load(base)
    config = getattr(quantization, f"{kind}_CFG")
    quantization.quantize(model, config, lambda model: model(TOKENS[0]))
    export.export_hf_checkpoint(model, export_dir=out)


@pytest.mark.parametrize("kind", ["INT8_SMOOTHQUANT", "INT8_WEIGHT_ONLY", "MXFP8_DEFAULT"])
def test_modelopt_that_is_not_decoded(tonsor, base, tmp_path, out, kind):
    with_modelopt(base, out, kind)
    says = read_config(out)["quantization_config"]["quant_algo"]
    tonsor.refuses("convert", out, tmp_path / "no", "--dtype", "f16", code="quantized", says=says)


MODELOPT = {"NVFP4_DEFAULT": "modelopt-nvfp4", "FP8_DEFAULT": "modelopt-fp8"}


@pytest.mark.parametrize("kind", [*MODELOPT, "W4A16_NVFP4", "FP8_PER_CHANNEL_PER_TOKEN"])
def test_modelopt(decodes, base, out, kind):
    with_modelopt(base, out, kind)
    stored, values = judge.weights(out), {}
    for name in (name for name in stored if f"{name}_scale" in stored):
        weight, scale = stored[name], stored[f"{name}_scale"]
        if "FP8" in kind:
            values[name] = (weight.float() * scale.reshape(-1, 1)).half()
            continue
        packed = NVFP4QTensor(torch.Size([len(weight), 2 * weight.shape[1]]), torch.half, weight)
        scales = {"scale": scale, "double_scale": stored[f"{name}_scale_2"]}
        values[name] = packed.dequantize(**scales, block_sizes={-1: 16})
    decodes(MODELOPT.get(kind), out, values)

    # Its older exports have the settings only in hf_quant_config.json.
    config = {key: value for key, value in read_config(out).items() if key != "quantization_config"}
    Path(out, "config.json").write_text(json.dumps(config))
    decodes(None, out, values)


def test_gpt_oss(decodes, out):
    """Making MXFP4 needs a GPU, so the bytes are random, and transformers decodes them."""
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 32}
    model = judge.random_model("gpt_oss", torch.bfloat16, **SIZES | sizes, head_dim=16)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(out)
    stored, generator = model.state_dict(), torch.Generator().manual_seed(0)
    names = [name for name, t in stored.items() if t.ndim == 3]
    for name in names:
        experts, inputs, outputs = stored.pop(name).shape
        shape, random = (experts, outputs, inputs // 32), {"generator": generator}
        stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **random).byte()
        stored[f"{name}_scales"] = torch.randint(118, 126, shape, **random).byte()
    safetensors.torch.save_file(stored, out / "model.safetensors", {"format": "pt"})
    config = transformers.Mxfp4Config(dequantize=True)
    loaded = loaded_with(out, config)
    values = {name: loaded.state_dict()[name] for name in names}
    decodes("gpt-oss", out, values, module="model.layers.0.mlp.experts.down_proj")
