"""Trains the small mixtures of experts that experts.py cuts, each in minutes on one core."""

import math
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

VOCABULARY, WINDOW_TOKENS, BATCH_WINDOWS = 1024, 128, 16
RATE, BALANCE, BIAS_STEP = 4e-3, 0.01, 1e-3

COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": WINDOW_TOKENS,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": None,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        "num_key_value_heads": 2,
        "head_dim": 24,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 48,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "intermediate_size": 160,
        "n_routed_experts": 32,
        "num_experts_per_tok": 4,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 1,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 0,
    },
    "glm4_moe": {
        "num_key_value_heads": 2,
        "head_dim": 24,
        "first_k_dense_replace": 0,
        "n_routed_experts": 24,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 1,
        "moe_intermediate_size": 48,
        "routed_scaling_factor": 1.5,
        "num_nextn_predict_layers": 0,
    },
    "qwen2_moe": {
        "num_key_value_heads": 2,
        "num_experts": 12,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 48,
    },
}


def train_tokenizer(texts: list[str]) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def imbalance(router: Any, logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Switch Transformer's loss. It also moves a router's bias, as DeepSeek-V3 does."""
    experts = logits.shape[-1]
    load = torch.bincount(chosen.flatten(), minlength=experts) / chosen.numel()
    scores = logits.softmax(-1)
    if hasattr(router, "e_score_correction_bias"):
        router.e_score_correction_bias += BIAS_STEP * torch.sign(1 / experts - load)
        scores = torch.nn.functional.normalize(logits.sigmoid(), p=1, dim=-1)
    return experts * (load * scores.mean(0)).sum()


def train(model_type: str, texts: list[str], steps: int, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = train_tokenizer(texts)
    tokens = torch.tensor([token for text in texts for token in tokenizer.encode(text).ids])
    windows = tokens.unfold(0, WINDOW_TOKENS, 1)
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **SHAPES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config)

    imbalances: list[torch.Tensor] = []
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(
                lambda router, _, out: imbalances.append(imbalance(router, out[0], out[2]))
            )
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 50) * math.cos(math.pi / 2 * step / steps)
    )
    for step in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH_WINDOWS,))]
        imbalances.clear()
        loss = model(batch, labels=batch, use_cache=False).loss
        (loss + BALANCE * torch.stack(imbalances).sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"{model_type}: step {step} of {steps}, loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
