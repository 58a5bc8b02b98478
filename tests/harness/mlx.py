"""Mixtures of experts as MLX stores them."""

import json
import random
import re

from harness.families import save_family
from harness.llama import read_config, read_weights
from harness.tensors import Tensor, write_safetensors

SIZES = {"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
GROUP = 16


def stacks_of(tensors):
    """The names of each stack's matrices, by its module."""
    stacks = {}
    for name in tensors:
        if found := re.fullmatch(r"(.*)experts\.\d+\.(\w+)\.weight", name):
            module = f"{found[1]}switch_mlp.{PROJECTIONS.get(found[2], found[2])}"
            stacks.setdefault(module, []).append(name)
    return stacks


def random_parts(rng, shape, bits):
    """A quantised module's tensors, and the values that they stand for."""
    experts, rows, columns = shape
    count, grid = experts * rows * columns, (experts, rows, columns // GROUP)
    data = rng.randbytes(count * bits // 8)
    codes = [byte >> shift & (1 << bits) - 1 for byte in data for shift in range(0, 8, bits)]
    scales = [rng.randrange(1, 9) / 8 / 2**bits for _ in range(count // GROUP)]
    biases = [-rng.randrange(1, 9) / 16 for _ in scales]
    parts = {
        "weight": Tensor("u32", (experts, rows, columns * bits // 32), data),
        "scales": Tensor.of(scales, "f16", grid),
        "biases": Tensor.of(biases, "f16", grid),
    }
    return parts, [code * scales[i // GROUP] + biases[i // GROUP] for i, code in enumerate(codes)]


def save_mixture(family, folder, quantized=True, **sizes):
    """Block 1's last projection has a width of its own. Returns the values, as transformers has
    them."""
    save_family(family, folder, **SIZES | sizes)
    values, rng = read_weights(folder), random.Random(0)
    stored, settings = dict(values), {"bits": 4, "group_size": GROUP}
    for module, names in stacks_of(values).items():
        matrices = [stored.pop(name) for name in names]
        shape = (len(names), *matrices[0].shape)
        parts = {"weight": Tensor("f32", shape, b"".join(t.data for t in matrices))}
        if quantized:
            if re.search(r"\.1\..*down", module):
                settings[module] = {"bits": 8, "group_size": GROUP}
            parts, flat = random_parts(rng, shape, settings.get(module, settings)["bits"])
            size = len(flat) // len(names)
            for i, name in enumerate(names):
                values[name] = Tensor.of(flat[i * size : (i + 1) * size], "f32", shape[1:])
        stored |= {f"{module}.{ending}": t for ending, t in parts.items()}
    write_safetensors(folder / "model.safetensors", stored)
    if quantized:
        both = dict.fromkeys(["quantization", "quantization_config"], settings)
        (folder / "config.json").write_text(json.dumps(read_config(folder) | both))
    return values
