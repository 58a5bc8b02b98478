"""Tiny random models, written without PyTorch. tests/interop/test_harness.py holds the names and
shapes to transformers'."""

import json
import random
import re

from harness.llama import CONFIG, head_size, shapes, write_weights
from harness.tensors import Tensor
from harness.text import write_byte_tokenizer


def weights(modules):
    return {f"{name}.weight": shape for name, shape in modules.items()}


def biases(layout, pattern, axis=0):
    """A bias for each weight whose name has a match."""
    chosen = {name: shape for name, shape in layout.items() if re.search(pattern, name)}
    return {name.removesuffix("weight") + "bias": (shape[axis],) for name, shape in chosen.items()}


def without(layout, pattern):
    return {name: shape for name, shape in layout.items() if not re.search(pattern, name)}


def in_blocks(config, modules, stack="model.layers", layers=None):
    layers = range(config["num_hidden_layers"]) if layers is None else layers
    return weights({f"{stack}.{i}.{name}": s for i in layers for name, s in modules.items()})


def experts(config, prefix, names, count, width, layers=None):
    """`names` are those of the gate, up and down matrices."""
    hidden = config["hidden_size"]
    expert = dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)]))
    modules = {f"{prefix}.gate": (count, hidden)}
    for i in range(count):
        modules |= {f"{prefix}.experts.{i}.{name}": shape for name, shape in expert.items()}
    return in_blocks(config, modules, layers=layers)


def llama(config):
    return shapes(config) | biases(shapes(config), "_proj")


def qwen2(config):
    return shapes(config) | biases(shapes(config), "[qkv]_proj")


def qwen3(config):
    norms = dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (head_size(config),))
    return shapes(config) | in_blocks(config, norms)


def gemma2(config):
    names = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    return shapes(config) | in_blocks(config, dict.fromkeys(names, (config["hidden_size"],)))


def gemma3(config):
    return gemma2(config) | qwen3(config)


def phi3(config):
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"] + 2 * config["num_key_value_heads"]
    fused = {
        "self_attn.qkv_proj": (heads * head_size(config), hidden),
        "mlp.gate_up_proj": (2 * config["intermediate_size"], hidden),
    }
    return without(shapes(config), r"\.(q|k|v|gate|up)_proj") | in_blocks(config, fused)


def mixtral(config):
    sizes = config["num_local_experts"], config["intermediate_size"]
    mixture = experts(config, "block_sparse_moe", ["w1", "w3", "w2"], *sizes)
    return without(shapes(config), r"\.mlp\.") | mixture


def qwen3_moe(config):
    step = config["decoder_sparse_step"]
    mixed = range(step - 1, config["num_hidden_layers"], step)
    sizes = config["num_experts"], config["moe_intermediate_size"]
    mixture = experts(config, "mlp", ["gate_proj", "up_proj", "down_proj"], *sizes, layers=mixed)
    return without(qwen3(config), rf"\.({'|'.join(map(str, mixed))})\.mlp\.") | mixture


def gpt_neox(config):
    hidden, width, vocab = (config[f"{key}_size"] for key in ("hidden", "intermediate", "vocab"))
    block = {
        "input_layernorm": (hidden,),
        "attention.query_key_value": (3 * hidden, hidden),
        "attention.dense": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.dense_h_to_4h": (width, hidden),
        "mlp.dense_4h_to_h": (hidden, width),
    }
    head = [] if config.get("tie_word_embeddings") else ["embed_out"]
    outer = dict.fromkeys(["gpt_neox.embed_in", *head], (vocab, hidden))
    layout = weights(outer | {"gpt_neox.final_layer_norm": (hidden,)})
    layout |= in_blocks(config, block, "gpt_neox.layers")
    return layout | biases(layout, "layer")


def gpt2(config):
    hidden, width = config["hidden_size"], config["n_inner"]
    block = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, width),
        "mlp.c_proj": (width, hidden),
    }
    outer = {
        "transformer.wte": (config["vocab_size"], hidden),
        "transformer.wpe": (config["max_position_embeddings"], hidden),
        "transformer.ln_f": (hidden,),
    }
    layout = weights(outer) | in_blocks(config, block, "transformer.h")
    return layout | biases(layout, r"\.(h|ln_f)\.", axis=-1)


def mlp(config, name, width):
    hidden = config["hidden_size"]
    inputs = dict.fromkeys([f"{name}.gate_proj", f"{name}.up_proj"], (width, hidden))
    return inputs | {f"{name}.down_proj": (hidden, width)}


def bare(config, parameters, layers=None):
    """For those that have no `.weight`."""
    named = in_blocks(config, parameters, layers=layers)
    return {name.removesuffix(".weight"): shape for name, shape in named.items()}


def deepseek_v3(config):
    hidden, heads, rank = (
        config[k] for k in ("hidden_size", "num_attention_heads", "kv_lora_rank")
    )
    plain, turned, value = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
    q_rank, count, width = (
        config[k] for k in ("q_lora_rank", "n_routed_experts", "moe_intermediate_size")
    )
    attention = {
        "self_attn.q_a_proj": (q_rank, hidden),
        "self_attn.q_a_layernorm": (q_rank,),
        "self_attn.q_b_proj": (heads * (plain + turned), q_rank),
        "self_attn.kv_a_proj_with_mqa": (rank + turned, hidden),
        "self_attn.kv_a_layernorm": (rank,),
        "self_attn.kv_b_proj": (heads * (plain + value), rank),
        "self_attn.o_proj": (hidden, heads * value),
    }
    dense = config["first_k_dense_replace"]
    mixed = range(dense, config["num_hidden_layers"])
    layout = without(shapes(config), r"_proj") | in_blocks(config, attention)
    layout |= in_blocks(
        config, mlp(config, "mlp", config["intermediate_size"]), layers=range(dense)
    )
    layout |= experts(config, "mlp", ["gate_proj", "up_proj", "down_proj"], count, width, mixed)
    layout |= in_blocks(config, mlp(config, "mlp.shared_experts", width), layers=mixed)
    return layout | bare(config, {"mlp.gate.e_score_correction_bias": (count,)}, mixed)


def transposed_stacks(config, name):
    hidden, width, count = (
        config[k] for k in ("hidden_size", "intermediate_size", "num_local_experts")
    )
    stacks = {"gate_up_proj": (count, hidden, 2 * width), "down_proj": (count, width, hidden)}
    layout = bare(config, {f"{name}.experts.{stack}": s for stack, s in stacks.items()})
    return layout | in_blocks(config, {f"{name}.router": (count, hidden)})


def gpt_oss(config):
    layout = without(shapes(config), r"\.mlp\.") | transposed_stacks(config, "mlp")
    layout |= biases(layout, "attn.._proj|router")
    layout |= {f"{name}_bias": shape[::2] for name, shape in layout.items() if len(shape) == 3}
    return layout | bare(config, {"self_attn.sinks": (config["num_attention_heads"],)})


def llama4(config):
    shared = mlp(config, "feed_forward.shared_expert", config["intermediate_size"])
    layout = without(shapes(config), r"\.mlp\.") | in_blocks(config, shared)
    return layout | transposed_stacks(config, "feed_forward")


def qwen3_next(config):
    """Block 1 has full attention, and the others linear."""
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    linear = {
        "linear_attn.in_proj_qkvz": (2 * keys + 2 * values, hidden),
        "linear_attn.in_proj_ba": (2 * heads, hidden),
        "linear_attn.conv1d": (2 * keys + values, 1, 4),
        "linear_attn.norm": (values // heads,),
        "linear_attn.out_proj": (hidden, values),
    }
    queries = 2 * config["num_attention_heads"] * head_size(config)
    shared = mlp(config, "mlp.shared_expert", config["shared_expert_intermediate_size"])
    shared |= {"mlp.shared_expert_gate": (1, hidden)}
    layout = without(qwen3_moe(config), r"\.[02]\.self_attn")
    layout |= in_blocks(config, shared | {"self_attn.q_proj": (queries, hidden)}, layers=[1])
    layout |= bare(config, {f"linear_attn.{v}": (heads,) for v in ("A_log", "dt_bias")}, [0, 2])
    return layout | in_blocks(config, linear, layers=[0, 2])


def gemma4(config):
    """With all that any published one has. The last block borrows the keys of the one before."""
    hidden, own = config["hidden_size"], config["hidden_size_per_layer_input"]
    count, width = config["num_experts"], config["moe_intermediate_size"]
    all_own = own * config["num_hidden_layers"]
    norms = ["pre_feedforward_layernorm_2", "post_per_layer_input_norm"]
    norms += ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
    block = dict.fromkeys(norms, (hidden,)) | {"router.proj": (count, hidden)}
    block |= {"per_layer_input_gate": (own, hidden), "per_layer_projection": (hidden, own)}
    parameters = {"router.scale": (hidden,), "router.per_expert_scale": (count,)}
    parameters |= {"experts.gate_up_proj": (count, 2 * width, hidden), "layer_scalar": (1,)}
    parameters |= {"experts.down_proj": (count, hidden, width)}
    outer = {
        "model.embed_tokens_per_layer": (config["vocab_size"], all_own),
        "model.per_layer_model_projection": (all_own, hidden),
        "model.per_layer_projection_norm": (own,),
    }
    layout = without(gemma3(config), r"1\.self_attn\.v_|2\.self_attn\.[kv]_")
    return layout | in_blocks(config, block) | bare(config, parameters) | weights(outer)


def opt(config):
    """As the one of 350M parameters."""
    hidden, width, narrow = (config[k] for k in ("hidden_size", "ffn_dim", "word_embed_proj_dim"))
    block = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    block |= dict.fromkeys(["self_attn_layer_norm", "final_layer_norm"], (hidden,))
    block |= {"fc1": (width, hidden), "fc2": (hidden, width)}
    outer = {
        "model.decoder.embed_tokens": (config["vocab_size"], narrow),
        "model.decoder.embed_positions": (config["max_position_embeddings"] + 2, hidden),
        "model.decoder.project_in": (hidden, narrow),
        "model.decoder.project_out": (narrow, hidden),
    }
    layout = in_blocks(config, block, "model.decoder.layers")
    return layout | biases(layout, "") | weights(outer)


def cohere2(config):
    return without(shapes(config), "post_attention")


def baichuan(config):
    hidden = config["hidden_size"]
    packed = in_blocks(config, {"self_attn.W_pack": (3 * hidden, hidden)})
    return without(shapes(config), "[qkv]_proj") | packed


WINDOW = {"sliding_window": 4}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
TIED = {"tie_word_embeddings": True}
GEMMA = MIXED | TIED | {"head_dim": 16}
UNGROUPED = {"num_key_value_heads": 6}
BIASED = {"attention_bias": True, "mlp_bias": True}
MULTIPLIERS = {"embedding_multiplier": 6.0, "residual_multiplier": 0.4}
MULTIPLIERS |= {"attention_multiplier": 0.2, "logits_scaling": 1.5}

# By model_type: its tensors' shapes, and the settings that bring out what is peculiar to it.
FAMILIES = {
    "llama": (llama, BIASED),
    "mistral": (shapes, WINDOW),
    "ministral": (shapes, MIXED | {"head_dim": 8}),
    "mixtral": (mixtral, {"num_local_experts": 4}),
    "qwen2": (qwen2, MIXED | {"use_sliding_window": True}),
    "qwen3": (qwen3, TIED | {"head_dim": 16}),
    "qwen3_moe": (
        qwen3_moe,
        {
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 28,
            "decoder_sparse_step": 2,
            "norm_topk_prob": True,
        },
    ),
    "gemma2": (gemma2, GEMMA),
    "gemma3_text": (gemma3, GEMMA),
    "phi3": (phi3, {"pad_token_id": 0, "partial_rotary_factor": 0.5}),
    "gpt_neox": (gpt_neox, UNGROUPED),
    "gpt2": (gpt2, UNGROUPED | TIED | {"n_inner": 56}),
    "granite": (llama, BIASED | MULTIPLIERS),
    "smollm3": (
        shapes,
        MIXED | TIED | {"use_sliding_window": True, "no_rope_layer_interval": 3, "pad_token_id": 0},
    ),
}

LATENT = {"qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "v_head_dim": 12, "kv_lora_rank": 16}
GROUPS = {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
GROUPS |= {"moe_intermediate_size": 28, "first_k_dense_replace": 1}
DELTA = {"linear_num_key_heads": 2, "linear_key_head_dim": 10, "full_attention_interval": 2}
DELTA |= {"linear_num_value_heads": 6, "linear_value_head_dim": 12, "head_dim": 16}
GEMMA4 = {"layer_types": ["sliding_attention"] + ["full_attention"] * 2, "global_head_dim": 16}
GEMMA4 |= {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 256}
GEMMA4 |= {"num_kv_shared_layers": 1, "attention_k_eq_v": True, "enable_moe_block": True}
GEMMA4 |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 28}
CHUNKS = {"attention_chunk_size": 5, "no_rope_layer_interval": 2, "floor_scale": 3}

# Of the other families, one for each kind of arithmetic that none of those has.
NEWER = {
    "deepseek_v3": (deepseek_v3, UNGROUPED | LATENT | GROUPS | {"q_lora_rank": 20}),
    "gpt_oss": (gpt_oss, MIXED | {"head_dim": 16, "num_local_experts": 5}),
    "llama4_text": (llama4, CHUNKS | {"head_dim": 16, "num_local_experts": 3}),
    "qwen3_next": (
        qwen3_next,
        FAMILIES["qwen3_moe"][1] | DELTA | {"shared_expert_intermediate_size": 20},
    ),
    "gemma4_text": (gemma4, GEMMA | GEMMA4),
    "opt": (opt, TIED | {"ffn_dim": 56, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "cohere2": (cohere2, MIXED | TIED | {"logit_scale": 0.7}),
    "baichuan": (baichuan, UNGROUPED | {"alibi": True, "norm_head": True}),
}


def save_family(model_type, folder, **changes):
    """A Hugging Face folder, with a tokenizer."""
    layout_of, settings = (FAMILIES | NEWER)[model_type]
    config = CONFIG | {"model_type": model_type, "vocab_size": 256} | settings | changes
    del config["architectures"]
    adds_one = model_type in ("gemma2", "gemma3_text", "qwen3_next")
    rng, gain = random.Random(0), 0.0 if adds_one else 1.0
    tensors = {}
    for name, shape in layout_of(config).items():
        is_gain = len(shape) == 1 and name.endswith(("weight", "scale", "scalar"))
        tensors[name] = Tensor.random(rng, shape, mean=gain if is_gain else 0.0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(folder, tensors)
    return write_byte_tokenizer(folder)
