"""Masks are learned as PyTorch learns them by LLM-Shearing's formulas, given the same noise."""

import json
import math
from collections import defaultdict

import pytest
import torch

import judge
import newer_families
import test_cuts as cuts
from harness.program import Program
from judge import FAMILIES
from masked import LIMIT, Masked
from test_engine import reference, saved
from test_gradients import NOISE, TOLERANCE, loss_of, read_gradients

LENGTH, BATCH, MICRO_BATCH = 17, 3, 2
EVERYTHING = {"layers": 3, "hidden": 36, "heads": 2, "kv_heads": 1, "ffn": 23}
CANNOT_CUT = {
    "gemma2": ["hidden"],
    "gemma3_text": ["hidden"],
    "mixtral": ["ffn"],
    "qwen3_moe": ["ffn"],
    "gpt_neox": ["hidden", "heads", "kv_heads"],
    "gpt2": ["hidden", "heads", "kv_heads"],
}
NEWER = {
    "gpt_oss": "layers heads kv_heads",
    "glm4": "layers heads kv_heads ffn",
    "glm4_moe": "layers hidden heads kv_heads",
    "qwen2_moe": "layers hidden heads kv_heads",
    "olmo2": "layers ffn",
    "phi": "layers ffn",
    "opt": "layers ffn",
    "cohere2": "layers heads kv_heads ffn",
    "llama4_text": "layers heads kv_heads",
}


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def random_tokens(windows):
    return torch.randint(256, (windows, LENGTH), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def learn(tonsor, tmp_path):
    """Returns the driver's lists of numbers, by name."""

    def run(source, tokens, **request):
        request |= {"tokens": tokens.flatten().tolist(), "length": LENGTH}
        (tmp_path / "request.json").write_text(json.dumps(request))
        driver = Program(tonsor.path.with_name("masks"))
        lists = defaultdict(list)
        said = driver(source, tmp_path / "request.json", tmp_path / "out").stdout
        for name, *numbers in map(str.split, said.strip().splitlines()):
            lists[name].append(torch.tensor(list(map(float, numbers)), dtype=torch.float64))
        return lists

    return run


def add_gradients(masked, tokens, noises, warmth):
    """Upstream adds the constraints to each micro-batch's loss, which comes to the same."""
    for windows in tokens.split(MICRO_BATCH):
        masked.draw(next(noises))
        loss = loss_of(masked.model, windows) + masked.constraints(warmth)
        (loss * len(windows) / BATCH).backward()


def check_gradients(learn, tmp_path, source, target):
    masked, tokens = Masked(reference(source), target), random_tokens(BATCH)
    masked.model.get_input_embeddings().padding_idx = None
    generator = torch.Generator().manual_seed(1)
    for each in masked.parameters():
        each.data.uniform_(-1, 2.5, generator=generator)
    found = learn(source, tokens, values=flat(masked.parameters()).tolist(), **target)

    add_gradients(masked, tokens, iter(found["noise"]), warmth=0.5)
    sizes = [each.numel() for each in masked.parameters()]
    for gradient, each in zip(found["gradients"][0].split(sizes), masked.parameters()):
        assert (gradient - each.grad.flatten()).abs().max() < TOLERANCE * each.grad.abs().max()

    masked.settle()
    assert found["folded"][0].item() == pytest.approx(loss_of(masked.model, tokens).item(), 1e-5)

    for parameter in masked.model.parameters():
        parameter.data = parameter.grad
    masked.model.save_pretrained(tmp_path / "autograd")
    wanted = judge.weights(tmp_path / "autograd")
    floor = NOISE * flat(wanted.values()).abs().max()
    for name, gradient in read_gradients(tmp_path / "out"):
        error = (gradient - wanted[name].flatten()).abs().max()
        assert error <= TOLERANCE * wanted.pop(name).abs().max() + floor, name
    assert all(name.endswith("correction_bias") for name in wanted)  # which only chooses


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradients_and_the_fold_of_each_family(learn, tmp_path, family):
    target = {k: v for k, v in EVERYTHING.items() if k not in CANNOT_CUT.get(family, [])}
    check_gradients(learn, tmp_path, saved(tmp_path / "in", family), target)


@pytest.mark.parametrize(("name", "sizes"), NEWER.items())
def test_those_of_the_newer_families(learn, tmp_path, name, sizes):
    target = {size: EVERYTHING[size] for size in sizes.split()}
    check_gradients(learn, tmp_path, newer_families.saved(tmp_path / "in", name), target)


@pytest.mark.parametrize(
    "target", [{"hidden": 30}, {"heads": 4, "kv_heads": 2}, {"heads": 3, "kv_heads": 1}], ids=str
)
def test_one_mask_alone(learn, tmp_path, target):
    check_gradients(learn, tmp_path, saved(tmp_path / "in", num_hidden_layers=2), target)


@pytest.mark.parametrize(("kv_heads", "heads"), [(6, {"kv_heads": 4}), (2, {"kv_heads": 1})])
def test_learning_step_for_step(learn, tmp_path, kv_heads, heads):
    """With as many KV heads as heads, the masks are upstream's four."""
    steps, rate = 40, 1e-3
    target = EVERYTHING | heads | {"layers": 2, "heads": 4 if kv_heads == 6 else 2}
    source = saved(tmp_path / "in", num_hidden_layers=3, num_key_value_heads=kv_heads)
    tokens = random_tokens(steps * BATCH)
    found = learn(source, tokens, steps=steps, rate=rate, **target)

    masked = Masked(reference(source), target)
    masks, noises = masked.masks.values(), iter(found["noise"])
    groups = [list(masked.model.parameters()), masked.parameters()[::2], masked.parameters()[1::2]]
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups], betas=(0.9, 0.95), eps=1e-8, weight_decay=0
    )
    for step, batch in enumerate(tokens.split(BATCH)):
        warmup = steps // 10
        falling = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup)))
        for group, peak in zip(optimizer.param_groups, (rate, 1, -1)):
            group["lr"] = peak * ((step + 1) / warmup if step < warmup else falling)
        optimizer.zero_grad()
        add_gradients(masked, batch, noises, warmth=min(1, step / (steps / 5)))
        torch.nn.utils.clip_grad_norm_([each for group in groups for each in group], 1)
        optimizer.step()
        for mask in masks:
            mask.logits.data.clamp_(-LIMIT, LIMIT)

        sparsities = flat(mask.sparsities().mean() for mask in masks)
        assert (found["values"][step] - flat(masked.parameters())).abs().max() < 2e-3, step
        assert (found["sparsities"][step] - sparsities).abs().max() < 1e-4, step
    assert sparsities.min() > 0.1


@pytest.mark.parametrize("recipe", ["", "--method shearing"])
def test_from_learning_to_a_model_that_transformers_loads(tonsor, tmp_path, recipe):
    """The steps of docs/guides/llm-shearing.md, with the figures that each reports."""
    source, text = cuts.saved(tmp_path / "in", "llama"), cuts.Text(tmp_path)
    words = f"--layers 3 --hidden 36 --heads 2 --kv-heads 1 --ffn 23 --learn-masks {recipe}".split()
    pruned, trained = tmp_path / "pruned", tmp_path / "trained"
    report = tonsor.json("shear", source, pruned, *words, "--tokens", "2k", *text.flags)
    perplexity = cuts.perplexity(cuts.load(pruned), text.held_out)
    assert report["perplexity_after"] == pytest.approx(perplexity, rel=1e-4)

    flags = [*text.flags[:4], "--teacher", source, "--tokens", "2k"]
    tonsor("train", pruned, trained, *flags)
    before, after = (
        cuts.divergence(cuts.load(each), cuts.load(source), text.calibration)
        for each in (pruned, trained)
    )
    assert after < before
