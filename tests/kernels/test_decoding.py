import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from bertsmith.kernels import decoding


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("rows", "low"), [(0, False), (1, False), (23, False), (23, True)])
def test_loss_and_gradients_equal_plain_pytorch(monkeypatch, rows, low, device):
    monkeypatch.setattr(decoding, "CPU_CHUNK_LOGITS", 5 * 70)
    monkeypatch.setattr(decoding, "GPU_CHUNK_LOGITS", 5 * 70)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 8), (70, 8), (70,))]
    targets = torch.randint(70, (rows,), device=device)
    expected = cross_entropy(linear(*inputs), targets, reduction="sum")
    with torch.autocast(device, torch.bfloat16, enabled=low):
        found = decoding.decoder_loss(*inputs, targets)
        with torch.no_grad():
            assert decoding.decoder_loss(*inputs, targets) == found
    tolerance = {"atol": 0.05, "rtol": 0.02} if low else {"atol": 1e-5, "rtol": 1e-5}
    torch.testing.assert_close(found, expected, **tolerance)
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * each, inputs) for each in (found, expected)), **tolerance)


def test_a_hopeless_answer_has_a_finite_loss():
    loss = decoding.decoder_loss(torch.ones(1, 1), torch.tensor([[500.0], [-500.0]]), torch.zeros(2), torch.tensor([1]))
    assert loss == 1000
