"""Trains tiny models for a step in two processes, and saves them as PyTorch and DeepSpeed do.

Run as `training.py FOLDER RANK`. Each run leaves FOLDER/NAME, and beside it NAME.pt: the weights
that the library's own consolidation gives.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import judge
from harness.llama import composer_name

RANKS = 2

# Odd sizes, so that the ranks' shares are uneven and DeepSpeed has to pad.
ODD = {"vocab_size": 101, "intermediate_size": 57, "hidden_size": 45, "head_dim": 8}
HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1}


def new_model(**settings):
    return judge.random_model(**ODD | HEADS | settings).train()


def loss_of(model):
    tokens = torch.tensor(judge.TOKENS)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def keep(folder, weights, config=None):
    if dist.get_rank() == 0:
        torch.save(weights, folder.parent / f"{folder.name}.pt")
        if config:
            config.save_pretrained(folder)


def save_fsdp(root, mesh):
    model = new_model()
    for block in model.model.layers:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loss_of(model).backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    whole = {name: tensor.full_tensor() for name, tensor in weights.items()}

    state = {"model": weights, "optimizer": moments, "step": 1}
    dcp.save({"app": state}, checkpoint_id=root / "fsdp")
    keep(root / "fsdp", whole, model.config)
    dcp.save(state, checkpoint_id=root / "per-rank", use_collectives=False)
    keep(root / "per-rank", whole, model.config)

    # Where transformers' Trainer puts it, and where Composer does.
    dcp.save({"model": weights}, checkpoint_id=root / "trainer/pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id=root / "trainer/optimizer_0")
    keep(root / "trainer", whole, model.config)
    renamed = {composer_name(name): tensor for name, tensor in weights.items()}
    state = {"model": renamed, "optimizers": {"AdamW": moments}, "timestamp": {"batch": 1}}
    dcp.save({"state": state, "rng": [torch.get_rng_state()]}, checkpoint_id=root / "composer")
    keep(root / "composer", whole)


def save_tensor_parallel(root, mesh):
    """Matrices split by columns, in several files a rank, with no wrapper around them."""
    model = new_model(dtype=torch.bfloat16, tie_word_embeddings=True)
    weights = {
        name: distribute_tensor(tensor, mesh, [Shard(1) if tensor.ndim == 2 else Replicate()])
        for name, tensor in model.state_dict().items()
    }
    dcp.save(weights, storage_writer=dcp.FileSystemWriter(root / "columns", thread_count=2))
    keep(root / "columns", model.state_dict(), model.config)


def save_zero(folder, stage, bf16=False, frozen=False, tied=False, **zero):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need compiling.
    model = new_model(tie_word_embeddings=tied)
    if frozen:
        model.model.layers[1].mlp.requires_grad_(False)
        model.register_buffer("counts", torch.arange(5))
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trained if each.ndim == ndim]} for ndim in (2, 1)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, **zero},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config
    )
    engine.backward(loss_of(engine))
    engine.step()
    engine.save_checkpoint(folder)
    if dist.get_rank() == 0:
        weights = get_fp32_state_dict_from_zero_checkpoint(folder)
        if frozen and stage == 1:  # Here zero_to_fp32 leaves out what is frozen.
            weights |= model.model.layers[1].mlp.state_dict(prefix="model.layers.1.mlp.")
        keep(folder, weights, model.config)


def main(root, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    save_fsdp(root, mesh)
    save_tensor_parallel(root, mesh)
    save_zero(root / "zero1", 1)
    save_zero(root / "zero1-frozen", 1, frozen=True)
    save_zero(root / "zero2", 2, bf16=True, tied=True, round_robin_gradients=True)
    save_zero(root / "zero2-aligned", 2, parameter_alignment=True)
    save_zero(root / "zero2-frozen", 2, frozen=True)
    save_zero(root / "zero3", 3, bf16=True, tied=True, sub_group_size=5000)
    save_zero(root / "zero3-frozen", 3, frozen=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
