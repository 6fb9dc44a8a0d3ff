"""--size notes at its real size, on coded public text, beside plain PyTorch."""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.common import data, spread, table, verdict
from benchmarks.turns import Turns, race

WORDS, WIDTH, LENGTH, BATCH, PREDICTIONS, STEPS = 192_000, 50, 325, 150, 10, 3
PEER_ROWS = 10  # in a pass; all 150 would need over 20 GB


def run(scratch: Path) -> str:
    _write(scratch)
    ours, plain = race(__name__, [(each, scratch) for each in ("bertsmith", "plain")], STEPS)
    rows = [
        [name, f"{np.median(BATCH * LENGTH / each.seconds):,.0f}", f"{each.peak_bytes / 1e9:.1f}"]
        for name, each in (("bertsmith", ours), ("Plain PyTorch", plain))
    ]
    rows[0] += [spread(plain.seconds / ours.seconds), verdict("under 8 GB", ours.peak_bytes < 8e9)]
    return table(["", "Tokens/s", "Peak memory, GB", "Ratio", "Target"], [rows[0], [*rows[1], "", ""]])


def _write(scratch: Path) -> None:
    text = " ".join(path.read_text(encoding="utf-8") for path in sorted(data("sotu").glob("*.txt"))[:60])
    words = re.findall(r"[a-z]+", text.lower())
    ids = {word: index for index, (word, _) in enumerate(Counter(words).most_common())}
    listed = [*ids, *(f"unused{index}" for index in range(len(ids), WORDS))]
    (scratch / "vocab.csv").write_text("word,id\n" + "".join(f"{word},{n}\n" for n, word in enumerate(listed)))
    np.save(scratch / "vectors.npy", np.random.default_rng(0).normal(0, 0.3, (WORDS, WIDTH)).astype(np.float32))
    room = LENGTH - 2
    notes = np.array([ids[word] for word in words[: len(words) // room * room]]).reshape(-1, room)
    np.save(scratch / "notes.npy", notes)
    lines = (f"{number},2020-01-01,{' '.join(map(str, note))}\n" for number, note in enumerate(notes))
    (scratch / "notes.csv").write_text("pid,timestamp,NOTE_TEXT\n" + "".join(lines))


def _plain(scratch: Path, turns: Turns) -> None:
    import torch
    from torch import nn
    from torch.nn import functional

    class Layer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inputs, self.output = nn.Linear(WIDTH, 3 * 12 * 64), nn.Linear(12 * 64, WIDTH)
            self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 200), nn.GELU(), nn.Linear(200, WIDTH))
            self.first_norm, self.second_norm, self.dropout = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.1)

        def forward(self, x: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
            parts = self.inputs(x).unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*parts, real[:, None, None], dropout_p=0.1)
            x = self.first_norm(x + self.dropout(self.output(mixed.transpose(1, 2).flatten(2))))
            return self.second_norm(x + self.dropout(self.feed_forward(x)))

    vectors = functional.pad(torch.from_numpy(np.load(scratch / "vectors.npy")), (0, 0, 4, 0))
    notes = torch.from_numpy(np.load(scratch / "notes.npy")) + 4
    notes = functional.pad(functional.pad(notes, (1, 0), value=1), (0, 1), value=2)
    positions, layers = nn.Embedding(LENGTH, WIDTH), nn.ModuleList(Layer() for _ in range(6))
    head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(vectors)))
    weights = list(nn.ModuleList([positions, layers, head]).parameters())
    optimizer = torch.optim.AdamW(weights, fused=True)
    turns.wait()
    for batch in notes.split(BATCH)[:STEPS]:
        for ids in batch.split(PEER_ROWS):
            chosen = torch.arange(len(ids))[:, None], 1 + torch.rand(len(ids), LENGTH - 2).argsort()[:, :PREDICTIONS]
            x = vectors[ids.index_put(chosen, torch.tensor(3))] + positions.weight
            for layer in layers:
                x = layer(x, ids != 0)
            loss = functional.cross_entropy(head(x[chosen]).flatten(0, 1), ids[chosen].flatten())
            (loss * PEER_ROWS / BATCH).backward()
        nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        turns.wait()


def _contend(contender: str, folder: str) -> None:
    turns, scratch = Turns(), Path(folder)
    if contender == "bertsmith":
        files = {"vocab": scratch / "vocab.csv", "vectors": scratch / "vectors.npy", "store": scratch / "stores"}
        turns.call(
            "pretrain", scratch / "notes.csv", out=scratch / "out", size="notes", codes=True, steps=STEPS, **files
        )
    else:
        _plain(scratch, turns)
    turns.answer()


if __name__ == "__main__":
    _contend(*sys.argv[1:])
