import pytest
import torch

from bertsmith.training import device as hardware


@pytest.mark.parametrize(
    ("precision", "native", "width", "dtype"),
    [
        ("auto", True, 256, torch.bfloat16),
        ("auto", True, 128, torch.float32),
        ("auto", False, 768, torch.float32),
        ("fp32", True, 768, torch.float32),
        ("bf16", False, 32, torch.bfloat16),
    ],
)
def test_a_cpu_computes_in_bf16_unasked_only_where_that_is_faster(monkeypatch, precision, native, width, dtype):
    monkeypatch.setattr(hardware, "BF16_IS_FASTER", native)
    assert hardware.choose_dtype(precision, torch.device("cpu"), width) == dtype
