"""Models to be packed, and the cases that each format's loader is held to."""

import torch

import judge

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 64}
OWN_SIZES = {
    "gpt2": {"n_inner": 192, "num_key_value_heads": 4},
    "qwen3_moe": {"mlp_only_layers": []},
}

# What is done to a Llama, after the command's name and two paths.
JOBS = [
    "convert --dtype w4a16_asym",
    "convert --dtype w4a16 --group-size -1 --to hf-bin",
    "drop --dtype w4a16 --attn 1 --mlp 0",
    "drop --dtype w4a16 --attn 1 --mlp 0 --compact",
    "quantize --type w4a16 --seq-len 32 --samples 16",
    "quantize --type w4a16_asym --method awq --seq-len 32 --samples 4",
]
OTHER_BITS = [f"convert --dtype {kind}" for kind in ("w2a16", "w3a16", "w3a16_asym", "w8a16")]


def save(family, folder, dtype, **more):
    """With small weights, which do not blow up a kernel's rounding errors."""
    settings = judge.FAMILIES[family] | SIZES | OWN_SIZES.get(family, {}) | more
    model = judge.random_model(family, **settings)
    for weight in model.parameters():
        weight.data *= 0.4 if weight.ndim > 1 else 1
    model.to(dtype).save_pretrained(folder)
    return folder


def run(tonsor, job, source, out, form):
    command, *flags = job.split()
    tonsor(command, source, out, *flags, "--format", form)
    return out


def distance(found, wanted):
    return torch.dist(found, wanted) / wanted.norm()


def decoded_logits(tonsor, folder):
    dense = folder.with_name("dense")
    tonsor("convert", folder, dense, "--dtype", "f32")
    return judge.logits(dense)
