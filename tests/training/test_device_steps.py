"""Whole steps in which the host never waits for the device. The meta device has no values, so there it cannot."""

import logging
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bertsmith
from bertsmith.compression.distill import trainer
from bertsmith.compression.distill.matches import MATCH_LOSSES
from bertsmith.distributed.exchanges import registry as exchanges
from bertsmith.distributed.exchanges.base import Bucket
from bertsmith.distributed.exchanges.local_steps import LocalSteps
from bertsmith.distributed.exchanges.sparse_local_steps import SparseLocalSteps
from bertsmith.distributed.exchanges.wire import DryWire
from bertsmith.distributed.joining import join_world
from bertsmith.distributed.world import ALONE
from bertsmith.finetuning.datasets import DataFiles
from bertsmith.finetuning.job import Evaluator, supervised_job
from bertsmith.finetuning.pipeline import prepare
from bertsmith.finetuning.start import starting_network
from bertsmith.kernels.attention import varlen
from bertsmith.options import FinetuneOptions
from bertsmith.tasks.head import make_head
from bertsmith.training.job import TrainingState
from bertsmith.training.optimizer import trainable
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import TrainingSetup, Update
from tests import tiny
from tests.compression.test_compress import EVERY_RULE, recipe
from tests.pretraining import corpora

NEED_EQUAL_HEADS = {"attention_mse", "attention_ce"}
each_device = pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture(autouse=True)
def meta_as_a_gpu(monkeypatch, request):
    """It has the foreach operators, though torch does not list it for them. It has no autocast."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, "_device_has_foreach_support", lambda _: True)
        monkeypatch.setattr("bertsmith.training.stepper.autocast_to", lambda *_: nullcontext())


class NoWaitingCopies(TorchDispatchMode):
    """A GPU takes a tensor from the host at once only if asked to, or if it is one number."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        from_host = any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in tree_leaves([args, kwargs]))
        if from_host and any(isinstance(x, torch.Tensor) and x.is_meta for x in tree_leaves(result)):
            assert (kwargs or {}).get("non_blocking"), f"{operator} would wait"
        return result


class NoTensorsFromLists(TorchFunctionMode):
    """Those copies do not reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not (function in (torch.tensor, torch.Tensor.new_tensor) and result.is_meta), f"{function} would wait"
        return result


@contextmanager
def never_waiting(device):
    if device == "meta":
        with NoWaitingCopies(), NoTensorsFromLists():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_steps(setting, update=None, exchange="allreduce", first=0):
    """Returns the names of the weights that the optimizer has moved."""
    with StepRunner(setting, TrainingState(steps=first, exchange=exchange), update) as stepper:
        if setting.device.type == "cuda":
            stepper.step(1e-3)  # libraries set themselves up
        with never_waiting(setting.device.type):
            stepper.step(1e-3)
    moments = stepper.update.optimizer.state_dict()
    assert {each.device for each in moments.values()} == {setting.device}
    return {key.removesuffix(":exp_avg") for key in moments if key.endswith(":exp_avg")}


def finetuning(model, table, device, world=ALONE, **given):
    options = FinetuneOptions(table, out="unused", model=model, device="cpu", batch_size=8)
    model, datasets = prepare(DataFiles.read(options), options)
    options = replace(options, **given)
    task_head = make_head(datasets.task, datasets.training, 0.1)
    network = starting_network(model, task_head, seed=0, freeze=options.freeze).to(device)
    evaluator = Evaluator(network, task_head, datasets.validation, world)
    job = supervised_job(network, task_head, datasets.training, evaluator, options, world, print)
    job.keep_used_rows()
    return TrainingSetup(job, options, world, 0)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny.write_table(tmp_path_factory.mktemp("few") / "few.csv", tiny.rows(60, longest=30))


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("shallow"), kind=transformers.AutoModel, num_hidden_layers=1)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[torch.arange(2)],
        lambda x: torch.ones(2).to(x.device),
        lambda x: x.new_tensor([1, 2]),
    ],
)
def test_the_guard_notices_a_wait(wait):
    x = torch.ones(3, device="meta")
    with never_waiting("meta"), pytest.raises((AssertionError, RuntimeError)):
        wait(x)


@each_device
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_fine_tuning(device, family, packed, few, tmp_path, monkeypatch):
    if not packed:
        monkeypatch.setattr(varlen, "LARGEST_HEAD", 0)
    model = tiny.save(tmp_path, family, num_hidden_layers=2)
    setting = finetuning(model, few, device, precision="fp16", accumulate=1 + packed)
    assert check_steps(setting) == trainable(setting.job.network).keys()


@each_device
def test_pretraining(device, tmp_path):
    corpus = corpora.write(tmp_path / "varied.txt", corpora.random_documents(3, count=60))
    model, objectives = corpora.save_model(tmp_path, num_hidden_layers=1), "mlm,sbo,tf,tgs,so,rg,fs"
    pretraining = corpora.pretraining(
        corpus, model=model, objectives=objectives, task_schedule="sum", checkpoint_activations=True
    )
    pretraining.network.to(device)
    setting = TrainingSetup(pretraining.job(pretraining.training, 0), pretraining.options, ALONE, 0)
    assert check_steps(setting) == trainable(pretraining.network).keys()


class Checked(Exception):
    pass


@each_device
def test_distillation(device, bert, few, tmp_path, monkeypatch):
    def train(setting, *_, **__):
        setting.job.prepare()
        setting.job.network.to(device)
        setting.job.step.__self__.data.teachers[0].network.to(device)
        assert "projections.0.weight" in check_steps(setting, first=7)
        raise Checked

    monkeypatch.setattr(trainer, "train", train)
    rounds = [{"heads": [2, 0, 1], "widths": [16, 0, 16], "hidden_size": 24, "steps": 9, "simulate_int8": True}]
    matches = [{"loss": loss, "student": 1, "teacher": 1} for loss in MATCH_LOSSES if loss not in NEED_EQUAL_HEADS]
    settings = {"mode": "full", "hard_weight": 1, "matches": matches}
    given = recipe(tmp_path, rounds=rounds, distillation=settings, **EVERY_RULE)
    with pytest.raises(Checked):
        bertsmith.compress(bert, few, out=tmp_path / "out", recipe=given, batch_size=8, device="cpu")


class DryExchange(Update):
    """DDP itself does not run on the meta device. The head is one bucket, and all else another."""

    def _connect(self):
        self._weights, wire = trainable(self._setup.job.network), DryWire(2)
        self._exchange = exchanges.parse(self._plan.exchange).build(wire, self._weights, 0, {"head.weight"})
        self._locals = [kind(self._weights, wire) for kind in (LocalSteps, SparseLocalSteps)]

    def step(self, rate):
        for last in False, True:
            own = {name: each for name, each in self._weights.items() if name.startswith("head") != last}
            used = {name for name, each in own.items() if each.grad is not None}
            buffer = torch.cat([(each if each.grad is None else each.grad).detach().flatten() for each in own.values()])
            for each, part in zip(own.values(), buffer.split([each.numel() for each in own.values()]), strict=True):
                each.grad = part.view_as(each)
            bucket = Bucket(buffer, {name: each.grad for name, each in own.items()}, used, last)
            self._exchange.run(bucket, self.optimizer.scale)
        super().step(rate)
        for local in self._locals:
            local.exchange()
            local.synchronize()


@pytest.mark.parametrize("exchange", exchanges.EXCHANGES)
def test_each_exchange_and_a_meeting_of_local_steps(exchange, shallow, few):
    setting = finetuning(shallow, few, "meta", precision="fp16")
    setting.job.encoder.layers.requires_grad_(False)  # the meta device is slow
    assert check_steps(setting, DryExchange, exchange=exchange) == trainable(setting.job.network).keys()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("exchange", [*exchanges.EXCHANGES, "local:2", "sparseloco:2"])
def test_each_exchange_over_nccl(exchange, precision, encoder, few):
    with join_world(torch.device("cuda", 0), torch.bfloat16, 1, 60, exchanges=True) as world:
        setting = finetuning(encoder, few, "cuda", world, precision=precision)
        options = replace(setting.options, bucket_mb=0.02)
        plan = TrainingState(exchange=exchange, overlap=exchange != "topk-global")
        with StepRunner(replace(setting, options=options), plan) as stepper:
            stepper.step(1e-3)
            with never_waiting("cuda"):
                for _ in range(3):
                    stepper.step(1e-3)
            assert stepper.update.cost.communicate > 0 and stepper.mean_losses()["loss"] > 0


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_gives_the_losses_of_a_cpu(family_folder, few, precision, compile):
    def losses(device, **given):
        with StepRunner(finetuning(family_folder, few, device, dropout=0, **given), TrainingState()) as stepper:
            stepper.update.optimizer.scale.clamp_(max=256)  # or fp16 would skip its first steps
            return [stepper.step(2e-4) or stepper.mean_losses()["loss"] for _ in range(6)]

    assert losses("cuda", precision=precision, compile=compile) == pytest.approx(losses("cpu"), abs=0.05)


def test_compiled_layers_are_whole_and_serve_batches_of_any_size(few, tmp_path, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **given: compile(f, **given, backend=backend, fullgraph=True))
    setting = finetuning(tiny.save(tmp_path, "modernbert", num_hidden_layers=2), few, "meta", compile=True)
    with StepRunner(setting, TrainingState()) as stepper:
        stepper.step(1e-3)
        assert sum("_flash_attention_forward" in each.code for each in graphs) == 2
        with torch.compiler.set_stance("fail_on_recompile"):
            stepper.step(1e-3)
    assert not any("forward" in vars(module) for module in setting.job.network.modules())


def test_compiling_on_a_cpu_is_declined_aloud(shallow, few, caplog):
    with (
        caplog.at_level(logging.WARNING),
        StepRunner(finetuning(shallow, few, "cpu", compile=True), TrainingState()) as stepper,
    ):
        stepper.step(1e-3)
    assert "--compile is ignored" in caplog.text
