"""Records 20 steps of PyTorch's AdamW on the small Llama, for the trainer's tests to follow."""

import json
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
STEPS, WARMUP = 20, 4
ROWS, LENGTH = 2, 16


def share_of_peak(done: int) -> float:
    if done < WARMUP:
        return (done + 1) / WARMUP
    return 0.1 + 0.9 * (1 + math.cos(math.pi * (done - WARMUP) / (STEPS - WARMUP))) / 2


def main() -> None:
    folder = FIXTURES / "models" / "llama"
    ids = json.loads((folder / "expected.json").read_text())["tokens"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim >= 2], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
    span = ROWS * LENGTH + 1
    losses = []
    for step in range(STEPS):
        # Two batches in one, which we accumulate.
        windows = torch.tensor([ids[start : start + span] for start in (step, step + span)])
        logits = model(windows[:, :-1].reshape(-1, LENGTH)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    (FIXTURES / "training").mkdir(exist_ok=True)
    (FIXTURES / "training" / "adamw.json").write_text(json.dumps({"ids": ids, "losses": losses}) + "\n")


if __name__ == "__main__":
    main()
