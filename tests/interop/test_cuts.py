"""Cuts that are chosen from data: against the published methods in PyTorch, and in transformers."""

import json

import pytest
import torch
import transformers

import judge
import published
from harness.llama import read_config
from harness.program import codes
from harness.text import write_byte_tokenizer, write_random_text
from judge import FAMILIES

LENGTH, SAMPLES, VALIDATION, HELD_OUT = 64, 12, 2, 4
MIXTURES = {"mixtral", "qwen3_moe"}
FIXED_HEAD_SIZE = {"gpt2", "gpt_neox"}
NO_ROTATION = FIXED_HEAD_SIZE | {"gemma2", "gemma3_text"}


def saved(folder, family, dtype=torch.float32, stacked=False, **sizes):
    settings = {"num_hidden_layers": 4, "vocab_size": 256, "eos_token_id": None} | FAMILIES[family]
    model = judge.random_model(family, dtype, **settings | sizes)
    model.save_pretrained(folder, save_original_format=not stacked)
    return write_byte_tokenizer(folder)


def load(folder):
    """Only eager attention applies every family's soft caps."""
    model = judge.load(folder, dtype=torch.float32)
    model.set_attn_implementation("eager")
    return model


class Text:
    def __init__(self, folder, samples=SAMPLES):
        path = write_random_text(folder / "text.txt", LENGTH * (samples + VALIDATION + HELD_OUT))
        windows = torch.tensor(list(path.read_bytes())).view(-1, LENGTH)
        self.calibration, self.held_out = windows[:samples], windows[-HELD_OUT:]
        self.flags = ["--data", path, "--seq-len", LENGTH, "--samples", samples]


@pytest.fixture
def text(tmp_path):
    return Text(tmp_path)


@torch.no_grad()
def perplexity(model, windows):
    logits = model(windows, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, windows[:, 1:]).exp().item()


@torch.no_grad()
def divergence(model, base, windows):
    ours, theirs = (m(windows, use_cache=False).logits.log_softmax(-1) for m in (model, base))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def assert_reported(report, model, text):
    """What was written, as transformers runs it, is what was measured."""
    assert report["perplexity_after"] == pytest.approx(perplexity(model, text.held_out), rel=1e-3)
    assert report["parameters"] == model.num_parameters()


# ---- The published methods -----------------------------------------------------------------------


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_the_drops_that_follow_from_them(tonsor, text, tmp_path, family):
    source = saved(tmp_path / "in", family)
    wanted = published.similarities(load(source), text.calibration)
    found = tonsor.json("score", source, *text.flags)["similarity"]
    for kind, values in wanted.items():
        assert found[kind] == pytest.approx(values, abs=1e-4)

    for method, target in [
        ("similarity", "all"),
        ("consecutive", "block"),
        ("iterative", "attn"),
        ("loss", "mlp"),
    ]:
        flags = ["--count", 2, "--method", method, "--target", target, *text.flags]
        report = tonsor.json("drop", source, tmp_path / method, *flags)
        assert_reported(report, load(tmp_path / method), text)
        if method == "similarity":
            chosen = report["dropped"]["attn"] + [4 + i for i in report["dropped"]["mlp"]]
            best = torch.tensor(wanted["attn"] + wanted["mlp"]).topk(2).indices
            assert chosen == sorted(best.tolist())


@torch.no_grad()
def test_each_way_of_choosing_follows_its_definition(tonsor, text, tmp_path):
    source = saved(tmp_path / "in", "llama")

    def chosen(method, target, count):
        flags = ["--count", count, "--method", method, "--target", target, "--force", *text.flags]
        return tonsor.json("drop", source, tmp_path / "out", *flags)["dropped"]

    ends = [run() for _, run in published.walk(load(source), text.calibration)]
    for count in (2, 3):
        spans = [published.mean_cosine(a[0], b[1]) for a, b in zip(ends, ends[count - 1 :])]
        first = spans.index(max(spans))
        assert chosen("consecutive", "block", count)["blocks"] == list(range(first, first + count))

    gone = {"attn": [], "mlp": []}
    for _ in range(4):
        scores = published.similarities(judge.skipping(load(source), **gone), text.calibration)
        left = [(scores[k][i], k, i) for k in gone for i in range(4) if i not in gone[k]]
        gone[max(left)[1]].append(max(left)[2])
    assert chosen("iterative", "all", 4) == {"blocks": []} | {k: sorted(v) for k, v in gone.items()}

    blocks = []
    for _ in range(2):
        left = [i for i in range(4) if i not in blocks]
        losses = [
            perplexity(judge.skipping(load(source), [*blocks, i]), text.calibration) for i in left
        ]
        blocks.append(left[losses.index(min(losses))])
    assert chosen("loss", "block", 2)["blocks"] == sorted(blocks)


def assert_pruned_as_published(pruned, dense, text, method, sparsity):
    """Rounding may turn a near tie, which moves the rest of a row or two. Each block is solved
    behind Tonsor's earlier ones, so that this goes no further."""
    matrices = [
        module.weight.T if isinstance(module, published.Conv1D) else module.weight
        for module in published.blocks_of(pruned).modules()
        if isinstance(module, (torch.nn.Linear, published.Conv1D))
    ]
    wrong_rows = []

    def compare(weight, gram, sparsity):
        found, wanted = matrices.pop(0), getattr(published, method)(weight, gram, sparsity)
        wrong_rows.append((~torch.isclose(found, wanted, atol=1e-3)).any(dim=1).sum().item())
        return found

    published.prune(dense, text.calibration, compare, sparsity)
    assert not matrices
    assert sum(wrong_rows) <= 4, (method, wrong_rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_pruning(tonsor, text, tmp_path, family):
    source = saved(tmp_path / "in", family)
    cases = [("magnitude", (0.3,)), ("wanda", (0.6,)), ("sparsegpt", (2, 4)), ("sparsegpt", (0.5,))]
    for method, sparsity in cases:
        flags = ["--method", method, "--sparsity", ":".join(map(str, sparsity)), *text.flags]
        if family in MIXTURES:
            flags += ["--exclude", "experts"]
        report = tonsor.json("prune", source, tmp_path / "out", "--force", *flags)
        assert_reported(report, model := load(tmp_path / "out"), text)
        assert_pruned_as_published(model, load(source), text, method, sparsity)


@pytest.mark.parametrize("stacked", [False, True])
def test_each_expert_is_pruned_on_its_own_tokens(tonsor, text, tmp_path, stacked):
    source = saved(tmp_path / "in", "mixtral", stacked=stacked)
    flags = ["--method", "wanda", "--sparsity", "2:4", *text.flags]
    assert tonsor.json("prune", source, tmp_path / "out", *flags)["sparsity_pattern"] == "2:4"

    model, calls = load(source), []
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    perplexity(model, text.calibration)
    (inputs, routes, _), pruned = calls[0], load(tmp_path / "out").model.layers[0].mlp.experts
    for expert, weight in enumerate(experts.gate_up_proj.detach()):
        x = inputs[(routes == expert).any(-1)]
        gate, up = (x @ weight.T).chunk(2, -1)
        inner, down = torch.nn.functional.silu(gate) * up, experts.down_proj[expert].detach()
        assert torch.equal(pruned.gate_up_proj[expert], published.wanda(weight, x.T @ x, (2, 4)))
        assert torch.equal(pruned.down_proj[expert], published.wanda(down, inner.T @ inner, (2, 4)))


def test_the_update_patches_the_original_in_torch(tonsor, text, tmp_path):
    source, file = saved(tmp_path / "in", "llama"), tmp_path / "update_state_dict.pt"
    flags = ["--sparsity", "50%", "--exclude", "q_proj", "--save-update", file, "--seq-len", LENGTH]
    assert tonsor.json("prune", source, tmp_path / "out", *flags, "--samples", 32)["healed"]
    model, update = load(source), judge.load_torch(file)
    assert not any("q_proj" in name for name in update)
    assert not model.load_state_dict(update, strict=False).unexpected_keys
    judge.assert_same_bits(model.state_dict(), load(tmp_path / "out").state_dict())


# ---- Healing and shearing ------------------------------------------------------------------------


def cuts_for(family):
    yield "drop", ["--blocks", 1]
    yield "drop", ["--attn", "0,2", "--mlp", 3]
    yield "prune", ["--sparsity", "2:4"]
    shape = ["--layers", 3, "--ffn", 20 if family == "qwen3_moe" else 40]
    shape += [] if family in FIXED_HEAD_SIZE else ["--heads", 4]
    yield "shear", shape + ([] if family in NO_ROTATION else ["--hidden", 44])


@pytest.mark.parametrize("family", [*FAMILIES, "stacked"])
def test_healing_brings_every_cut_nearer_the_original(tonsor, assert_logits, tmp_path, family):
    stacked = family == "stacked"
    family = "qwen3_moe" if stacked else family
    base = load(source := saved(tmp_path / "in", family, stacked=stacked))
    torch.manual_seed(0)
    unseen = base.generate(torch.ones(16, 1, dtype=int), do_sample=True, top_k=0, max_length=32)
    for command, flags in cuts_for(family):
        apart = {}
        for way in ("--no-heal", "--heal"):
            out = tmp_path / way[2:]
            own_text = ["--seq-len", 32, "--samples", 96, "--force"]
            report = tonsor.json(command, source, out, *flags, way, *own_text)
            apart[way] = divergence(model := load(out), base, unseen)
            assert report["parameters"] == model.num_parameters()
        assert report["healed"], (flags, codes(report, "warning"))
        assert apart["--heal"] < 0.9 * apart["--no-heal"], flags
        assert apart["--heal"] == pytest.approx(report["kl_divergence"], rel=0.3), flags
    if not stacked:  # which transformers 4 does not know
        assert_logits(out, judge.logits(out))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_healing_in_bf16_is_as_good_as_in_f32(tonsor, tmp_path, family):
    base = load(source := saved(tmp_path / "in", family, num_hidden_layers=3))
    torch.manual_seed(0)
    unseen = base.generate(torch.ones(128, 1, dtype=int), do_sample=True, top_k=0, max_length=32)
    out, own_text = tmp_path / "out", ["--seq-len", 32, "--samples", 64, "--force"]
    for command, *flags in ("prune", "--sparsity", 0.5), ("drop", "--count", 1):
        apart = []
        for precision in "bf16", "f32":
            report = tonsor.json(command, source, out, *flags, *own_text, "--precision", precision)
            assert (report["healed"], report["precision"]) == (True, precision)
            apart.append(divergence(load(out), base, unseen))
        assert apart[0] != apart[1]
        assert apart[0] == pytest.approx(apart[1], rel=0.05)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - FIXED_HEAD_SIZE))
def test_a_sheared_model_is_what_was_measured(tonsor, text, tmp_path, family):
    source = saved(tmp_path / "in", family, torch.bfloat16)
    for flags in (["--kv-heads", 1, "--heads", 2, "--no-heal"], ["--keep", "70%"]):
        report = tonsor.json("shear", source, tmp_path / "out", *flags, "--force", *text.flags)
        assert_reported(report, load(tmp_path / "out"), text)
    assert 0.65 < report["parameters"] / report["parameters_before"] <= 0.7
    assert {t.dtype for t in judge.weights(tmp_path / "out").values()} == {torch.bfloat16}


@torch.no_grad()
def test_what_does_nothing_is_sheared_off_without_loss(tonsor, text, tmp_path):
    """Idle heads in both groups, idle channels, and a stream that lies in a subspace."""
    model = load(saved(tmp_path / "in", "qwen3"))
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.config.tie_word_embeddings = False
    basis = torch.linalg.qr(torch.randn(48, 40, generator=torch.Generator().manual_seed(0))).Q
    model.model.embed_tokens.weight.copy_(model.model.embed_tokens.weight @ basis @ basis.T)
    for layer, block in enumerate(model.model.layers):
        for head in (layer % 3, 3 + (layer + 1) % 3):
            block.self_attn.o_proj.weight[:, 16 * head : 16 * head + 16] = 0
        block.mlp.down_proj.weight[:, layer::7] = 0
        for writer in (block.self_attn.o_proj, block.mlp.down_proj):
            writer.weight.copy_(basis @ basis.T @ writer.weight)
    model.save_pretrained(tmp_path / "in")
    flags = ["--heads", 4, "--ffn", 48, "--hidden", 40, "--no-heal", *text.flags]
    tonsor("shear", tmp_path / "in", tmp_path / "out", *flags)
    assert read_config(tmp_path / "out")["num_key_value_heads"] == 2
    found, wanted = judge.logits(tmp_path / "out"), judge.logits(tmp_path / "in")
    torch.testing.assert_close(found, wanted, atol=0.01, rtol=0)


def test_a_sheared_model_goes_to_composer_and_back(tonsor, text, tmp_path):
    config = {"vocab_size": 256, "num_key_value_heads": 6}
    judge.random_model(**config).save_pretrained(source := tmp_path / "in")
    flags = ["--layers", 2, "--hidden", 32, "--heads", 4, "--ffn", 40, "--to", "composer"]
    file = tmp_path / "sheared.pt"
    report = tonsor.json("shear", write_byte_tokenizer(source), file, *flags, *text.flags)
    assert judge.load_torch(file)["model.transformer.blocks.1.attn.wq.weight"].shape == (32, 32)
    tonsor("convert", file, tmp_path / "back")
    assert_reported(report, load(tmp_path / "back"), text)
    record = json.loads((tmp_path / "back/tonsor-cut.json").read_text())
    assert record["shape"] == report["shape"]
    assert isinstance(load(tmp_path / "back"), transformers.LlamaForCausalLM)


def test_phi3_with_longrope_keeps_a_shape_that_loads(tonsor, text, tmp_path):
    source, out = saved(tmp_path / "in", "phi3"), tmp_path / "out"
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    flags = ["--set", f"rope_scaling={json.dumps(rope)}", *text.flags]
    flags += ["--set", "original_max_position_embeddings=64"]
    tonsor.refuses("shear", source, out, "--heads", 4, *flags, says="8 times --heads")
    report = tonsor.json("shear", source, out, "--heads", 4, "--hidden", 32, *flags)
    assert_reported(report, load(out), text)


def test_a_gemma_3_that_is_cut_for_gguf_runs_in_llama_cpp(tonsor, llama_cpp, text, tmp_path):
    settings = {"num_hidden_layers": 7, "query_pre_attn_scalar": 16, "tie_word_embeddings": True}
    source, out = saved(tmp_path / "in", "gemma3_text", **settings), tmp_path / "out.gguf"
    scores = tonsor.json("score", source, *text.flags)
    scores["similarity"]["block"] = [0.1, 0.2, 0.9, 0.3, 0.4, 0.8, 0.5]  # 2 and 5 have no window
    (file := tmp_path / "scores.json").write_text(json.dumps(scores))
    flags = ["--count", 2, "--scores", file, "--no-heal", *text.flags]
    report = tonsor.json("drop", source, out, *flags)
    assert report["dropped"]["blocks"] == [2, 6]
    wanted = judge.logits_of(judge.skipping(load(source), blocks=report["dropped"]["blocks"]))
    atol = 2e-3 * wanted.abs().max().item()  # llama.cpp looks GELU up in a table of f16
    torch.testing.assert_close(llama_cpp.logits(out), wanted, atol=atol, rtol=1e-4)
