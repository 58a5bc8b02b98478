"""The engine computes what transformers does in float32.

TONSOR_WINDOWS sets how many windows the published models are compared on; `-rP` shows the figures.
"""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from transformers.utils import cached_file

import judge
import newer_families
from harness.doctor import edit_json
from harness.llama import read_config
from harness.program import Program
from harness.text import write_byte_tokenizer, write_random_text
from judge import FAMILIES, GPT2, SMOLLM2
from newer_families import DECODERS, WRAPPERS

TOLERANCE = 1e-4  # of the largest logit
REAL_WINDOWS = int(os.environ.get("TONSOR_WINDOWS", "2"))


def saved(folder, family="llama", **settings):
    if family not in FAMILIES:
        return newer_families.saved(folder, family, **settings)
    usual = {"num_hidden_layers": 5, "vocab_size": 256, "eos_token_id": None} | FAMILIES[family]
    judge.random_model(family, **usual | settings).save_pretrained(folder)
    return write_byte_tokenizer(folder)


def reference(folder):
    """Only eager attention applies every family's soft caps."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    kind = judge.kind_of(folder) if Path(folder).is_dir() else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_pretrained(folder, **options).eval()


@torch.no_grad()
def logits_for(model, windows):
    return torch.cat([model(window[None], use_cache=False).logits for window in windows])


@pytest.fixture
def agrees(tonsor, tmp_path):
    """Checks the engine's logits for a source against a model's: by default, that in the source."""
    driver = Program(tonsor.path.with_name("logits"))

    def check(source, model=None, length=70, windows=2, env=None):
        model = model or reference(source)
        generator = torch.Generator().manual_seed(0)
        vocabulary = model.config.get_text_config().vocab_size
        tokens = torch.randint(vocabulary, (windows, length), generator=generator)
        (tmp_path / "tokens.json").write_text(json.dumps(tokens.flatten().tolist()))
        driver(source, length, tmp_path / "tokens.json", tmp_path / "logits", env=env)
        found = torch.frombuffer(bytearray((tmp_path / "logits").read_bytes()), dtype=torch.float32)
        wanted = logits_for(model, tokens)
        assert (found.view_as(wanted) - wanted).abs().max() / wanted.abs().max() < TOLERANCE

    return check


# ---- Logits --------------------------------------------------------------------------------------


@pytest.mark.parametrize("family", [*FAMILIES, *DECODERS, *WRAPPERS])
def test_each_family_with_each_kernel_set(agrees, tmp_path, family):
    model = reference(folder := saved(tmp_path / "in", family))
    for kernels in ("scalar", "avx2", None):
        agrees(folder, model, env={"TONSOR_KERNELS": kernels})


TYPES = ["sliding_attention"] * 2 + ["full_attention"] * 3
VARIANTS = {
    "head-80": ("llama", {"head_dim": 80, "num_hidden_layers": 2}),
    "head-128": ("qwen3", {"head_dim": 128}),
    "head-256": ("gemma3_text", {"head_dim": 256}),
    "one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "wide-mlp": ("llama", {"intermediate_size": 1301, "num_hidden_layers": 2}),
    "large-vocabulary": ("gemma2", {"vocab_size": 8195, "final_logit_softcapping": 2.0}),
    "relu": ("llama", {"hidden_act": "relu"}),
    "soft-caps": ("gemma2", {"attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 9}),
    "no-soft-caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma3-caps": ("gemma3_text", {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0}),
    "window-of-one": ("mistral", {"sliding_window": 1}),
    "window-unused": ("qwen2", {"use_sliding_window": False}),
    "window-phi3": ("phi3", {"sliding_window": 9}),
    "window-mixtral": ("mixtral", {"sliding_window": 9}),
    "window-qwen3": ("qwen3", FAMILIES["qwen2"]),
    "window-qwen3-moe": ("qwen3_moe", FAMILIES["qwen2"]),
    "window-unused-smollm3": ("smollm3", {"use_sliding_window": False}),
    "window-listed-smollm3": ("smollm3", {"use_sliding_window": False, "layer_types": TYPES}),
    "no-rope-listed": ("smollm3", {"no_rope_layers": [0, 1, 1, 0, 0], "attention_bias": True}),
    "no-rope-at-all": ("smollm3", {"no_rope_layer_interval": 1}),
    "granite-tied": ("granite", {"tie_word_embeddings": True, "embedding_multiplier": 12}),
    "one-expert-each": ("mixtral", {"num_experts_per_tok": 1}),
    "many-experts": ("qwen3_moe", {"num_experts": 70, "num_experts_per_tok": 8}),
    "normalized-routing": ("qwen3_moe", {"norm_topk_prob": True}),
    "partial-rotary": ("phi3", {"partial_rotary_factor": 0.75}),
    "neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0}),
    "neox-odd-rotary": ("gpt_neox", {"rotary_pct": 0.65}),
    "neox-no-bias": ("gpt_neox", {"attention_bias": False, "hidden_act": "gelu_fast"}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "num_hidden_layers": 2}),
    "gpt2-by-depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 700}),
    "rope-in-halves": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True}),
    "raw-sigmoids": ("deepseek_v3", {"norm_topk_prob": False, "n_shared_experts": 1}),
    "biased-shared": ("deepseek_v2", {"mlp_bias": True}),
    "sparse-mixtures": ("deepseek", {"moe_layer_freq": 2, "norm_topk_prob": True}),
    "lone-expert": ("deepseek", {"num_experts_per_tok": 1, "norm_topk_prob": True}),
    "none-shared": ("deepseek", {"n_shared_experts": None, "attention_bias": True}),
    "phi-qk-norms": ("phi", {"qk_layernorm": True}),
    "llama4-top-2": ("llama4_text", {"num_experts_per_tok": 2, "use_qk_norm": False}),
    "wide-delta": ("qwen3_5_text", {"linear_value_head_dim": 70, "linear_conv_kernel_dim": 2}),
    "bf16": ("gemma2", {"dtype": torch.bfloat16}),
    "f16": ("gpt2", {"dtype": torch.float16}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(agrees, tmp_path, name):
    family, settings = VARIANTS[name]
    agrees(saved(tmp_path / "in", family, **settings))


@pytest.mark.parametrize("family", ["mistral", "ministral"])
def test_mistral_with_layer_types(agrees, tmp_path, family):
    folder = saved(tmp_path / "in", "mistral", num_hidden_layers=2, head_dim=8)
    types = ["full_attention", "sliding_attention"]
    edit_json(folder / "config.json", model_type=family, layer_types=types)
    agrees(folder)


@pytest.mark.parametrize(
    ("length", "windows", "window"),
    [(2, 300, None), (513, 2, None), (1100, 1, None), (1100, 1, 70), (1100, 1, 600)],
)
def test_lengths(agrees, tmp_path, length, windows, window):
    settings = {"sliding_window": window, "max_position_embeddings": 2048, "num_hidden_layers": 2}
    agrees(saved(tmp_path / "in", "mistral", **settings), length=length, windows=windows)


ORIGINAL = {"original_max_position_embeddings": 32}
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 4.0}
FACTORS = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.1, 2.0, 4.0, 7.0]}
SCALINGS = {
    "linear": {"type": "linear", "factor": 2.5},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "llama3": ORIGINAL
    | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn-betas": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
    "yarn-mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7},
    "yarn-attention": YARN | {"attention_factor": 0.8},
    "longrope": ORIGINAL
    | {"rope_type": "longrope"}
    | {k: sorted(v * 4) for k, v in FACTORS.items()},
}


def with_scaling(folder, scaling, **more):
    """In transformers 4's spelling, as published configs have it."""
    config = read_config(folder)
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling} | more))
    return folder


@pytest.mark.parametrize("name", SCALINGS)
def test_rope_scalings(agrees, tmp_path, name):
    folder = with_scaling(saved(tmp_path / "in", head_dim=32, num_hidden_layers=2), SCALINGS[name])
    for length in (32, 33, 200):  # around the original length, and past the longest
        agrees(folder, length=length, windows=1)


def phi3_with_longrope(folder):
    saved(folder, "phi3", num_attention_heads=4)
    return with_scaling(
        folder, FACTORS | {"type": "longrope"}, partial_rotary_factor=0.7, **ORIGINAL
    )


@pytest.mark.parametrize("length", [32, 33])
def test_phi3s_longrope(agrees, tmp_path, length):
    agrees(phi3_with_longrope(tmp_path / "in"), length=length)


def test_gemma3s_two_ropes(agrees, tmp_path):
    folder = saved(tmp_path / "in", "gemma3_text", query_pre_attn_scalar=16)
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
    }
    edit_json(folder / "config.json", rope_parameters=ropes)
    agrees(folder)
    agrees(with_scaling(folder, {"rope_type": "linear", "factor": 8.0}, rope_local_base_freq=50.0))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts(agrees, tmp_path, family):
    model = reference(saved(tmp_path / "in", family))
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in judge.weights(tmp_path / "stacked"))
    agrees(tmp_path / "stacked", model)


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral"])
def test_fp8_in_blocks(agrees, tmp_path, family):
    folder = saved(tmp_path / "in", family)
    values, codes = judge.weights(folder), judge.weights(folder)
    for name, weight in values.items():
        if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            grid = torch.rand(-(-weight.shape[0] // 32), weight.shape[1] // 8) / 200 + 3e-3
            scales = grid.repeat_interleave(32, 0).repeat_interleave(8, 1)[: len(weight)]
            codes |= {name: (weight / scales).to(torch.float8_e4m3fn), f"{name}_scale_inv": grid}
            values[name] = codes[name].float() * scales
    safetensors.torch.save_file(values, folder / "model.safetensors")
    model = reference(folder)
    fp8 = saved(tmp_path / "fp8", family)
    safetensors.torch.save_file(codes, fp8 / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 8]}
    edit_json(fp8 / "config.json", quantization_config=scheme)
    agrees(fp8, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropped_sublayers(tonsor, agrees, tmp_path, family):
    folder = saved(tmp_path / "in", family)
    model = judge.skipping(reference(folder), attn=[0, 2], mlp=[1, 2])
    for name, flags in (("zeroed", []), ("compact", ["--compact"])):
        tonsor(
            "drop", folder, tmp_path / name, "--attn", "0,2", "--mlp", "1-2", "--no-sync", *flags
        )
        agrees(tmp_path / name, model)


@pytest.mark.parametrize("layout", ["meta --mp 2", "mistral", "composer", "hf-bin"])
def test_other_layouts(tonsor, agrees, tmp_path, layout):
    folder = saved(tmp_path / "in", attention_bias=False, mlp_bias=False)
    (folder / "tokenizer.json").unlink()
    tonsor("convert", folder, tmp_path / "out", "--no-sync", "--to", *layout.split())
    agrees(tmp_path / "out", reference(folder))


# ---- eval ----------------------------------------------------------------------------------------


def predictions(model, windows):
    return logits_for(model, windows)[:, :-1].double().log_softmax(-1)


def perplexity(predicted, windows):
    return (-predicted.gather(-1, windows[:, 1:, None])).mean().exp().item()


@pytest.mark.parametrize(
    ("length", "count", "vocab"),
    [(20, 37, 256), (200, 3, 9000), (700, 2, 256), (500, 34, 256)],  # the last is two groups
)
def test_eval_against_a_base(tonsor, tmp_path, length, count, vocab):
    settings = {"vocab_size": vocab, "max_position_embeddings": 1024, "num_hidden_layers": 2}
    base = saved(tmp_path / "base", **settings)
    tonsor("drop", base, cut := tmp_path / "cut", "--blocks", 1, "--no-sync")
    text = write_random_text(tmp_path / "text.txt", length * count + 7)
    report = tonsor.json("eval", cut, "--against", base, "--data", text, "--seq-len", length)

    windows = torch.tensor(list(text.read_bytes()[:-7])).view(count, length)
    ours, theirs = (predictions(reference(folder), windows) for folder in (cut, base))
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    assert report["windows"] == count
    assert report["perplexity"] == pytest.approx(perplexity(ours, windows), rel=1e-5)
    assert report["base_perplexity"] == pytest.approx(perplexity(theirs, windows), rel=1e-5)
    assert report["kl_divergence"] == pytest.approx(divergence, rel=1e-5)
    assert report["top1_agreement"] == pytest.approx(agreement, abs=2e-4)  # for a near tie
    assert 0.02 < agreement < 0.98
    acceptance = torch.minimum(ours, theirs).exp().sum(-1).mean().item()
    assert report["acceptance_rate"] == pytest.approx(acceptance, rel=1e-5)


@pytest.mark.parametrize("sizes", [(256, 300), (9000, 4100)])  # the second spans parts of the head
def test_eval_against_a_base_with_other_padding(tonsor, tmp_path, sizes):
    folders = [saved(tmp_path / str(size), vocab_size=size) for size in sizes]
    text = write_random_text(tmp_path / "text.txt", 60)
    report = tonsor.json(
        "eval", folders[0], "--against", folders[1], "--data", text, "--seq-len", 20
    )

    windows = torch.tensor(list(text.read_bytes())).view(3, 20)
    whole = [predictions(reference(folder), windows) for folder in folders]
    ours, theirs = (each[..., : min(sizes)].log_softmax(-1) for each in whole)
    wanted = {
        "perplexity": perplexity(whole[0], windows),
        "base_perplexity": perplexity(whole[1], windows),
        "kl_divergence": (theirs.exp() * (theirs - ours)).sum(-1).mean().item(),
        "acceptance_rate": torch.minimum(ours, theirs).exp().sum(-1).mean().item(),
    }
    assert {name: report[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_perplexity_of_published_models(tonsor, shared, request, name):
    if name == SMOLLM2:
        request.getfixturevalue("smollm2")
    text, model = shared / "text/wikitext-2-test.txt", reference(name)
    found = tonsor.json("eval", name, "--data", text, "--samples", REAL_WINDOWS)["perplexity"]

    start = text.read_text(encoding="utf-8")[: 4000 * REAL_WINDOWS]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(start).input_ids
    windows = torch.tensor(tokens[: 512 * REAL_WINDOWS]).view(REAL_WINDOWS, 1, 512)
    with torch.no_grad():
        wanted = torch.stack([model(w, labels=w).loss for w in windows]).mean().exp().item()
    print(f"{name}, {REAL_WINDOWS} windows: {found:.5f}, and in transformers {wanted:.5f}")
    assert found == pytest.approx(wanted, rel=1e-3)


def test_the_specimens_perplexity_and_text(tonsor, shared, specimens):
    model, expected = (
        specimens / "stories260k",
        json.loads((specimens / "expected.json").read_text()),
    )
    report = tonsor.json(
        "eval", model, "--data", shared / "text/stories-heldout.txt", "--seq-len", 256
    )
    assert report["windows"] == expected["heldout_windows"]
    assert report["perplexity"] == pytest.approx(expected["perplexity"], abs=1e-5)
    text = tonsor("generate", model, "--max-tokens", 40).stdout
    assert text == expected["greedy_40_tokens_from_bos"] + "\n"


# ---- generate ------------------------------------------------------------------------------------


def assert_greedy(tonsor, folder, prompt, count, **options):
    report = tonsor.json("generate", folder, "--prompt", prompt, "--max-tokens", count)
    tokens = torch.tensor([list(prompt.encode())])
    options |= {"attention_mask": torch.ones_like(tokens), "do_sample": False}
    wanted = reference(folder).generate(tokens, max_new_tokens=count, **options)
    assert report["prompt_tokens"] + report["tokens"] == wanted[0].tolist()


@pytest.mark.parametrize("family", [*FAMILIES, *DECODERS, "gemma3"])
def test_greedy_generation(tonsor, tmp_path, family):
    assert_greedy(tonsor, saved(tmp_path / "in", family), "Shear the llama. " * 3, 20)


def test_a_prompt_of_several_batches(tonsor, tmp_path):
    folder = saved(tmp_path / "in", max_position_embeddings=2048, vocab_size=5000)
    assert_greedy(tonsor, folder, write_random_text(tmp_path / "text", 1020).read_text(), 8)


def test_generating_past_the_length_at_which_rope_changes(tonsor, tmp_path):
    prompt = "Shear the llama, and then"
    assert_greedy(tonsor, phi3_with_longrope(tmp_path / "phi3"), prompt, 24, use_cache=False)
    folder = saved(tmp_path / "llama", max_position_embeddings=30)
    assert_greedy(tonsor, with_scaling(folder, SCALINGS["dynamic"]), prompt, 24)


# ---- diff --logits -------------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["meta-mp8-repeated-kv", "composer-trainer"])
def test_specimens_that_compute_the_same(tonsor, specimens, name):
    sources = [specimens / name, specimens / "stories260k"]
    report = tonsor.json("diff", *sources, "--logits", "--like", sources[1])
    assert report["equal"]
    assert report["first_block"] is None


@pytest.mark.parametrize("block", [7, 20])
@pytest.mark.usefixtures("smollm2")
def test_a_small_change_is_placed_despite_massive_activations(tonsor, tmp_path, block):
    """Trained models hold values in a few tokens that are thousands of times the rest."""
    folder = Path(cached_file(SMOLLM2, "model.safetensors")).parent
    name = f"model.layers.{block}.self_attn.o_proj.weight"
    torch.save({name: judge.weights(folder)[name] * 1.02}, update := tmp_path / "update.pt")
    tonsor("patch", folder, tmp_path / "out", "--update", update, "--no-sync")
    flags = ["--logits", "--seq-len", 32]
    assert tonsor.json("diff", tmp_path / "out", folder, *flags, status=1)["first_block"] == block
