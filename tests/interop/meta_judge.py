"""Running Meta's own model code on a folder, with a process for each rank."""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch

import judge

sys.path.append(str(Path(sys.prefix, "meta")))

from fairscale.nn.model_parallel import initialize, layers
from llama_models.llama3 import args, model


def read_rank(folder, rank):
    """In float32, with the scales applied to the layers where Meta's FP8 loader applies them."""
    stored = judge.load_torch(folder / f"consolidated.{rank:02}.pth")
    tensors = {name: tensor.float() for name, tensor in stored.items()}
    if (path := folder / f"fp8_scales_{rank}.pt").exists():
        scales = judge.load_torch(path)
        for layer in range(1, json.loads((folder / "params.json").read_text())["n_layers"] - 1):
            for matrix in ("w1", "w2", "w3"):
                scale = scales[f"{layer}_feed_forward.{matrix}_{rank}"]
                tensors[f"layers.{layer}.feed_forward.{matrix}.weight"] *= scale[:, None]
    return tensors


def run_rank(folder, rank, ranks, generation, scratch):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{scratch}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    initialize.initialize_model_parallel(ranks)
    if generation < 3:  # The one difference in the older code.
        model.VocabParallelEmbedding = layers.ParallelEmbedding
    params = json.loads((folder / "params.json").read_text())
    llama = model.Transformer(args.ModelArgs(max_batch_size=1, max_seq_len=16, **params))
    llama.load_state_dict(read_rank(folder, rank), strict=True)
    torch.save(llama(torch.tensor(judge.TOKENS), 0), scratch / f"{rank}.pt")
    torch.distributed.barrier()


def logits(folder, generation=3):
    """The processes are forked, since importing PyTorch takes seconds."""
    ranks, fork = len(list(folder.glob("*.pth"))), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            fork.Process(target=run_rank, args=(folder, rank, ranks, generation, Path(scratch)))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(120)
                assert process.exitcode == 0
        finally:
            for process in processes:
                process.kill()
        return torch.load(Path(scratch, "0.pt"))
