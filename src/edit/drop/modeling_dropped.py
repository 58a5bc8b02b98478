"""Runs a model without the sublayers that its config's drop_attn_list and drop_mlp_list name.

Written by Tonsor (`tonsor drop --compact`). Load the folder with trust_remote_code=True.
"""

from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers import LlamaForCausalLM as Stock

ATTENTION = ("self_attn", "attention", "attn")
MLP = ("mlp", "block_sparse_moe", "feed_forward")


class NoAttention(nn.Module):
    """Adds nothing to the residual stream.

    transformers asks a layer's cache how many tokens have been seen, so this layer's must still
    grow. One number for each token is enough.
    """

    def __init__(self, index: int) -> None:
        super().__init__()
        self.layer_idx = index

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for cache in (*args, *kwargs.values()):
            if isinstance(cache, Cache):
                batch, tokens = hidden_states.shape[:2]
                mark = hidden_states.new_zeros(batch, 1, tokens, 1)
                position = {"cache_position": kwargs.get("cache_position")}
                cache.update(mark, mark, self.layer_idx, position)
        return torch.zeros_like(hidden_states), None


class NoLinearAttention(nn.Module):
    """Its cache holds no tokens, but transformers asks it whether any have been seen."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.layer_idx = index

    def forward(self, hidden_states: torch.Tensor, **kwargs: Any) -> Any:
        return torch.zeros_like(hidden_states)


class NoMlp(nn.Module):
    """Adds nothing either. Some blocks expect a router's logits beside the output."""

    def __init__(self, with_router: bool) -> None:
        super().__init__()
        self.with_router = with_router

    def forward(self, hidden_states: torch.Tensor) -> Any:
        nothing = torch.zeros_like(hidden_states)
        return (nothing, None) if self.with_router else nothing


def dropped(entries: Any) -> list[int]:
    """LLM-Drop lists either layer numbers or one boolean for each layer."""
    entries = entries or []
    if all(isinstance(entry, bool) for entry in entries):
        return [index for index, entry in enumerate(entries) if entry]
    return list(entries)


def norms(block: nn.Module) -> tuple[list[str], list[str]]:
    """The names of the attention's norms and of the MLP's."""
    if hasattr(block, "ln_1"):
        return ["ln_1"], ["ln_2"]
    if hasattr(block, "post_feedforward_layernorm"):
        return (
            ["input_layernorm", "post_attention_layernorm"],
            ["pre_feedforward_layernorm", "post_feedforward_layernorm"],
        )
    if not hasattr(block, "post_attention_layernorm"):  # the two share one
        return [], []
    return (
        ["input_layernorm", "post_self_attn_layernorm"],
        ["post_attention_layernorm", "post_mlp_layernorm"],
    )


def replace(block: nn.Module, name: str, module: nn.Module, its_norms: list[str]) -> None:
    setattr(block, name, module)
    for norm in its_norms:
        if hasattr(block, norm):
            setattr(block, norm, nn.Identity())


class DroppedForCausalLM(Stock):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        blocks = next(module for module in self.modules() if isinstance(module, nn.ModuleList))
        no_attention = dropped(getattr(config, "drop_attn_list", None))
        for index in no_attention:
            block = blocks[index]
            if hasattr(block, "linear_attn"):
                replace(block, "linear_attn", NoLinearAttention(index), norms(block)[0])
                continue
            name = next(name for name in ATTENTION if hasattr(block, name))
            skip = NoAttention(index)
            skip.is_sliding = getattr(getattr(block, name), "is_sliding", False)  # Gemma 3 asks
            replace(block, name, skip, norms(block)[0])
        for index in dropped(getattr(config, "drop_mlp_list", None)):
            block = blocks[index]
            name = next(name for name in MLP if hasattr(block, name))
            with_router = name == "block_sparse_moe" or hasattr(getattr(block, name), "router")
            shared = ["input_layernorm"] if index in no_attention else []
            replace(block, name, NoMlp(with_router), norms(block)[1] + shared)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers 5 renames GPT-NeoX's head as it loads, but not for custom code."""
        if cls.base_model_prefix == "gpt_neox" and "lm_head.weight" in cls._tied_weights_keys:
            kwargs.setdefault("key_mapping", {r"^embed_out\.": "lm_head."})
        return super().from_pretrained(*args, **kwargs)
