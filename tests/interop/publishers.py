"""Baichuan and the first DeepSeek, which come with their publishers' code and are not in
transformers. Each is put together here from transformers' parts, under the published tensor names,
and registered, so that the Auto classes make, load and save it as they do any other."""

import copy
import json
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.llama.modeling_llama import LlamaMLP

LLAMAS_ONLY = ["rope_parameters", "head_dim", "mlp_bias", "pretraining_tp", "attention_dropout"]


class Published(transformers.LlamaForCausalLM):
    def save_pretrained(self, folder, **options):
        """The config gets the published keys. The file of code has only the names in it."""
        super().save_pretrained(folder, **options)
        path, name = Path(folder, "config.json"), self.config.model_type
        config = json.loads(path.read_text())
        config["auto_map"] = {
            "AutoConfig": f"configuration_{name}.{type(self.config).__name__}",
            "AutoModelForCausalLM": f"modeling_{name}.{type(self).__name__}",
        }
        names = self.publish(config)
        path.write_text(json.dumps({k: v for k, v in config.items() if k not in LLAMAS_ONLY}))
        Path(folder, f"modeling_{name}.py").write_text("".join(f"{n} = None\n" for n in names))


# ---- Baichuan ------------------------------------------------------------------------------------


class BaichuanConfig(transformers.LlamaConfig):
    """`variant`, such as "2-13b", says what the code does, and means nothing to Tonsor."""

    model_type = "baichuan"


class UnitHead(nn.Linear):
    def forward(self, hidden):
        return nn.functional.linear(hidden, nn.functional.normalize(self.weight))


def pack(attention):
    def third(index):
        return lambda hidden: attention.W_pack(hidden).chunk(3, -1)[index]

    width = attention.q_proj.in_features
    attention.W_pack = nn.Linear(width, 3 * width, bias=False)
    for index, name in enumerate(["q_proj", "k_proj", "v_proj"]):
        delattr(attention, name)
        setattr(attention, name, third(index))


def alibi_for_rope(attention, args, kwargs):
    mask, (cos, sin) = kwargs["attention_mask"], kwargs["position_embeddings"]
    keys, heads = torch.ones(1, mask.shape[-1]), attention.config.num_attention_heads
    kwargs["attention_mask"] = mask + build_alibi_tensor(keys, heads, mask.dtype)
    kwargs["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
    return args, kwargs


class BaichuanForCausalLM(Published):
    config_class = BaichuanConfig

    def __init__(self, config):
        config.num_key_value_heads = config.num_attention_heads
        config.head_dim = config.hidden_size // config.num_attention_heads
        config._attn_implementation = "eager"  # which always has a mask to add to
        super().__init__(config)
        self.has_alibi, self.has_unit_head = "13b" in config.variant, "2-" in config.variant
        if self.has_unit_head:
            self.lm_head = UnitHead(config.hidden_size, config.vocab_size, bias=False)
        for block in self.model.layers:
            pack(block.self_attn)
            if self.has_alibi:
                block.self_attn.register_forward_pre_hook(alibi_for_rope, with_kwargs=True)

    def publish(self, config):
        del config["num_key_value_heads"], config["attention_bias"]
        if self.has_alibi:
            config["model_max_length"] = config.pop("max_position_embeddings")
        return ["alibi_mask" if self.has_alibi else "rotary"] + ["NormHead"] * self.has_unit_head


# ---- DeepSeek ------------------------------------------------------------------------------------


class DeepseekConfig(transformers.LlamaConfig):
    model_type = "deepseek"


class Mixture(nn.Module):
    def __init__(self, config):
        def mlp(experts):
            own = copy.copy(config)
            own.intermediate_size = experts * config.moe_intermediate_size
            return LlamaMLP(own)

        super().__init__()
        self.top_k = config.num_experts_per_tok
        self.normalizes = getattr(config, "norm_topk_prob", False) and self.top_k > 1
        self.gate = nn.Linear(config.hidden_size, config.n_routed_experts, bias=False)
        self.experts = nn.ModuleList(mlp(1) for _ in range(config.n_routed_experts))
        self.shared_experts = config.n_shared_experts and mlp(config.n_shared_experts)

    def forward(self, hidden):
        scores = self.gate(hidden).softmax(-1)
        weights, chosen = scores.topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True) if self.normalizes else weights
        weights = torch.zeros_like(scores).scatter(-1, chosen, weights)
        routed = sum(weights[..., [e]] * expert(hidden) for e, expert in enumerate(self.experts))
        return routed + self.shared_experts(hidden) if self.shared_experts else routed


class DeepseekForCausalLM(Published):
    config_class = DeepseekConfig

    def __init__(self, config):
        config.head_dim = config.hidden_size // config.num_attention_heads
        super().__init__(config)
        first, step = config.first_k_dense_replace, getattr(config, "moe_layer_freq", 1)
        for index, block in enumerate(self.model.layers):
            if index >= first and index % step == 0:
                block.mlp = Mixture(config)

    def publish(self, config):
        config["rope_theta"] = config["rope_parameters"]["rope_theta"]
        return ["MoEGate"]


for kind in (BaichuanForCausalLM, DeepseekForCausalLM):
    transformers.AutoConfig.register(kind.config_class.model_type, kind.config_class)
    transformers.AutoModelForCausalLM.register(kind.config_class, kind)

# As in newer_families.DECODERS, which has them.
MIXTURE = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MIXTURE |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "moe_layer_freq": 1}
DECODERS = {
    "baichuan-7b": ("baichuan", {"variant": "1-7b"}),
    "baichuan-13b": ("baichuan", {"variant": "1-13b"}),
    "baichuan2-7b": ("baichuan", {"variant": "2-7b"}),
    "baichuan2-13b": ("baichuan", {"variant": "2-13b"}),
    "deepseek": ("deepseek", MIXTURE),
}
