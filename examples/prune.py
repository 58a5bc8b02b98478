"""Prune a model with a rule of your own, and let Tonsor do the loading and the saving.

python examples/prune.py HuggingFaceTB/SmolLM2-135M-Instruct sparse/
"""

import sys

import tonsor

source, destination = sys.argv[1:]

with tonsor.open(source) as model:  # any layout; nothing is read yet
    pruned = {}
    for name, tensor in model.items():
        if ".mlp." in name and len(tensor.shape) == 2:
            weight = tensor.torch()
            smallest = weight.abs().argsort(dim=1)[:, : weight.shape[1] // 4]
            pruned[name] = weight.scatter_(1, smallest, 0)
    report = model.save(destination, pruned, progress=True)  # with its config and tokenizer

print(f"replaced {report['replaced']} matrices; the blocks are {report['sparsity']:.1%} zeros")
print(tonsor.generate(destination, "Once upon a time", max_tokens=20)["text"])
