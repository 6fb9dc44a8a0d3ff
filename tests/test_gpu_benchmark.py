import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import gpu


def test_the_contenders_run_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.delitem(gpu.CONTENDERS, "`Trainer`, tuned")  # it forks
    rows = [line.split(" | ") for line in gpu.run(gpu.TINY, tmp_path).splitlines()[2:-2]]
    assert [row[1] for row in rows] == 2 * list(gpu.CONTENDERS)
    assert all(float(row[2].replace(",", "")) > 0 for row in rows)


def test_the_useful_operations_are_those_that_torch_counts(monkeypatch):
    """With every token masked, a stock model wastes nothing."""
    monkeypatch.setattr(gpu, "MASKED_SHARE", 1)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 1, "num_hidden_layers": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=300, attn_implementation="eager", **shape))
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 20, dtype=torch.int64)).logits.sum().backward()
    work = gpu.Work("", gpu.Scale(layers=2, width=64, words=300), None, [np.ones(18)], masked=True)
    assert 20 * work.operations_per_token == pytest.approx(counter.get_total_flops())
