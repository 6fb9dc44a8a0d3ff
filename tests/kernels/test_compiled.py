import logging
import multiprocessing
import runpy
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
from torch import nn

from bertsmith.kernels import compiled
from bertsmith.kernels.dropout import dropout
from bertsmith.kernels.gelu import linear_gelu
from bertsmith.kernels.residual import linear_add_norm


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def feed_forward(x, first, second, norm):
    return linear_add_norm(linear_gelu(x, *first.parameters()), *second.parameters(), 0.0, x, norm)


def test_callers_on_several_threads_get_what_one_thread_gets_and_keep_their_counts(two_threads):
    torch.manual_seed(0)
    x, upstream = torch.randn(70, 24, requires_grad=True), torch.randn(70, 24)
    modules = nn.Sequential(nn.Linear(24, 40), nn.Linear(40, 24), nn.LayerNorm(24))

    def results(_):
        result = feed_forward(x, *modules)
        return result, *torch.autograd.grad(result, [x, *modules.parameters()], upstream)

    numbas = numba.get_num_threads()
    torch.set_num_threads(2)  # starting numba may have changed it
    with ThreadPoolExecutor(3) as pool:
        found = [results(0), *pool.map(results, range(9))]
    assert (torch.get_num_threads(), numba.get_num_threads()) == (2, numbas)
    torch.set_num_threads(1)
    torch.testing.assert_close(found, [results(0)] * 10)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_on_one_thread_runs_kernels_as_a_data_loader_would(two_threads):
    def child():
        torch.set_num_threads(1)
        assert dropout(torch.ones(99), 0.5).unique().tolist() == [0, 2]

    dropout(torch.ones(99), 0.5)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("weights", "products"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.float16), (torch.float64, torch.bfloat16)],
)
def test_other_types_give_what_torch_gives(weights, products):
    torch.manual_seed(0)
    x = torch.randn(9, 24).to(weights)
    first, second, norm = nn.Sequential(nn.Linear(24, 40), nn.Linear(40, 24), nn.LayerNorm(24)).to(weights)
    with torch.autocast("cpu", products, enabled=products is not None):
        torch.testing.assert_close(feed_forward(x, first, second, norm), norm(x + second(nn.GELU()(first(x)))))


def test_every_nan_stays_one_in_bf16():
    bias = torch.tensor([-1, 0x7FFFFFFF, 0x7FC00000], dtype=torch.int32).view(torch.float32)
    with torch.autocast("cpu"):
        assert linear_gelu(torch.ones(1, 1), torch.ones(3, 1), bias).isnan().all()


def test_compiling_is_announced_once_and_needs_no_writable_folder(tmp_path, monkeypatch, caplog):
    source = tmp_path / "source.py"
    source.write_text("def twice(x):\n    return 2 * x\n")
    for blocked in ("__pycache__", "cache"):  # by a file, which stops root too
        (tmp_path / blocked).touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(compiled._Notice, "given", False)
    twice = compiled.cached(runpy.run_path(str(source), run_name="bertsmith.kernels.source")["twice"])
    with caplog.at_level(logging.INFO, "bertsmith"):
        assert (twice(2), twice(0.25)) == (4, 0.5)
    (notice,) = caplog.messages
    assert "NUMBA_CACHE_DIR" in notice
