"""The Python that engine.py times. Each job prints one JSON object.

engine_peer.py sgemm torch|numpy
engine_peer.py transformers FOLDER TEXT LENGTH
"""

import importlib
import json
import sys
import time
from pathlib import Path

SIDE = 2048
SECONDS = 2


def sgemm(name: str) -> dict[str, float]:
    """The rate that it keeps up, which on a shared host is well below its best moment's."""
    library = importlib.import_module(name)
    a, b, out = (library.full((SIDE, SIDE), 0.7, dtype=library.float32) for _ in range(3))
    library.matmul(a, b, out=out)
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        library.matmul(a, b, out=out)
        count += 1
    return {"flops": count * 2 * SIDE**3 / seconds}


def evaluate(folder: str, text: str, length: str) -> dict[str, float]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    windows = torch.tensor(list(Path(text).read_bytes())).view(-1, 1, int(length))
    with torch.inference_mode():
        model(windows[0, :, :32])  # starts the threads, and brings in every weight
        start = time.perf_counter()
        losses = [model(window, labels=window, use_cache=False).loss.item() for window in windows]
        seconds = time.perf_counter() - start
    return {"tokens_per_second": windows.numel() / seconds, "loss": sum(losses) / len(losses)}


if __name__ == "__main__":
    print(json.dumps(sgemm(sys.argv[2]) if sys.argv[1] == "sgemm" else evaluate(*sys.argv[2:])))
