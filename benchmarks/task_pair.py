"""The two contenders of the `tasks` benchmark, with the same start, batches and settings."""

import sys
from pathlib import Path

from benchmarks.task_sets import SETS, TaskSet
from benchmarks.turns import Turns
from bertsmith.data.batching import Shuffle

WARMUP = 0.1
WEIGHT_DECAY = 0.01
CLIP = 1.0


def _ours(turns: Turns, task_set: TaskSet, steps: int, seed: int, files: list[Path]) -> tuple[float, int]:
    start, training, scored = files
    result = turns.call(
        "finetune",
        training,
        eval=scored,
        model=start,
        out=start.with_name("ours"),
        task=task_set.task,
        max_length=task_set.max_length,
        batch_size=task_set.batch_size,
        steps=steps,
        lr=task_set.rate,
        schedule="linear",
        warmup=WARMUP,
        weight_decay=WEIGHT_DECAY,
        clip=CLIP,
        seed=seed,
        label_smoothing=0,
        head_init="random",
        eval_every=steps,
        save_every=steps + 1,
        **task_set.options,
    )
    return result.metrics[task_set.metric], round(result.tokens_per_second * result.train_seconds)


def _theirs(turns: Turns, task_set: TaskSet, steps: int, seed: int, files: list[Path]) -> tuple[float, int]:
    from benchmarks.task_peer import Peer

    start, training, scored = files
    rows = task_set.read(training)
    shuffle = Shuffle(len(rows), task_set.batch_size, seed)
    ordered = [rows[row] for step in range(steps) for row in shuffle.batch(step)]
    assert len(ordered) == steps * task_set.batch_size, "an epoch's short last batch would shift Trainer's batches"
    peer = Peer(
        task_set,
        start,
        ordered,
        start.with_name("theirs"),
        max_steps=steps,
        learning_rate=task_set.rate,
        lr_scheduler_type="linear",
        warmup_steps=round(WARMUP * steps),
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=CLIP,
        seed=seed,
    )
    turns.train(peer.trainer)
    return peer.score(task_set.read(scored)), peer.tokens


# Each gives its score, and the number of tokens that it trained on.
CONTENDERS = {"bertsmith": _ours, "Trainer": _theirs}

if __name__ == "__main__":
    contender, name, steps, seed, *files = sys.argv[1:]
    turns = Turns()
    turns.answer(CONTENDERS[contender](turns, SETS[name], int(steps), int(seed), [*map(Path, files)]))
