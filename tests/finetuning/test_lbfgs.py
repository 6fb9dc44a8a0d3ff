import pytest
import scipy.optimize
import torch

from bertsmith.finetuning.lbfgs import minimize


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_reaches_the_minimum_that_scipy_finds(scale):
    torch.manual_seed(0)
    features, classes = scale * torch.randn(200, 12) * torch.linspace(0.2, 2, 12), torch.randint(3, (200,))

    def loss(flat):
        flat = torch.as_tensor(flat).detach().requires_grad_()
        value = torch.nn.functional.cross_entropy(features.to(flat) @ flat.view(12, 3), classes) + 1e-3 * flat @ flat
        return value.item(), torch.autograd.grad(value, flat)[0]

    theirs = scipy.optimize.minimize(loss, torch.zeros(36).double(), jac=True, method="L-BFGS-B")
    assert theirs.fun < loss(torch.zeros(36))[0] - 1e-3
    assert loss(minimize(loss, torch.zeros(36), 100))[0] == pytest.approx(theirs.fun, abs=2e-5)


def test_stays_at_a_minimum():
    assert minimize(lambda x: (float(x @ x), 2 * x), torch.zeros(3), 10).tolist() == [0, 0, 0]
