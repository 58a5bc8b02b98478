"""The Python that cuts.py times. It prints one JSON object.

cuts_peer.py score|sparsegpt FOLDER TEXT WINDOWS LENGTH
"""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

import published


def main(job: str, folder: str, text: str, count: str, length: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    windows = torch.tensor(list(Path(text).read_bytes())).view(-1, int(length))[: int(count)]
    with torch.no_grad():
        model(windows[:1, :32])  # starts the threads, and brings in every weight
    start = time.perf_counter()
    if job == "score":  # LLM-Drop's joint mode goes through the model once for each kind
        for kind in ("attn", "mlp"):
            published.similarities(model, windows, [kind])
    else:
        published.prune(model, windows, published.sparsegpt, (0.5,))
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
