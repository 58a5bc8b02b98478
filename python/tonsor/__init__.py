"""Open, check, convert and cut LLM checkpoints.

    with tonsor.open("llama/") as model:
        weight = model["model.layers.0.mlp.up_proj.weight"].torch()
        model.save("halved/", {"model.layers.0.mlp.up_proj.weight": weight / 2})

Each command is a function. It takes the command's options as keywords, returns the report that
`--json` prints, and raises `Error` where the command would exit with 2.
"""

from ._checkpoint import Checkpoint, open
from ._findings import Error, Finding, TonsorWarning
from ._jobs import (
    convert,
    devices,
    diff,
    doctor,
    drop,
    eval,
    generate,
    inspect,
    patch,
    prune,
    quantize,
    save_update,
    score,
    shear,
    shrink,
    train,
)
from ._library import lib as _lib
from ._tensor import Tensor

__version__: str = _lib.tsr_version().decode()
__all__ = [
    "Checkpoint",
    "Error",
    "Finding",
    "Tensor",
    "TonsorWarning",
    "convert",
    "devices",
    "diff",
    "doctor",
    "drop",
    "eval",
    "generate",
    "inspect",
    "open",
    "patch",
    "prune",
    "quantize",
    "save_update",
    "score",
    "shear",
    "shrink",
    "train",
]
