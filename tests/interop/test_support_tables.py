"""Tries every yes and no in the tables of docs/convert.md and docs/families.md. Other tests
check the results."""

import pytest

import judge
import newer_families
import test_gguf_families as released
from harness.gguf import small_llama
from harness.llama import Llama
from harness.manual import SPAN, table
from harness.megatron import Megatron
from harness.meta import make_fp8, params_of, ranks_of, write_meta, write_mistral
from harness.packed import SAMPLES, llama_with
from harness.program import codes
from harness.shards import Dcp, Zero
from harness.tensors import DTYPES, write_safetensors
from harness.text import write_byte_tokenizer
from harness.torchfile import write_torch
from harness.trainers import Verl, write_litgpt, write_torchtune

# A refusal for any other reason, such as a bad stand-in, is no "no".
REFUSALS = {"cannot-express", "impossible", "quantized", "unsupported", "unsure"}
WINDOWS = "--data text.txt --seq-len 16 --samples 4"
RUN = ["generate {source} --prompt a --max-tokens 2", "score {source} " + WINDOWS]
RUN += ["eval {source} " + WINDOWS, "drop {source} {out} --count 1 " + WINDOWS]


def rows_by_name(heading, column, page="docs/convert.md"):
    rows = table(page, heading)
    return {name: row for row in rows for name in SPAN.findall(row[column])}


LAYOUTS = rows_by_name("Layouts", "Layout")
CUTTING = rows_by_name("Running and cutting", "`model_type`", "docs/families.md")
WRITING = rows_by_name("Converting and quantising", "`model_type`", "docs/families.md")
WEIGHTS = rows_by_name("Weights", "Such as")


@pytest.fixture
def check(tonsor, tmp_path):
    """Holds a row to what happens. `trials` has one command or several for each column."""
    (tmp_path / "text.txt").write_text("ab c ba " * 40)  # in the GGUF stand-in's few tokens

    def answer(command, out, refusals, **names):
        report = tonsor.json(*command.format(out=out, **names).split(), status=None, cwd=tmp_path)
        errors = set(codes(report, "error"))
        assert errors <= refusals, (command, report["findings"])
        return "no" if errors else "yes"

    def check(row, trials, refusals=REFUSALS, **names):
        stated = {title: {cell} for title, cell in row.items() if cell in ("yes", "no")}
        found = {
            title: {
                answer(command, f"out{column}-{place}", refusals, **names)
                for place, command in enumerate([trial] if isinstance(trial, str) else trial)
            }
            for column, (title, trial) in enumerate(trials.items())
        }
        assert found == stated

    return check


# ---- Layouts ------------------------------------------------------------------------------------

WRITERS = {
    "hf": lambda llama, path: llama.save(path),
    "hf-bin": lambda llama, path: llama.save(path, "bin"),
    "composer": lambda llama, path: write_torch(path, llama.composer_state_dict()),
    "meta": lambda llama, path: write_meta(path, params_of(llama), ranks_of(llama, 2)),
    "mistral": lambda llama, path: write_mistral(path, llama),
    "gguf": lambda _, path: small_llama("f32").save(path),
    "megatron": lambda llama, path: Megatron(llama).save(path),
    "dcp": lambda llama, path: Dcp(llama.tensors).save(path),
    "zero": lambda llama, path: Zero(llama.tensors, stage=3).save(path),
    "verl": lambda llama, path: Verl(llama).save(path),
    "torchtune": lambda llama, path: write_torchtune(path, llama),
    "litgpt": lambda llama, path: write_litgpt(path, llama),
    "safetensors": lambda llama, path: write_safetensors(path, llama.tensors),
    "torch": lambda llama, path: write_torch(path, llama.tensors),
}


def test_every_layout_has_a_row(tonsor, tmp_path):
    error = tonsor.refuses("inspect", tmp_path, "--from", "none")
    assert set(LAYOUTS) == set(error["fix"].removeprefix("choose one of ").split(", "))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tonsor, check, tmp_path, layout):
    llama = Llama(vocab_size=256, hidden_size=96, intermediate_size=64)
    write_byte_tokenizer(llama.save(tmp_path / "llama"))
    WRITERS[layout](llama, tmp_path / "source")
    assert tonsor.json("inspect", tmp_path / "source")["layout"] == layout
    write = "convert llama {out} --to " + layout
    trials = {
        "Read": "convert {source} {out}",
        "Run": RUN,
        "Cut": ["drop {source} {out} --blocks 1", "prune {source} {out} --sparsity 2:4 " + WINDOWS],
        "Write": write,
        "Write FP8": write + " --dtype fp8",
        "Write Q8_0": write + " --dtype q8_0",
    }
    source = "source" if layout == "gguf" else "source --like llama"
    check(LAYOUTS[layout], trials, REFUSALS | {"usage"}, source=source)


# ---- Families -----------------------------------------------------------------------------------

# What the released models have, where the config's default is another.
AS_RELEASED = {
    "mistral": {"sliding_window": None},
    "ministral": {"layer_types": ["full_attention"] * 3, "sliding_window": 128},
    "gemma2": {"tie_word_embeddings": True},
    "gemma3_text": {"num_hidden_layers": 6},
    "phi3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": judge.EXPERTS | {"num_experts": 3, "norm_topk_prob": True},
    "gpt_neox": {"hidden_act": "gelu"},
    "gpt2": {"n_inner": 56},
    "smollm3": {"pad_token_id": 0},
}
STAND_INS = {"baichuan": "baichuan2-7b", "deepseek_v2": "deepseek_v2-lite"}


def test_every_family_has_a_row():
    only_wrapped = {"qwen2_5_vl_text", "qwen3_vl_text"}
    wanted = {*judge.known_types(), *newer_families.WRAPPERS, "bloom"} - only_wrapped
    assert set(CUTTING) == set(WRITING) == wanted


def trials_for(family, source):
    """Saves a model of the family there."""
    name = STAND_INS.get(family, family)
    if name in newer_families.DECODERS | newer_families.WRAPPERS:
        released.saved(source, name)
        block, heads, experts = 3, 4, "75%"
    else:
        settings = {"vocab_size": 256, "head_dim": 8} | AS_RELEASED.get(family, {})
        judge.random_model(family, **settings).save_pretrained(source)
        block, heads, experts = 2, 3, 2
    write_byte_tokenizer(source)
    mixture = source
    if family.startswith("gemma4"):  # which has experts in only one of its sizes
        mixture = source.with_name("mixture")
        newer_families.saved(mixture, name, **newer_families.GEMMA4_LARGE)
    shear, drop = "shear source {out} " + WINDOWS, f"drop source {{out}} --blocks {block}"
    trials = {
        f"To {layout}": "convert source {out} --to " + layout.lower()
        for layout in ("Composer", "Meta", "Mistral", "GGUF")
    }
    return trials | {
        "W4A16": "quantize source {out} --type w4a16 --group-size -1 --method rtn " + WINDOWS,
        "Run": RUN,
        "Drop blocks": drop,
        "Drop sublayers": f"drop source {{out}} --attn {block} --mlp 2",
        "Heal": f"{drop} --heal {WINDOWS}",
        "Distil": f"{drop} --recover 16 {WINDOWS}",
        "Prune": "prune source {out} --sparsity 50% --method wanda " + WINDOWS,
        "Shear MLPs": shear + " --ffn 16 --no-heal",
        "Shear heads": shear + f" --heads {heads} --no-heal",
        "Shear hidden": shear + " --hidden 24 --no-heal",
        "Shear experts": f"shear {mixture.name} {{out}} {WINDOWS} --experts {experts} --no-heal",
        "Learn masks": shear + " --layers 2 --learn-masks --tokens 32 --no-heal",
    }


@pytest.mark.parametrize("family", CUTTING)
def test_families(check, tmp_path, family):
    row = CUTTING[family] | WRITING[family]
    check(row, trials_for(family, tmp_path / "source"), source="source")


# ---- Weights ------------------------------------------------------------------------------------


def write_of_type(kind, path):
    """Returns the layout."""
    if kind in ("q8_0", "iq4_nl", "q1_0"):
        small_llama(kind, hidden=256 if kind == "q1_0" else 64).save(path)
        return "gguf"
    llama = Llama(kind if kind in DTYPES else "f16", vocab_size=256)
    if kind == "fp8":
        ranks = ranks_of(llama)
        write_meta(path, params_of(llama), ranks, make_fp8(ranks, 3))
    else:
        (llama_with(SAMPLES[kind]) if kind in SAMPLES else llama).save(path)
    write_byte_tokenizer(path)
    return "meta" if kind == "fp8" else "hf"


@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights(check, tmp_path, kind):
    same_layout = " --to " + write_of_type(kind, tmp_path / "source")
    trials = {
        "Inspect": "inspect source",
        "Copy": "convert source {out}" + same_layout,
        "Drop blocks": "drop source {out} --blocks 2" + same_layout,
        "Cast": "convert source {out} --dtype f32",
        "Run": RUN,
    }
    check(WEIGHTS[kind], trials, source="source")
