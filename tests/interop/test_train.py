"""`train` takes the steps that PyTorch does, and shifts its mix as LLM-Shearing does."""

import math
import random

import pytest
import torch

import judge
from test_engine import reference, saved
from test_gradients import loss_of

LENGTH, WINDOWS = 16, 64  # so few that all before the validation windows are trained on
RATE, WARMUP, DECAY, CLIP, BETAS = 3e-3, 5, 0.3, 0.7, (0.8, 0.9)


def write_text(path, characters):
    path.write_text("".join(random.Random(0).choices(characters, k=LENGTH * WINDOWS)))
    return torch.tensor(list(path.read_bytes())).view(-1, LENGTH)


def share_of_rate(step, steps, schedule):
    if step < WARMUP:
        return (step + 1) / WARMUP
    done = (step - WARMUP) / (steps - WARMUP)
    return 0.1 + 0.9 * (1 - done if schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)


def train(model, teacher, batches, schedule):
    """Returns each step's loss, and its gradients' norm."""
    matrices, vectors = (
        [p for p in model.parameters() if (p.ndim > 1) == m] for m in (True, False)
    )
    groups = [{"params": matrices, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, RATE, BETAS)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: share_of_rate(step, len(batches), schedule)
    )
    losses, norms = [], []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(model, batch, teacher)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        losses.append(loss.item())
        optimizer.step()
        rates.step()
    return losses, norms


@pytest.mark.parametrize(
    ("family", "teacher", "schedule", "steps", "batch"),
    [
        ("llama", None, "cosine", 50, 3),
        ("gpt2", "llama", "linear", 50, 3),
        ("mixtral", None, "linear", 50, 3),
        ("gemma2", "gpt2", "cosine", 8, 131),  # in two unequal micro-batches
    ],
)
def test_the_losses_and_the_weights_are_pytorchs(
    tonsor, tmp_path, family, teacher, schedule, steps, batch
):
    source, out = saved(tmp_path / "in", family, num_hidden_layers=2), tmp_path / "out"
    teacher = teacher and saved(tmp_path / "teacher", teacher, num_hidden_layers=1)
    windows = write_text(tmp_path / "text.txt", "aaaabbcdefgh ")
    options = f"--seq-len {LENGTH} --no-shuffle --tokens {steps * batch * LENGTH} --lr {RATE}"
    options += f" --batch-tokens {batch * LENGTH} --warmup {WARMUP} --weight-decay {DECAY}"
    options += f" --clip {CLIP} --betas {BETAS[0]},{BETAS[1]} --schedule {schedule}"
    distils = ["--teacher", teacher] if teacher else []
    report = tonsor.json(
        "train", source, out, "--data", tmp_path / "text.txt", *options.split(), *distils
    )

    model, count = reference(source), report["domains"][0]["text_tokens"] // LENGTH
    batches = windows[torch.arange(steps * batch) % count].view(steps, batch, LENGTH)
    losses, norms = train(model, teacher and reference(teacher), batches, schedule)
    assert max(norms) > CLIP
    assert report["curve"]["losses"] == pytest.approx(losses, rel=1e-4)

    model.save_pretrained(tmp_path / "theirs")
    first, ours, theirs = map(judge.weights, (source, out, tmp_path / "theirs"))
    assert set(ours) == set(theirs)
    for name, wanted in theirs.items():
        # A bias on all keys has no gradient, so Adam steps by its rounding errors.
        if not name.endswith(("k_proj.bias", "c_attn.bias")):
            assert (ours[name] - wanted).norm() < 2e-3 * (wanted - first[name]).norm(), name

    judge.load(out)
    held_out = windows[-report["text"]["held_out_windows"] :]
    perplexity = loss_of(reference(out), held_out).exp().item()
    assert report["perplexity_after"] == pytest.approx(perplexity, rel=1e-5)


def test_the_proportions_follow_llm_shearings_rule(tonsor, tmp_path):
    source, out = saved(tmp_path / "in", num_hidden_layers=1), tmp_path / "out"
    texts = {"book": ("abcdefgh", 6, 5.4), "code": ("{}();", 3, 5.0), "sums": ("0123+=", 1, 5.9)}
    options, windows = [], {}
    for name, (characters, weight, loss) in texts.items():
        windows[name] = write_text(tmp_path / f"{name}.txt", characters)
        options += [
            "--data",
            f"{tmp_path / name}.txt:{weight}",
            "--reference-loss",
            f"{name}={loss}",
        ]
    steps = f"--seq-len {LENGTH} --tokens {12 * 128} --batch-tokens 128 --eval-interval 2 --lr 2e-3"
    domains = tonsor.json("train", source, out, *options, *steps.split())["domains"]

    _, weights, references = zip(*texts.values(), strict=True)
    proportions = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    for number, step in enumerate(range(2, 13, 2)):
        found = [domain["evaluations"][number] for domain in domains]
        excess = [each["loss"] - loss for each, loss in zip(found, references, strict=True)]
        proportions = (proportions.log() + torch.tensor(excess, dtype=torch.float64)).softmax(0)
        proportions = (1 - 1e-4) * proportions + 1e-4 / len(domains)
        assert [each["step"] for each in found] == [step] * len(domains)
        assert [each["proportion"] for each in found] == pytest.approx(proportions.tolist())

    model = reference(out)
    for domain in domains:
        validation = windows[domain["name"]][domain["text_tokens"] // LENGTH :][:3]
        assert domain["loss"] == pytest.approx(loss_of(model, validation).item(), rel=1e-5)
