"""`shear --experts` and the experts' use: against the formulas in PyTorch, and in transformers."""

import pytest
import torch

import newer_families
import test_cuts
from test_cuts import Text, divergence, load, perplexity

# With the experts that are to stay. The older families have theirs stacked or one by one.
MIXTURES = {"mixtral": 2, "qwen3_moe-stacked": 3, "qwen2_moe": 2, "olmoe": 3, "qwen3_next": 2}
MIXTURES |= {"deepseek_v2": 6, "deepseek_v3": 9, "glm4_moe": 6, "gpt_oss": 5, "llama4": 2}
MIXTURES |= {"gemma4_text-moe": 3, "qwen3_5_moe": 3}
BY_CHOSEN_WEIGHTS = {"deepseek_v2", "deepseek_v3", "glm4_moe", "llama4"}


@pytest.fixture
def text(tmp_path):
    return Text(tmp_path)


def saved(folder, name):
    family, _, form = name.partition("-")
    if family in ("mixtral", "qwen3_moe"):
        return test_cuts.saved(folder, family, stacked=bool(form), num_hidden_layers=2)
    return newer_families.saved(folder, name)


def mixtures_of(model):
    """By layer: the module that has the experts, and their router."""
    found = {}
    for name, module in model.named_modules():
        if hasattr(module, "experts"):
            layer = int(name.split("layers.")[1].split(".")[0])
            found[layer] = module.experts, getattr(module, "router", None) or module.gate
    return found


@torch.no_grad()
def watched(model, windows):
    """By layer: the logits, each expert's weight for each token, and the length of its output."""
    calls, hooks, mixtures = {}, [], mixtures_of(model)
    for experts, router in mixtures.values():
        for module in experts, router, getattr(router, "proj", router):
            hooks.append(module.register_forward_hook(lambda m, *call: calls.update({m: call})))
    model(windows, use_cache=False)
    for hook in hooks:
        hook.remove()
    for layer, (experts, router) in mixtures.items():
        if "Llama4" in type(experts).__name__:  # which is given every token, already weighted
            (x,), (weights, logits) = calls[router]
            outputs = experts(x.repeat(logits.shape[1], 1)).view(-1, *x.shape)
            yield layer, logits, weights, outputs.norm(dim=-1).T
            continue
        x, chosen, chosen_weights = calls[experts][0]
        logits = calls[router.proj][1] if hasattr(router, "proj") else calls[router][1][0]
        ones = torch.ones(len(x), 1)
        outputs = torch.stack([experts(x, ones.long() * i, ones) for i in range(logits.shape[1])])
        weights = torch.zeros_like(logits).scatter(1, chosen, chosen_weights)
        yield layer, logits, weights, outputs.norm(dim=-1).T


def expert_use(model, windows, by_chosen_weights):
    for layer, logits, weights, lengths in watched(model, windows):
        top = logits.topk(int((weights[0] != 0).sum()))
        gates = torch.zeros_like(logits).scatter(1, top.indices, top.values.softmax(-1))
        use = {
            "share": (weights != 0).float().mean(0),
            "saliency": (gates * lengths).sum(0) / (gates != 0).sum(0).clamp(min=1),
            "router_weight": (weights if by_chosen_weights else logits.softmax(-1)).mean(0),
        }
        yield layer, use


def assert_only_rows_are_gone(model, original, kept):
    """transformers stacks the experts, however they are stored."""
    before = original.state_dict()
    for name, tensor in model.state_dict().items():
        wanted = before[name]
        if wanted.shape != tensor.shape:
            wanted = wanted[kept[int(name.split("layers.")[1].split(".")[0])]]
        assert torch.equal(tensor, wanted), name


@pytest.mark.parametrize("name", MIXTURES)
def test_use_and_the_published_choices(tonsor, text, tmp_path, name):
    original, count = load(source := saved(tmp_path / "in", name)), MIXTURES[name]
    use = dict(expert_use(original, text.calibration, name in BY_CHOSEN_WEIGHTS))
    scores = tonsor.json("score", source, *text.flags)["experts"]
    assert [layer for layer, shares in enumerate(scores["share"]) if shares] == list(use)
    for layer, figures in use.items():
        for key, wanted in figures.items():
            assert scores[key][layer] == pytest.approx(wanted.tolist(), rel=1e-3), (layer, key)

    for method, key in ("reap", "saliency"), ("expert-drop", "router_weight"):
        flags = ["--experts", count, "--method", method, *text.flags]
        report = tonsor.json("shear", source, tmp_path / method, *flags)
        kept = {layer: sorted(use[layer][key].topk(count)[1].tolist()) for layer in use}
        assert {layer: each for layer, each in enumerate(report["kept_experts"]) if each} == kept
    model = load(tmp_path / method)
    assert report["perplexity_after"] == pytest.approx(perplexity(model, text.held_out), rel=1e-3)
    assert_only_rows_are_gone(model, original, kept)


def test_a_contribution_is_relative_to_the_stream(tonsor, text, tmp_path):
    model, streams = load(source := saved(tmp_path / "in", "deepseek_v3")), []
    norm = model.model.layers[-1].post_attention_layernorm
    norm.register_forward_pre_hook(lambda _, given: streams.append(given[0].flatten(0, 1)))
    *_, (layer, _, weights, lengths) = watched(model, text.calibration)
    squares = (weights * lengths / streams[0].norm(dim=-1, keepdim=True)).square()
    wanted = squares.sum(0) / (weights != 0).sum(0).clamp(min=1)
    contributions = tonsor.json("score", source, *text.flags)["experts"]["contribution"]
    assert contributions[layer] == pytest.approx(wanted.tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("mixtral", "--hidden 40 --heads 4"),
        ("deepseek_v3", "--layers 4 --ffn 16"),
        ("gemma4_text-moe", ""),
        ("llama4_text", ""),
    ],
)
def test_healing_brings_fewer_experts_nearer_the_original(tonsor, tmp_path, name, more):
    original = load(source := saved(tmp_path / "in", name))
    windows = torch.randint(32, 127, (102, 32), generator=torch.Generator().manual_seed(0))
    (data := tmp_path / "text.txt").write_bytes(bytes(windows.flatten().tolist()))
    flags = ["--experts", "50%", *more.split(), "--data", data, "--seq-len", 32, "--samples", 96]
    report = tonsor.json("shear", source, tmp_path / "healed", *flags)
    tonsor("shear", source, tmp_path / "unhealed", *flags, "--no-heal")
    healed, unhealed = load(tmp_path / "healed"), load(tmp_path / "unhealed")
    unseen = windows[96:]
    assert divergence(healed, original, unseen) < 0.95 * divergence(unhealed, original, unseen)
    held_out = windows[-report["calibration"]["held_out_windows"] :]
    assert report["perplexity_after"] == pytest.approx(perplexity(healed, held_out), rel=1e-3)
    routers = [list(mixtures_of(model).values())[-1][1] for model in (healed, unhealed)]
    assert not torch.equal(*(getattr(router, "proj", router).weight for router in routers))
