"""--device, on machines whose GPU is described to PyTorch's functions."""

import pytest
import torch

from bertsmith import InputError
from bertsmith.training.device import choose_device

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def install(monkeypatch, request):
    def install(built, capability):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_arch_list": built.split(),
            "get_device_capability": capability,
            "get_device_name": request.node.name,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    return install


@pytest.mark.parametrize(
    ("built", "capability", "chosen"),
    [
        (CUDA_13, (7, 0), "cpu"),
        (CUDA_13, (7, 5), "cuda"),
        (CUDA_13, (8, 9), "cuda"),
        (CUDA_13, (13, 0), "cuda"),
        ("sm_70 sm_80 sm_90", (12, 0), "cpu"),
        ("sm_100a", (10, 3), "cpu"),
        ("sm_100f", (10, 3), "cuda"),
    ],
)
def test_auto_takes_only_a_gpu_that_pytorch_has_kernels_for(install, caplog, built, capability, chosen):
    install(built, capability)
    assert choose_device("auto").type == choose_device("auto").type == chosen
    assert caplog.text.count("has no kernels") == (chosen == "cpu")


def test_such_a_gpu_is_refused_when_it_is_asked_for(install):
    install(CUDA_13, (7, 0))
    with pytest.raises(InputError, match=r"for CUDA 13\.0, has no kernels"):
        choose_device("cuda")
