"""The training loop that train.py times. It prints one JSON object.

train_peer.py MODEL IDS f32|bf16 RATE STEPS WINDOWS LENGTH
"""

import importlib
import json
import math
import os
import sys
import time
from pathlib import Path


def train(source: str, ids: str, precision: str, rate: str, *sizes: str) -> dict[str, object]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    shape = [int(size) for size in sizes]
    tokens = json.loads(Path(ids).read_text())["input_ids"][: math.prod(shape)]
    batches = torch.tensor(tokens).view(shape)
    # In this mode it has no dropout, as Tonsor has none.
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    optimizer = torch.optim.AdamW(
        model.parameters(), float(rate), (0.9, 0.95), weight_decay=0, fused=True
    )
    losses, ends = [], []
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    return {"tokens_per_second": batches[1:].numel() / (ends[-1] - ends[0]), "losses": losses}


if __name__ == "__main__":
    print(json.dumps(train(*sys.argv[1:])))
