"""Small, valid inputs for each fuzz target to start from, and words to splice into them."""

import base64
import bz2
import gzip
import io
import json
import lzma
import random
import re
import struct
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path

from harness import mlx, packed, tasks, trainers
from harness.gguf import Gguf, blocks, imatrix_of, old_imatrix, small_llama
from harness.llama import Llama
from harness.megatron import Megatron
from harness.random_jinja import DATA, random_template
from harness.shards import Dcp, Zero, grid
from harness.tensors import Tensor, write_safetensors
from harness.torchfile import Call, Global, View, pickle_of, write_legacy_torch, write_torch

WORDS = [
    *(b"0", b"-1", b"1e99", b"0.5", b"4294967296", b"9223372036854775807", b"null", b"[]", b"{}"),
    *(b"true", b"NaN", b"\\u0000", b"\\ud800", b"../", b"\x1b[2J", b"\xff" * 4, b"\xff" * 8),
    # In a pickle: 0, -1, 2^62 and 2^63 - 1.
    *(
        b"K\0",
        b"J\xff\xff\xff\xff",
        b"\x8a\x08" + bytes(7) + b"@",
        b"\x8a\x08" + b"\xff" * 7 + b"\x7f",
    ),
]


def tensor(*shape, dtype="f32"):
    return Tensor.random(random.Random(0), shape, dtype)


def file_of(write, *args, **options):
    with tempfile.TemporaryDirectory() as folder:
        return write(Path(folder, "file"), *args, **options).read_bytes()


def folder_of(save, *args, **options):
    """In the form that targets.c unpacks."""
    with tempfile.TemporaryDirectory() as folder:
        files = sorted(save(Path(folder), *args, **options).iterdir())
        return b"".join(
            f"\n==> {path.name}\n".encode() + without_crcs(path.read_bytes()) for path in files
        )


# ---- Containers ----------------------------------------------------------------------------------


def safetensors():
    tensors = {"a": tensor(2, 3), "b": tensor(dtype="i64"), "c": tensor(0, 2, dtype="bf16")}
    yield file_of(write_safetensors, tensors, {"format": "pt"})
    packed = file_of(write_safetensors, {"a": tensor(2, 4, dtype="u8")})
    yield packed.replace(b"U8", b"F4").replace(b"[2, 4]", b"[2, 8]")


def saved_objects():
    storage = tensor(24, dtype="f16")
    yield {
        "a": View(storage, 2, (3, 2, 2), (1, 6, 0)),
        "b": storage,
        "c": tensor(2, dtype="f8_e4m3"),
    }
    parameter = Call(Global("torch._utils", "_rebuild_parameter"), (tensor(2), True, OrderedDict()))
    yield {"state": {"model": OrderedDict({"a.b": parameter}), "rng": [tensor(1)]}, "step": 1}
    fields = {"_parameters": {"w": parameter}, "_buffers": {"b": storage}, "_modules": {}}
    yield Call(Global("torch.nn", "Linear"), (), fields | {"_non_persistent_buffers_set": {"b"}})


def without_crcs(data):
    """A CRC of zero is not checked, so a change to a record gets through to its parser."""
    return re.sub(rb"(PK\x01\x02.{12}).{4}", lambda entry: entry[1] + bytes(4), data, flags=re.S)


def torch_zip():
    for value in saved_objects():
        yield without_crcs(file_of(write_torch, value))
    stream = write_torch(io.BytesIO(), {"a": tensor(9)}, 4, zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("archive/byteorder", "big")
        archive.writestr("archive/tonsor/manifest.json", '{"version": 1, "files": ["a.json"]}')
        archive.writestr("archive/tonsor/files/a.json", "{}")
    yield stream.getvalue()
    data = file_of(write_torch, {"a": tensor(2)})
    *_, count, size, offset, _ = struct.unpack("<IHHHHIIH", data[-22:])
    end = struct.pack("<IQHHIIQQQQ", 0x06064B50, 44, 45, 45, 0, 0, count, count, size, offset)
    yield data[:-22] + end + struct.pack("<IIQI", 0x07064B50, 0, len(data) - 22, 1) + data[-22:]


def torch_legacy():
    for protocol, value in zip((2, 4, 2), saved_objects()):
        yield file_of(write_legacy_torch, value, protocol)


def pickles():
    plain = {"a": [1, 300, -70000, 2**40, 2**80, 0.5, None, True], 7: ("é", b"\0", {1}, ())}
    for protocol in range(2, 6):
        yield pickle_of([plain, plain, OrderedDict(x=1), frozenset("a"), bytearray(2)], protocol)
    yield from map(pickle_of, saved_objects())


def dcp():
    state = {"model": {"a.w": tensor(3, 2), "a.note": "x"}, "optimizer": {"m": tensor()}}
    yield folder_of(Dcp(state, grid(2, 2)).save)
    yield folder_of(Dcp({"a.w": tensor(2)}, grid(3)).save, per_rank=True)


def zero():
    tensors = {"a": tensor(3, 1), "b": tensor(2), "c": tensor(3), "d": tensor(3, 1)}
    for stage in (2, 3):
        # Unlike a zip, the legacy format survives a change in its pickle's length.
        states = Zero(tensors, stage, 2, frozen=["c"], shared={"d": "a"})
        yield folder_of(states.save, write=write_legacy_torch)


def documents():
    value = {"a": [1, -2.5e-7, 10**30, float("inf"), None], "é\n": {"b": "😀\x1b", "c": False}}
    yield json.dumps(value).encode()
    for encoding in ("utf-8-sig", "utf-16"):
        yield json.dumps(value, indent=1, ensure_ascii=False).encode(encoding)


# ---- Tokenizers ----------------------------------------------------------------------------------

LETTERS, MERGES = ["▁", "a", "b"], [("a", "b"), ("▁", "a"), ("▁", "ab"), ("▁", "▁")]
SPECIALS = ["<unk>", "<s>", "</s>"]
RANKED = [bytes([byte]) for byte in range(256)] + [b"ab", b" a", b" ab"]
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sentencepiece():
    def message(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    def piece(text, score=0, kind=1):
        return message(1, message(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, kind))

    pieces = [piece(text, kind=kind) for text, kind in zip([*SPECIALS, "<x>"], (2, 3, 3, 4))]
    pieces += [piece(text, -rank) for rank, text in enumerate([*map("".join, MERGES), *LETTERS])]
    normaliser = message(3, message(1, b"identity") + b"\x18\x01\x20\x00")
    yield b"".join(pieces) + message(2, b"\x18\x02") + normaliser
    pieces += [piece(f"<0x{byte:02X}>", kind=6) for byte in range(256)]
    yield b"".join(pieces) + message(2, b"\x18\x02\x98\x02\x01") + normaliser


def tiktoken():
    yield b"".join(b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(RANKED))


def tekken():
    sizes = {"default_vocab_size": len(RANKED) + 20, "default_num_special_tokens": 20}
    tokens = [
        {"rank": n, "token_bytes": base64.b64encode(t).decode()} for n, t in enumerate(RANKED)
    ]
    document = {"config": {"pattern": r"\p{L}+|\s+|.", "version": "v3", **sizes}, "vocab": tokens}
    yield json.dumps(document, separators=",:").encode()
    document["special_tokens"] = [{"rank": n, "token_str": t} for n, t in enumerate(SPECIALS)]
    yield json.dumps(document, separators=",:").encode()


def tokenizer_json():
    def document(tokens, specials, merges, model=(), **steps):
        ids = {text: number for number, text in enumerate(tokens)}
        ids |= {text: len(ids) + n for n, text in enumerate(specials) if text not in ids}
        added = [{"id": ids[text], "content": text, "special": True} for text in specials]
        model = {
            "type": "BPE",
            "vocab": {t: ids[t] for t in tokens},
            "merges": merges,
            **dict(model),
        }
        whole = {"added_tokens": added, "normalizer": None, "pre_tokenizer": None, "model": model}
        return json.dumps(whole | steps, ensure_ascii=False, separators=",:").encode()

    tokens, unknown = (
        [*SPECIALS, *map("".join, MERGES), *LETTERS],
        {"unk_token": "<unk>", "fuse_unk": True},
    )
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    yield document(tokens, SPECIALS, MERGES, unknown, pre_tokenizer=spaces)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    yield document(tokens, SPECIALS, [*map(" ".join, MERGES)], unknown, normalizer=normalizer)
    steps = [{"type": name} for name in ("NFKC", "Lowercase", "Strip")]
    yield document(
        tokens,
        SPECIALS,
        MERGES,
        unknown,
        normalizer={"type": "Sequence", "normalizers": steps},
        pre_tokenizer={"type": "Split", "pattern": {"Regex": "b*"}, "behavior": "MergedWithNext"},
        post_processor={
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
            "special_tokens": {"<s>": {"ids": [1]}},
        },
        decoder={"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]},
    )

    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*map(chr, shown), *map(chr, range(256, 512 - len(shown)))]
    steps = [
        {"type": "Split", "pattern": {"Regex": LLAMA_3_PATTERN}, "behavior": "Isolated"},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    yield document(
        [*letters, "ab", "Ġab"],
        ["<|begin_of_text|>", "<|end_of_text|>", *(f"<{n}>" for n in range(254))],
        [("a", "b"), ("Ġ", "ab")],
        {"ignore_merges": True},
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
    )


# ---- Models --------------------------------------------------------------------------------------

SIZES = {"hidden_size": 4, "intermediate_size": 2, "vocab_size": 11, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
META_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    **{f"{theirs}_proj": f"w{n}" for n, theirs in enumerate(("gate", "down", "up"), 1)},
    **{f".{letter}_proj": f".w{letter}" for letter in "qkvo"},
}


def hf_folder():
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    yield folder_of(Llama("bf16", **SIZES, head_dim=2, rope_scaling=rope).save)
    yield folder_of(Llama("bf16", tied=True, **SIZES).save, shards=2)
    windows = {"layer_types": ["full_attention"], "sliding_window": None, "drop_mlp_list": []}
    yield folder_of(Llama("bf16", **SIZES, **windows, model_type="mistral").save, "bin")


def packed_folders():
    for case in packed.CASES:
        yield folder_of(packed.fixture(case).save)

    def save_mixture(folder):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 4, "head_dim": 2}
        mlx.save_mixture("mixtral", folder, **sizes, num_hidden_layers=1, num_local_experts=2)
        (folder / "tokenizer.json").unlink()
        return folder

    yield folder_of(save_mixture)


def meta_folder():
    def meta_name(name):
        for theirs, metas in META_NAMES.items():
            name = name.replace(theirs, metas)
        return name

    def save(folder, write, file, **more):
        params = {"dim": 4, "n_layers": 1, "n_heads": 2, "n_kv_heads": 1, "norm_eps": 1e-5}
        (folder / "params.json").write_text(json.dumps(params | more))
        (folder / "tokenizer.model").write_bytes(next(sentencepiece()))
        write(folder / file, {meta_name(k): t for k, t in Llama("bf16", **SIZES).tensors.items()})
        return folder

    meta = {"vocab_size": -1, "multiple_of": 1, "ffn_dim_multiplier": 0.2, "rope_theta": 5e5}
    yield folder_of(save, write_legacy_torch, "consolidated.00.pth", **meta)
    mistral = {"vocab_size": 11, "hidden_dim": 2, "head_dim": 2, "sliding_window": 8}
    yield folder_of(save, write_safetensors, "consolidated.safetensors", **mistral)


def verl():
    def save_ranks(folder, values):
        for rank, value in enumerate(values):
            write_legacy_torch(
                folder / f"model_world_size_2_rank_{rank}.pt", {"a": value, "b": tensor()}
            )
        return folder

    whole = tensor(5, 2)
    for version, placements in [
        ("2.6", [trainers.shard(0), trainers.REPLICATE]),
        ("2.10", [trainers.shard(-1), trainers.shard(0)]),
        ("2.13", [trainers.shard(0, split_factor=2), trainers.shard(0)]),
    ]:
        ranks = [trainers.dtensor(whole, placements, (2, 1), (r, 0), version) for r in (0, 1)]
        yield folder_of(save_ranks, ranks)
    yield folder_of(save_ranks, [trainers.sharded_tensor(whole, rank, 2) for rank in (0, 1)])


def sharded_safetensors():
    for config in (True, False):
        yield folder_of(trainers.write_slices, Llama("bf16", **SIZES), config=config)


def torchtune():
    def save(folder, name, tensors):
        return write_legacy_torch(
            trainers.write_config(folder, llama.config) / name, tensors
        ).parent

    for model_type in ("phi3", "llama"):
        llama = Llama("bf16", **SIZES, model_type=model_type)
        yield folder_of(save, "torchtune_model_0.pt", trainers.torchtune_state_dict(llama))
    yield folder_of(save, "hf_model_0001_0.pt", llama.tensors)


def litgpt():
    def save(folder, older, **options):
        trainers.write_litgpt(folder, llama, **options)
        write_legacy_torch(folder / "lit_model.pth", trainers.litgpt_state_dict(llama, older))
        return folder

    llama = Llama("bf16", **SIZES)
    yield folder_of(save, False)
    yield folder_of(save, True, config=False, rope_adjustments="\n  factor: 2.0")
    yield folder_of(
        save, False, config=False, sliding_window_size=2, sliding_window_indices="\n- 1"
    )


def megatron():
    def save_rank(folder, spelling, layers):
        (saved,) = run.ranks(spelling, layers).values()
        return write_legacy_torch(folder / "rank.pt", saved).parent

    options = {"rotary_interleaved": True, "apply_layernorm_1p": True, "window_size": (3, 0)}
    run = Megatron(Llama("bf16", **SIZES), tp=1, **options)
    yield folder_of(save_rank, "engine", [1, 0])
    yield folder_of(save_rank, "legacy", [1])
    yield folder_of(run.save_distributed, common_file=False)


def gguf():
    def llama(architecture="llama", **keys):
        model = small_llama("f16", 2, architecture, hidden=8)
        model.keys |= {f"{architecture}.{key}": value for key, value in keys.items()}
        return model

    yield bytes(small_llama("q4_0", layers=1))
    yield bytes(llama(**{"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}))
    yield bytes(llama("deci", feed_forward_length=[12, 12], leading_dense_block_count=1))
    yield bytes(Gguf({"general.alignment": 2}, {"a": blocks(random.Random(0), (1, 256), "q6_k")}))

    model = llama()
    model.tensors["rope_freqs.weight"] = Tensor.of([2.0])
    model.keys["tonsor.config"] = json.dumps(Llama(**SIZES).config)
    model.keys |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}
    model.keys |= {"tokenizer.ggml.merges": ["a b"], "tokenizer.chat_template": "{{ x }}"}
    yield bytes(model)

    model = llama(expert_count=2, expert_used_count=1)
    for name, t in list(model.tensors.items()):
        if name.split(".")[-2] in ("ffn_gate", "ffn_up", "ffn_down"):
            del model.tensors[name]
            model.tensors[name.replace(".weight", "_exps.weight")] = tensor(
                2, *t.shape, dtype="f16"
            )
            model.tensors[f"{name[:5]}.ffn_gate_inp.weight"] = tensor(2, 8)
    yield bytes(model)

    model = llama("gemma2", **{"attention.sliding_window": 4})
    for layer in range(2):
        for name in ("post_attention_norm", "post_ffw_norm"):
            model.tensors[f"blk.{layer}.{name}.weight"] = tensor(8)
    yield bytes(model)


def data_files():
    records = [{"text": "ab\n😀", "meta": {"id": "}"}}, {"text": ["a", ""]}, "b"]
    for text in ("ab\r\n\r\né😀", json.dumps(records), "\n".join(map(json.dumps, records))):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            yield text.encode(encoding)
        yield gzip.compress(text.encode(), mtime=0)


def chat_templates():
    for seed in range(200):
        yield random_template(seed).replace("messages[0]", repr(DATA)).encode()
    yield b"{% for m in messages %}{{ m.role ~ m.content|tojson ~ m.n }}{% endfor %}"


def one_file(name, content):
    return b"\n==> %s\n%s" % (name.encode(), content)


def json_records():
    parts = [{"type": "text", "text": "a"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [{}]}]
    turns = [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f"}'}]
    for record in (
        {"id": 1.5, "Body": "a\n😀"},
        {"messages": messages, "tools": "[{}]"},
        {"conversations": turns, "system": "s"},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
        {"prompt": messages, "completion": "a"},
        {"input_ids": [1, 2], "attention_mask": [1, 0]},
    ):
        yield one_file("a.json", json.dumps([record, None, record, messages, [3]]).encode())
    for pack in (bz2.compress, lzma.compress):
        yield one_file("a.jsonl", pack(b'{"text": "a"}\n"b"'))


def tables():
    yield one_file("a.csv", b'Title,,\r\n,,\r\nid,text,n\r\n1,"a\n""b""",2\r\n2,5" c,\r\n')
    yield one_file("a.csv", "sep=;\nprompt;completion\na;b\n".encode("utf-16"))
    yield one_file("a.csv", b'messages\n"[{""role"": ""user"", ""content"": ""a""}]"\n')
    yield one_file("a.tsv", b'1\t"Oh," he said.\n2\tb\n')


def mds():
    ids = struct.pack("<16q", *range(1, 17))
    for name, encoding, value in (
        ("tokens", "bytes", ids),
        ("tokens", "ndarray", b"\x41\x04\x10" + ids),
        ("input_ids", "ndarray:int64:16", ids),
        ("text", "str", b"a"),
        ("messages", "json", b'[{"role": "user", "content": "a"}]'),
    ):
        sample = struct.pack("<IB", len(value), 7) + value
        shard = struct.pack("<4I", 2, *(16 + i * len(sample) for i in range(3))) + 2 * sample
        entry = {"format": "mds", "version": 2, "samples": 2, "column_names": ["n", name]}
        entry |= {"column_encodings": ["uint8", encoding], "column_sizes": [1, None]}
        entry |= {"raw_data": {"basename": "a", "bytes": len(shard)}, "zip_data": {"basename": "b"}}
        index = one_file("index.json", json.dumps({"shards": [entry]}).encode())
        yield index + one_file("a", shard)
        yield index + one_file("b", gzip.compress(shard, mtime=0))


def imatrices():
    sums = {"blk.0.attn_q.weight": [1.0, 0.0, 2.5], "output.weight": [4.0]}
    yield from (bytes(imatrix_of(sums)), old_imatrix(sums), old_imatrix(sums, dataset=None))


def task_items():
    for name in tasks.MAKERS:
        yield "\n".join([name, *map(json.dumps, tasks.items_of(name, 2))]).encode()
    yield b'mine\nquestion,A,B,C,answer\nq,x,y,,2\n"r\n",1,2,3,3\n'
    yield b'mine\n{"context": "c", "query": "q", "options": {"a": "x", "b": 2}, "gold": "(b)"}'
    yield b"mmlu\nq,a,b,c,d,A\nr,a,b,c,d,D\n"


def hub_names():
    yield from (
        b"gpt2",
        b"org/name@refs/pr/1",
        b"hf://models/org/name@v1.0/Q4/a-00001-of-00002.gguf",
    )


def cards():
    front = "license: other\nlicense_name: 'a b'\nbase_model:\n- a/b\nmodel-index:\n  - name: x\n"
    body = "# A model\n\n## Evaluation\n\n| a | b |\n\n```\n# code\n```\n\n## Licence\n"
    yield f"---\n{front}---\n{body}".encode()
    yield f"---\n{front}---\n{body}".replace("\n", "\r\n").encode()
    yield body.encode()


SEEDS = {
    "safetensors": safetensors,
    "torch-zip": torch_zip,
    "torch-legacy": torch_legacy,
    "pickle": pickles,
    "dcp": dcp,
    "zero": zero,
    "json": documents,
    "sentencepiece": sentencepiece,
    "tiktoken": tiktoken,
    "tekken": tekken,
    "tokenizer-json": tokenizer_json,
    "hf-folder": hf_folder,
    "packed": packed_folders,
    "meta-folder": meta_folder,
    "megatron": megatron,
    "verl": verl,
    "sharded-safetensors": sharded_safetensors,
    "torchtune": torchtune,
    "litgpt": litgpt,
    "gguf": gguf,
    "imatrix": imatrices,
    "data": data_files,
    "chat-template": chat_templates,
    "json-records": json_records,
    "csv": tables,
    "mds": mds,
    "task-items": task_items,
    "hub-name": hub_names,
    "card": cards,
}
