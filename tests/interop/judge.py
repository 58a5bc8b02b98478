"""Asking the real PyTorch and transformers about a checkpoint.

Run as a program, this serves `logits` to the tests from a process with another transformers.
"""

import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import safetensors.torch
import torch
import transformers

from harness.llama import CONFIG

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [[1, 17, 42, 5, 88, 23, 61, 9, 30, 74, 3, 56]]

# Settings that bring out what is peculiar to each family, in a model of five layers.
WINDOW = {"sliding_window": 4}  # shorter than the input, so that a wrong layer type shows
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
MULTIPLIERS = {"embedding_multiplier": 6.0, "residual_multiplier": 0.4}
MULTIPLIERS |= {"attention_multiplier": 0.2, "logits_scaling": 1.5}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 3},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma2": WINDOW | {"head_dim": 16},
    "gemma3_text": WINDOW | {"head_dim": 16, "sliding_window_pattern": 3},
    "phi3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "gpt_neox": {"num_key_value_heads": 2},  # which it ignores
    "gpt2": {"num_key_value_heads": 6, "n_inner": 56, "tie_word_embeddings": True},
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "smollm3": WINDOW
    | {"use_sliding_window": True, "no_rope_layer_interval": 3, "pad_token_id": 0},
}


def known_types():
    """The model_type of each family in Tonsor's source."""
    folder = Path(__file__).parents[2] / "src/model/families"
    text = "".join(path.read_text() for path in sorted(folder.glob("*.c")))
    types = re.findall(r'\.model_type = "(\w+)"', text)
    assert "llama" in types
    return types


def randomized(model, seed=0):
    """Fresh models have neutral norms and zero biases, which would hide a mix-up among them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and not name.endswith("bias")
            parameter.normal_(1.0 if is_gain else 0.0, 0.2, generator=generator)
            if name.endswith("A_log"):  # so that linear attention remembers, as a trained one does
                parameter.sub_(3)
            if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's clamps have an effect
                parameter.mul_(20)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar")):
                buffer.normal_(1.0 if name.endswith("scalar") else 0.0, 0.2, generator=generator)
    return model.eval()


def random_model(model_type="llama", dtype=torch.float32, seed=0, **settings):
    """A tiny causal language model of any Llama-like family."""
    config = {k: v for k, v in CONFIG.items() if k not in ("architectures", "model_type")}
    config = transformers.AutoConfig.for_model(model_type, **config | settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config), seed).to(dtype)


def child(block, names):
    return next(getattr(block, name) for name in names if hasattr(block, name))


def skipping(model, blocks=(), attn=(), mlp=()):
    """Makes the original skip these parts, under its own numbering."""

    def replaced(output, value):
        return (value, *output[1:]) if isinstance(output, tuple) else value

    def silence(_module, _inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        return replaced(output, torch.zeros_like(first))

    decoder = model.get_decoder() if hasattr(model.config, "vision_config") else model
    stack = next(m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList))
    if hasattr(stack[0], "layer_scalar"):  # the rest of a Gemma 4 block goes with the last of them
        blocks = [*blocks, *set(attn) & set(mlp)]
    for index in blocks:
        stack[index].register_forward_hook(lambda _, inputs, output: replaced(output, inputs[0]))
    for index in attn:
        names = ["self_attn", "linear_attn", "attention", "attn"]
        child(stack[index], names).register_forward_hook(silence)
    for index in mlp:
        names = ["post_feedforward_layernorm", "mlp", "feed_forward", "fc2"]
        child(stack[index], names).register_forward_hook(silence)
    return model


def kind_of(folder):
    """The class that loads all of a language model, with any vision tower."""
    is_wrapper = b'"vision_config"' in Path(folder, "config.json").read_bytes()
    return "AutoModelForImageTextToText" if is_wrapper else "AutoModelForCausalLM"


def load(folder, kind=None, dtype="auto"):
    """The model, provided that transformers misses nothing and finds nothing left over."""
    kind = kind or kind_of(folder)
    compact = Path(folder, "modeling_dropped.py").exists()
    model, info = getattr(transformers, kind).from_pretrained(
        folder,
        dtype=dtype,
        output_loading_info=True,
        local_files_only=True,
        trust_remote_code=compact,
    )
    assert not any(info.values()), info
    return model.eval()


def logits_of(model):
    """Float32 logits for a fixed input."""
    config, inputs = model.config, {"input_ids": torch.tensor(TOKENS)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if model.main_input_name == "input_features":
        del inputs["input_ids"]
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        inputs["input_features"] = noise.to(model.dtype)
    with torch.no_grad():
        return model(**inputs).logits.float()


def logits(folder, kind=None, dtype="float32"):
    """Computed in that dtype, whatever the folder's, unless it is "auto"."""
    return logits_of(load(folder, kind, dtype if dtype == "auto" else getattr(torch, dtype)))


def load_torch(path):
    """With the strictest options that users pass."""
    return torch.load(path, weights_only=True, mmap=True)


def weights(folder):
    """The tensors in all of a folder's safetensors files, or else in all its .bin files."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        tensors |= (load_torch if path.suffix == ".bin" else safetensors.torch.load_file)(path)
    assert tensors, f"no weights in {folder}"
    return tensors


def bytes_of(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(found, wanted):
    """Compares two dictionaries of tensors."""
    assert set(found) == set(wanted)
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bytes_of(found[name]), bytes_of(tensor)), name


class OtherTransformers:
    """One process for all questions, since importing PyTorch takes seconds."""

    def __init__(self, packages, scratch):
        self.answer = scratch / "logits.pt"
        path = os.pathsep.join([str(packages), str(Path(__file__).parent.parent)])
        self.process = subprocess.Popen(
            [sys.executable, __file__, self.answer],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.version = self.process.stdout.readline().strip()

    def logits(self, folder, kind="AutoModelForCausalLM", dtype="float32"):
        print(json.dumps([str(folder), kind, dtype]), file=self.process.stdin, flush=True)
        error = json.loads(self.process.stdout.readline())
        assert error is None, f"transformers {self.version}: {error}"
        return torch.load(self.answer)

    def close(self):
        self.process.communicate()


def serve(answer):
    # transformers 4 copies every folder's code to one path, where two loaders of one size that come
    # within a second would share their bytecode.
    sys.dont_write_bytecode = True
    replies, sys.stdout = sys.stdout, sys.stderr
    print(transformers.__version__, file=replies, flush=True)
    for line in sys.stdin:
        error = None
        try:
            torch.save(logits(*json.loads(line)), answer)
        except Exception:
            error = traceback.format_exc()
        print(json.dumps(error), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
