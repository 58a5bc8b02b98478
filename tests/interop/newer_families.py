"""Tiny random models of the families that have more to them than a Llama's attention and MLP, and
of the multimodal models that wrap a decoder. Each has what its published models have, and no two of
its dimensions are equal."""

import torch
import transformers

import judge
import publishers
from harness.llama import CONFIG
from harness.text import write_byte_tokenizer

USUAL = {k: v for k, v in CONFIG.items() if k not in ("architectures", "model_type")}
USUAL |= {"num_hidden_layers": 5, "vocab_size": 256, "eos_token_id": None, "pad_token_id": 0}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 40}
GROUPS = EXPERTS | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
GROUPS |= {"first_k_dense_replace": 2, "routed_scaling_factor": 1.7, "num_experts_per_tok": 3}
LATENT = {"qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "v_head_dim": 12, "kv_lora_rank": 16}
LATENT |= {"q_lora_rank": 20, "num_key_value_heads": 6}
LATENT |= {"rope_scaling": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7}}
DELTA = {"linear_num_key_heads": 2, "linear_key_head_dim": 10, "head_dim": 16}
DELTA |= {"linear_num_value_heads": 6, "linear_value_head_dim": 12, "full_attention_interval": 3}
DELTA |= {"rms_norm_eps": 1e-3}  # or the norm of a head that is nearly 0 magnifies any rounding
GEMMA4 = judge.WINDOW | {"head_dim": 8, "global_head_dim": 16, "tie_word_embeddings": True}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"]}
GEMMA4_SMALL = {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 256}
GEMMA4_SMALL |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA4_LARGE |= {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 4}
GEMMA4_LARGE |= {"top_k_experts": 2, "moe_intermediate_size": 24, "final_logit_softcapping": 30.0}
LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 40, "num_local_experts": 4}
LLAMA4 |= {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 3}
LLAMA4 |= {"attention_chunk_size": 7, "floor_scale": 5, "attn_scale": 0.4}
MINISTRAL3 = {"head_dim": 16}
MINISTRAL3 |= {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "rope_theta": 1e4}}

# By a name: the model_type, and its settings.
DECODERS = publishers.DECODERS | {
    "deepseek_v2": ("deepseek_v2", LATENT | GROUPS | {"topk_method": "group_limited_greedy"}),
    "deepseek_v2-lite": ("deepseek_v2", LATENT | GROUPS | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", LATENT | GROUPS),
    "gpt_oss": ("gpt_oss", judge.WINDOW | {"head_dim": 16, "num_local_experts": 6}),
    "glm4": ("glm4", {"head_dim": 16}),
    "glm4_moe": (
        "glm4_moe",
        GROUPS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    ),
    "qwen2_moe": ("qwen2_moe", SHARED | judge.FAMILIES["qwen2"] | {"mlp_only_layers": [1]}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", judge.WINDOW | {"rope_scaling": YARN}),
    "phi": ("phi", {"hidden_act": "gelu_new"}),
    "opt": ("opt", {"ffn_dim": 56, "tie_word_embeddings": True}),
    "opt-350m": ("opt", {"ffn_dim": 56, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "cohere2": ("cohere2", judge.WINDOW | {"logit_scale": 0.7, "tie_word_embeddings": True}),
    "ministral3": ("ministral3", MINISTRAL3),
    "qwen3_next": ("qwen3_next", DELTA | SHARED),
    "qwen3_5_text": ("qwen3_5_text", DELTA),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", DELTA | SHARED),
    "gemma4_text": ("gemma4_text", GEMMA4 | GEMMA4_SMALL),
    "gemma4_text-moe": ("gemma4_text", GEMMA4 | GEMMA4_LARGE),
    "llama4_text": ("llama4_text", LLAMA4),
}

TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 20, "depth": 2, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 48, "patch_size": 4}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
LLAMA4_TOWER = TOWER | {"vision_output_dim": 12, "projector_input_dim": 12}
LLAMA4_TOWER |= {"projector_output_dim": 12}


def mrope(*section):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(section)}}


# By model_type: the settings of the decoder, and of the vision tower.
WRAPPERS = {
    "gemma3": (judge.FAMILIES["gemma3_text"], TOWER),
    "mistral3": (MINISTRAL3 | {"model_type": "ministral3"}, TOWER | {"head_dim": 8}),
    "llava": ({"model_type": "llama"}, TOWER),
    "qwen2_5_vl": (mrope(2, 1, 1), QWEN_TOWER | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": (mrope(4, 2, 2) | {"head_dim": 16}, QWEN3_TOWER),
    "qwen3_5": (DELTA | mrope(1, 1, 0), QWEN3_TOWER),
    "qwen3_5_moe": (DELTA | SHARED | mrope(1, 1, 0), QWEN3_TOWER),
    "gemma4": (GEMMA4 | GEMMA4_SMALL, TOWER | {"head_dim": 8, "position_embedding_size": 4}),
    "llama4": (LLAMA4, LLAMA4_TOWER),
}


def copied(settings):
    """transformers writes into the dictionaries that it is given."""
    return {k: copied(v) if isinstance(v, dict) else v for k, v in settings.items()}


def random_model(name, dtype=torch.float32, **settings):
    """`settings` are the decoder's."""
    if name in DECODERS:
        model_type, own = DECODERS[name]
        config = transformers.AutoConfig.for_model(model_type, **copied(USUAL | own | settings))
        kind = transformers.AutoModelForCausalLM
    else:
        own, tower = WRAPPERS[name]
        parts = {"text_config": USUAL | own | settings, "vision_config": tower}
        config = transformers.AutoConfig.for_model(name, **copied(parts))
        kind = transformers.AutoModelForImageTextToText
    return judge.randomized(kind.from_config(config)).to(dtype)


def saved(folder, name, **settings):
    random_model(name, **settings).save_pretrained(folder)
    return write_byte_tokenizer(folder)
