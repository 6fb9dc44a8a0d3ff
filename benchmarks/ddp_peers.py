"""Stock transformers under PyTorch's DDP, with and without its PowerSGD hook. Nothing here imports bertsmith."""

import itertools
from collections.abc import Callable, Iterator
from typing import Literal

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common import BATCH_SIZE, MINILM, read

DENSE_STEPS = 2  # the fewest that the hook allows with error feedback


def stock_stepper(hook: Literal["none", "powersgd"]) -> Callable[[], None]:
    """Call it in every process of a gloo group. What it returns takes one optimizer step."""
    rows = read("banking77/train.csv")
    classes = {name: index for index, name in enumerate(sorted({row["category"] for row in rows}))}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=len(classes))
    model = DistributedDataParallel(network.train())
    if hook == "powersgd":
        state = PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=DENSE_STEPS)
        model.register_comm_hook(state, _awaited_powersgd)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)

    def learn(batch: list[dict[str, str]]) -> None:
        inputs = tokenizer([row["text"] for row in batch], padding=True, truncation=True, return_tensors="pt")
        model(**inputs, labels=torch.tensor([classes[row["category"]] for row in batch])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # Plain DDP gets these too: it rebuilds its buckets, and AdamW makes its state. One row keeps them cheap.
    for _ in range(DENSE_STEPS):
        learn(rows[:1])
    batches = _own_batches(rows)
    return lambda: learn(next(batches))


def _awaited_powersgd(state: PowerSGDState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """With several buckets in flight, the hook's collectives start in no fixed order, and gloo hangs or aborts."""
    future = powerSGD_hook(state, bucket)
    future.wait()
    return future


def _own_batches(rows: list[dict[str, str]]) -> Iterator[list[dict[str, str]]]:
    for epoch in itertools.count():
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(epoch))
        for batch in order[: len(rows) // BATCH_SIZE * BATCH_SIZE].split(BATCH_SIZE):
            yield [rows[index] for index in batch[dist.get_rank() :: dist.get_world_size()].tolist()]
