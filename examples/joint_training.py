"""Trains an encoder inside a larger model, which also reads a number beside each text.

python examples/joint_training.py MODEL OUT
"""

import csv
import sys
from pathlib import Path

import torch
from torch import nn

import bertsmith

LANGUAGE_WEIGHT = 0.1


class Router(nn.Module):
    def __init__(self, model: str, classes: int) -> None:
        super().__init__()
        self.encoder = bertsmith.TextEncoder(model, pooling="projection")
        self.head = nn.Linear(self.encoder.dimensions + 1, classes)

    def forward(self, texts: list[str], numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        language_loss, embeddings = self.encoder(texts)
        return self.head(torch.cat([embeddings, numbers], 1)), language_loss


def main(model: str, out: str) -> None:
    with (Path(__file__).parent / "data/tickets.csv").open(encoding="utf-8", newline="") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    classes = sorted(set(labels))
    targets = torch.tensor([classes.index(label) for label in labels])
    numbers = torch.tensor([[len(text) / 100] for text in texts])

    router = Router(model, len(classes))
    optimizer = torch.optim.AdamW(router.parameters(), 2e-4)
    for rows in torch.randperm(len(texts)).split(16):
        logits, language_loss = router([texts[row] for row in rows], numbers[rows])
        task_loss = nn.functional.cross_entropy(logits, targets[rows])
        (task_loss + LANGUAGE_WEIGHT * language_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"task {task_loss.item():.3f}, language {language_loss.item():.3f}")
    router.encoder.save(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
