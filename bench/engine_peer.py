"""The Python that engine.py times. Each job prints one JSON object.

engine_peer.py sgemm torch|numpy
engine_peer.py transformers FOLDER TEXT LENGTH
"""

import importlib
import json
import sys
import time
from pathlib import Path

SQUARES = {2048: 8, 4096: 2}  # side: tries


def sgemm(name: str) -> dict[str, float]:
    library = importlib.import_module(name)
    best = 0.0
    for side, tries in SQUARES.items():
        a, b, out = (library.full((side, side), 0.7, dtype=library.float32) for _ in range(3))
        for _ in range(tries):
            start = time.perf_counter()
            library.matmul(a, b, out=out)
            best = max(best, 2 * side**3 / (time.perf_counter() - start))
    return {"flops": best}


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
