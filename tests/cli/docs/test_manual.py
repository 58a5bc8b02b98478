"""The manual's commands run, its options exist and its links lead somewhere.

A page's commands run in order in one folder. An input that none of them has written is made by
INPUTS, so an example that uses a new name needs a line there. The guides call other programs too,
so tests/interop/test_guides.py runs those.
"""

import base64
import functools
import gzip
import itertools
import json
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest

from harness.families import save_family
from harness.gguf import small_llama
from harness.hub import PROXY_VARIABLES, Hub, files_in
from harness.llama import CONFIG, Llama, shapes
from harness.manual import FENCED, GUIDES, PAGES, ROOT, SPAN, prose
from harness.megatron import Megatron
from harness.meta import make_fp8, params_of, ranks_of, write_meta, write_mistral
from harness.packed import llama_with
from harness.shards import Dcp, Zero
from harness.tasks import items_of, write_lines
from harness.tensors import Tensor, write_safetensors, write_sparse_safetensors
from harness.text import write_byte_tokenizer
from harness.torchfile import write_torch

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# ---- Stand-ins for what the examples name -------------------------------------------------------

# As deep as a real model, so that the examples' layer numbers fit, and as narrow as can be.
LAYERS, HEADS = 32, 4
SIZES = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": HEADS}
SIZES |= {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 512}
UP = "model.layers.1.mlp.up_proj"
TEXT = "".join(random.Random(0).choices("abcdefgh ", k=300))
DOCUMENTS = json.dumps([{"text": TEXT}]).encode()
TIKTOKEN = b"".join(base64.b64encode(bytes([byte])) + b" %d\n" % byte for byte in range(256))


def tiny():
    return Llama(**SIZES, max_position_embeddings=512, rope_theta=5e5)


def hugging_face(path):
    write_byte_tokenizer(tiny().save(path))


def instruct(path):
    hugging_face(path)
    (path / "chat_template.jinja").write_text("{{ messages|join(' ', 'content') }}")


def multimodal(path):
    llama = tiny()
    llama.config = {"model_type": "llava", "text_config": llama.config}
    llama.tensors = {f"language_model.{name}": t for name, t in llama.tensors.items()}
    llama.save(path)


def without_weights(path):
    """Llama 2 7B as holes, for dry runs."""
    config = CONFIG | {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 32000}
    path.mkdir()
    (write_byte_tokenizer(path) / "config.json").write_text(json.dumps(config))
    layout = {name: ("f16", shape) for name, shape in shapes(config).items()}
    write_sparse_safetensors(path / "model.safetensors", layout)


def meta(path, fp8=False):
    ranks = ranks_of(tiny(), 2)
    scales = make_fp8(ranks, LAYERS) if fp8 else ()
    write_meta(path, params_of(tiny()), ranks, scales, parts=2 if fp8 else 0)
    (path / "tokenizer.model").write_bytes(TIKTOKEN)


def zero(path):
    Zero(tiny().tensors, stage=2).save(path, "global_step500")
    (path / "config.json").write_text(json.dumps(tiny().config))


def dcp(path):
    Dcp({"model": tiny().tensors}).save(path)


def shearing_run(path):
    logits = Tensor.random(random.Random(0), (LAYERS, HEADS))
    state = tiny().composer_state_dict() | {"model.l0_module.masks.head.z_loga": logits}
    path.mkdir(exist_ok=True)
    write_torch(path / "latest-rank0.pt", {"state": {"model": state}})
    write_torch(path / "config.pt", {"model": {"l0_module": {"target_model": {"n_heads": 2}}}})


def adapter(path):
    rng, (rows, columns) = random.Random(0), tiny().tensors[f"{UP}.weight"].shape
    factors = {"A": Tensor.random(rng, (2, columns)), "B": Tensor.random(rng, (rows, 2))}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["up_proj"]}
    path.mkdir()
    (path / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.{UP}.lora_{part}.weight": t for part, t in factors.items()}
    write_safetensors(path / "adapter_model.safetensors", named)


def update(path):
    write_torch(path, {f"{UP}.weight": tiny().tensors["model.layers.0.mlp.up_proj.weight"]})


def holding(data):
    return lambda path: path.write_bytes(data)


def items(task):
    return lambda path: write_lines(path, items_of(task, 20 if "dev" in path.name else 2))


INPUTS = {
    "llama base original padded pruned": hugging_face,
    "instruct": instruct,
    "llava": multimodal,
    "mixture": functools.partial(save_family, "mixtral", num_local_experts=8),
    "llama-GPTQ": lambda path: write_byte_tokenizer(llama_with("gptq-4").save(path)),
    "llama-2-7b": without_weights,
    "Llama3.1-8B Llama3.1-8B-Instruct Llama-3.1-70B/original": meta,
    "Llama-3.1-405B-FP8 Llama-3.1-405B-FP8/original": functools.partial(meta, fp8=True),
    "mistral": lambda path: write_mistral(path, tiny()),
    "checkpoint-500": zero,
    "run/global_step500": lambda path: zero(path.parent),
    "fsdp run/ep0-ba3200": dcp,
    "megatron-run": lambda path: Megatron(tiny()).save(path),
    "run": shearing_run,
    "my-lora run/checkpoint-500": adapter,
    "update_state_dict.pt": update,
    "llama-Q4_K_M.gguf": lambda path: small_llama("q4_0", LAYERS).save(path),
    "reserved_layers.json": holding(json.dumps([*range(2 * LAYERS - 3)]).encode()),
    "wiki.txt wikitext-2-test.txt": holding(TEXT.encode()),
    "c4.json c4_val.json": holding(DOCUMENTS),
    "c4.jsonl.gz": holding(gzip.compress(DOCUMENTS)),
    "hellaswag.jsonl": items("hellaswag"),
    "piqa.jsonl": items("piqa"),
    "mmlu-test.jsonl mmlu-dev.jsonl": items("mmlu"),
    "quiz.csv": holding(b"question,A,B,answer\nWool?,yes,no,A\n"),
    "local": Path.mkdir,
}
MAKERS = {name: make for names, make in INPUTS.items() for name in names.split()}
HUB_NAMES = [
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "meta-llama/Llama-2-7b-hf",
    "mistralai/Mistral-7B-v0.1",
    "openai-community/gpt2",
]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    hugging_face(folder := tmp_path_factory.mktemp("published"))
    with Hub() as server:
        for name in HUB_NAMES:
            server.publish(name, files_in(folder))
        yield server


# ---- Commands and options -----------------------------------------------------------------------

# Not the launcher's words, nor a pipe's. tonsor-mpi takes the same commands.
COMMAND = re.compile(r"(?:^|\$ |\$\(|build/)tonsor(?:-mpi)? ([^|)#\n]+)", re.M)
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")
PLACEHOLDER = re.compile(r"[A-Z]+")
OTHER_PROGRAMS_OPTIONS = {"--afresh", "--calibration", "--llama-2", "--llama-bench"}  # of bench/


@pytest.fixture(scope="module")
def helps(tonsor):
    """Each command's help, and the program's under the empty name."""
    first = tonsor("--help").stdout
    names = set(re.findall(r"^ +(?:tonsor )?(?!tonsor)([a-z]+)(?: +[A-Z]|  |$)", first, re.M))
    return {name: tonsor(name, "--help").stdout for name in names} | {"": first}


def is_whole(words):
    """In running text, a command may lack its operands or have names in capitals for them."""
    return len(words) > 1 and words[1][0] != "-" and not any(map(PLACEHOLDER.fullmatch, words))


def commands_of(page):
    """Those of the shell blocks, and the whole ones in the text and its tables."""
    text = page.read_text().replace("\\\n", " ")
    for match in re.finditer(f"{FENCED.pattern}|{SPAN.pattern}", text, FENCED.flags):
        language, block, span = match.groups()
        if language in ("", "sh", "console"):
            yield from map(shlex.split, COMMAND.findall(block))
        elif span and span.startswith("tonsor ") and is_whole(words := shlex.split(span)[1:]):
            yield words


def provide(name, folder):
    if (make := MAKERS.get(name.rstrip("/"))) and not (path := folder / name).exists():
        path.parent.mkdir(exist_ok=True)
        make(path)


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def made_cheap(words, folder):
    """The last of an option counts, so the example's own are still parsed."""
    if "llama-2-7b/" in words:
        return [*words, "--dry-run"]
    if "--method" in words and "--data" not in words:  # The simpler examples write their own text.
        provide("wiki.txt", folder)
        words = [*words, "--data", "wiki.txt"]
    if "--learn-masks" in words:
        return [*words, "--tokens", 32, "--seq-len", 16, "--samples", 4]
    if "--recover" in words:
        return [*words, "--recover", 32, "--seq-len", 16, "--samples", 4]
    if words[0] == "train":
        length = ["--time", "0.01s"] if "--time" in words else ["--tokens", 32]
        return [*words, *length, "--seq-len", 16, "--batch-tokens", 16]
    if words[0] == "shrink":
        limit = ["--limit", 1] if "--task" in words else []
        return [*words, *limit, "--size", "60%", "--seq-len", 16, "--samples", 4]
    if "--task" in words:
        return [*words, "--limit", 1]
    if {"eval", "score", "prune", "--count", "--data", "--keep"} & set(words):
        return [*words, "--seq-len", 16, "--samples", 4]
    return words


def run(tonsor, words, folder, writes, env):
    words = [word.lstrip("/") for word in words]  # so that all stays in the folder
    words, redirect = (words[:-2], words[-1]) if ">" in words else (words, None)
    for before, word in itertools.pairwise(words):
        if before != "--to":
            provide(word.rpartition("=")[2], folder)
    if writes:  # Many examples write to the same name.
        remove(folder / words[2])
    result = tonsor(*made_cheap(words, folder), status=None, cwd=folder, env=env)
    if any(word.startswith("cuda") for word in words) and "no-device" in result.stderr:
        return  # Its options were understood, which is all that can be seen without a GPU.
    allowed = (0, 1) if words[0] == "diff" else (0,)
    assert result.status in allowed, f"tonsor {shlex.join(words)}\n{result.stderr}{result.stdout}"
    if redirect:
        (folder / redirect).write_text(result.stdout)


WITH_COMMANDS = [page for page in PAGES if page not in GUIDES and any(commands_of(page))]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_run(tonsor, helps, hub, page, tmp_path):
    env = dict.fromkeys(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", *PROXY_VARIABLES])
    env["HF_ENDPOINT"] = hub.url
    for words in commands_of(page):
        run(tonsor, words, tmp_path, " SRC DST " in helps.get(words[0], ""), env)


def test_every_command_has_an_example(helps):
    assert {words[0] for page in PAGES for words in commands_of(page)} == set(helps) - {""}


@each_page
def test_the_options_in_the_text_exist(helps, page):
    text = prose(page)
    if page.name == "replacing.md":  # whose first column has the other programs'
        text = re.sub(r"^\|[^|]*", "", text, flags=re.M)
    for span in SPAN.findall(text):
        first = span.removeprefix("tonsor ").split()[0]
        if first in helps or first.startswith("--"):
            known = OPTION.findall(helps.get(first) or "".join(helps.values()))
            assert set(OPTION.findall(span)) - OTHER_PROGRAMS_OPTIONS <= set(known), span


def test_every_option_is_in_the_manual(helps):
    manual = "".join(page.read_text() for page in PAGES)
    missing = set(OPTION.findall("".join(helps.values()))) - set(OPTION.findall(manual))
    assert not missing


@each_page
def test_the_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    code = [block for _, block in FENCED.findall(page.read_text())] + SPAN.findall(prose(page))
    assert set(re.findall(r"^make ([a-z][\w-]*)", "\n".join(code), re.M)) <= set(targets)


# ---- Links --------------------------------------------------------------------------------------


def links_of(page):
    """Each link within the repository, as a path and an anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page.resolve(), anchor


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), f"{path.name} has no #{anchor}"


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {path for path, _ in links_of(readme)}
