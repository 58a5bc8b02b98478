"""Meta's layout, written from the format: names, row order, ranks, parts and scales."""

import json
import math
import random
import zipfile
from pathlib import Path

from harness.llama import head_size, shapes
from harness.tensors import DTYPES, Tensor, write_safetensors
from harness.torchfile import _pickled, read_torch, write_torch

NAMES = [
    ("model.embed_tokens", "tok_embeddings"),
    ("lm_head", "output"),
    ("model.", ""),
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    *((f"self_attn.{letter}_proj", f"attention.w{letter}") for letter in "qkvo"),
    ("mlp.gate_proj", "feed_forward.w1"),
    ("mlp.down_proj", "feed_forward.w2"),
    ("mlp.up_proj", "feed_forward.w3"),
]
PARAMS_405B = {
    "dim": 16384,
    "n_layers": 126,
    "n_heads": 128,
    "n_kv_heads": 8,
    "vocab_size": 128256,
    "ffn_dim_multiplier": 1.2,
    "multiple_of": 4096,
    "norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "use_scaled_rope": True,
}
PART_BYTES = 5_000_000_000


def meta_name(name):
    for theirs, metas in NAMES:
        name = name.replace(theirs, metas)
    return name


def ffn_width(params):
    width = int((params.get("ffn_dim_multiplier") or 1) * (8 * params["dim"] // 3))
    multiple = params.get("multiple_of", 256)
    return -(-width // multiple) * multiple


def split_axis(name, embedding_axis=0):
    if "norm" in name:
        return None
    return embedding_axis if "tok_emb" in name else int(".wo." in name or ".w2." in name)


def share(tensor, axis, rank, ranks):
    if axis is None:
        return tensor
    rows, columns = tensor.shape
    if axis == 0:
        return tensor.rows(range(rank * rows // ranks, (rank + 1) * rows // ranks))
    pieces = Tensor(tensor.dtype, (rows * ranks, columns // ranks), tensor.data)
    return pieces.rows(range(rank, rows * ranks, ranks))


def params_of(llama):
    config = llama.config
    return {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "vocab_size": config["vocab_size"],
        "multiple_of": config["intermediate_size"],
        "ffn_dim_multiplier": 0.1,
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
    }


def ranks_of(llama, count=1, embedding_axis=0):
    """A dictionary of tensors for each rank."""
    size, kv_heads = head_size(llama.config), llama.config["num_key_value_heads"]
    pairs = [i + j * size // 2 for i in range(size // 2) for j in (0, 1)]
    ranks = [{} for _ in range(count)]
    for name, stored in llama.state_dict().items():
        tensor, key = stored, meta_name(name)
        if ".wq." in key or ".wk." in key:
            tensor = tensor.rows([h + i for h in range(0, tensor.shape[0], size) for i in pairs])
        for rank, tensors in enumerate(ranks):
            if count > kv_heads and (".wk." in key or ".wv." in key):
                tensors[key] = share(tensor, 0, rank * kv_heads // count, kv_heads)
            else:
                tensors[key] = share(tensor, split_axis(key, embedding_axis), rank, count)
    return ranks


def scale_key(name, rank):
    _, layer, _, matrix, _ = name.split(".")
    return f"{layer}_feed_forward.{matrix}_{rank}"


def is_fp8(name, layers):
    return "feed_forward" in name and 0 < int(name.split(".")[1]) < layers - 1


def make_fp8(ranks, layers):
    """Puts random codes in the inner MLPs, and returns each rank's scales."""
    rng, scales = random.Random(0), [{} for _ in ranks]
    finite = [code for code in range(256) if code & 0x7F != 0x7F]
    for rank, tensors in enumerate(ranks):
        for name, t in tensors.items():
            if is_fp8(name, layers):
                tensors[name] = Tensor("f8_e4m3", t.shape, bytes(rng.choices(finite, k=t.count)))
                scales[rank][scale_key(name, rank)] = Tensor.of(
                    [rng.uniform(5e-4, 2e-3) for _ in range(t.shape[0])]
                )
    return scales


def part_path(folder, rank, part, parts):
    path = folder / f"consolidated.{rank:02}" / f"consolidated-{part + 1:05}-of-{parts:05}.pth"
    path.parent.mkdir(exist_ok=True)
    return path


def write_meta(folder, params, ranks, scales=(), parts=0):
    """With `parts`, each rank is a folder of that many files."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    for rank, tensors in enumerate(ranks):
        if not parts:
            write_torch(folder / f"consolidated.{rank:02}.pth", tensors)
        for part in range(parts):
            some = dict(list(tensors.items())[part::parts])
            write_torch(part_path(folder, rank, part, parts), some)
    for rank, tensors in enumerate(scales):
        write_torch(folder / f"fp8_scales_{rank}.pt", tensors)
    return folder


def write_mistral(folder, llama, **more):
    sizes = {"head_dim": head_size(llama.config), "hidden_dim": llama.config["intermediate_size"]}
    params = params_of(llama) | sizes | more
    del params["multiple_of"], params["ffn_dim_multiplier"]
    write_meta(folder, params, [])
    write_safetensors(folder / "consolidated.safetensors", ranks_of(llama)[0])
    return folder


def read_params(folder):
    return json.loads((folder / "params.json").read_text())


def read_ranks(folder, pattern="consolidated.*.pth"):
    return [dict(read_torch(path)) for path in sorted(folder.glob(pattern))]


def read_scales(folder):
    return read_ranks(folder, "fp8_scales_*.pt")


def _hollow(dtype, shape):
    return Tensor(dtype, tuple(shape), range(math.prod(shape) * DTYPES[dtype].size))


def _write_hollow_torch(path, tensors):
    """The storages are holes, and their CRCs are not filled in."""
    program, storages = _pickled(tensors, 2, legacy=False)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", program)
        for key, tensor in storages.items():
            record = zipfile.ZipInfo(f"archive/data/{key}")
            record.file_size = record.compress_size = len(tensor.data)
            record.header_offset, record.CRC = archive.fp.tell(), 0
            archive.fp.write(record.FileHeader())
            archive.start_dir = archive.fp.seek(len(tensor.data), 1)
            archive.filelist.append(record)
        archive.writestr("archive/version", "3\n")


def write_sparse_meta(folder, params, ranks=1, fp8=False):
    """A bf16 model of any size as rank folders, of zeros that take no room on disk."""
    config = {
        "hidden_size": params["dim"],
        "intermediate_size": ffn_width(params),
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": max(params["n_kv_heads"], ranks),
        "vocab_size": params["vocab_size"],
        "tie_word_embeddings": False,
    }
    parts, room = [], 0
    for name, whole in shapes(config).items():
        key = meta_name(name)
        shape = [n // ranks if axis == split_axis(key) else n for axis, n in enumerate(whole)]
        tensor = _hollow("f8_e4m3" if fp8 and is_fp8(key, params["n_layers"]) else "bf16", shape)
        if len(tensor.data) > room:
            parts.append({})
            room = PART_BYTES
        parts[-1][key] = tensor
        room -= len(tensor.data)

    write_meta(folder, params, [])
    codes = {name: t for part in parts for name, t in part.items() if t.dtype != "bf16"}
    for rank in range(ranks):
        for part, tensors in enumerate(parts):
            _write_hollow_torch(part_path(folder, rank, part, len(parts)), tensors)
        if scales := {scale_key(n, rank): _hollow("f32", t.shape[:1]) for n, t in codes.items()}:
            _write_hollow_torch(folder / f"fp8_scales_{rank}.pt", scales)
    return folder


def write_sparse_405b(folder: Path) -> None:
    """The FP8 download: 8 rank folders of 13 parts, and their scales."""
    write_sparse_meta(folder, PARAMS_405B, 8, fp8=True)
