"""The half of a task that needs torch: its losses, and the end of its ONNX graph."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from torch import Tensor

from bertsmith.registry import TaskName
from bertsmith.tasks.base import Dataset, Task

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph


@dataclass(frozen=True)
class TaskHead(ABC):
    """Losses are summed over the answers of a batch. A class that the model lacks counts for nothing."""

    extra_outputs: ClassVar[int] = 0  # a student has these after its logits, for `doubt` to read

    task: Task
    smoothing: float
    unit: float = 1.0  # what a logit of 1 stands for while the network trains
    centre: float = 0.0  # where a new head starts, in the file's own units

    @classmethod
    def for_data(cls, task: Task, training: Dataset, smoothing: float) -> Self:
        return cls(task, smoothing)

    @property
    def targets_per_answer(self) -> int:
        return 1

    def count_targets(self, data: Dataset, rows: np.ndarray) -> int:
        """Return the number by which the loss of these rows is divided."""
        return int(data.tokens.answers[rows].sum()) * self.targets_per_answer

    def targets(self, data: Dataset) -> np.ndarray:
        return data.truth

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss against the labels, with label smoothing."""

    @staticmethod
    @abstractmethod
    def soft_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Compute the divergence from another model's logits, which is 0 where they are equal."""

    @staticmethod
    @abstractmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        """Turn random signs into a direction in the logits whose covariance is their Fisher matrix."""

    def order_loss(self, logits: Tensor, teacher_logits: Tensor, examples: Tensor) -> Tensor:
        """Compute the divergence from another model's order of each example's rows, where the task has one."""
        return logits.new_zeros(())

    def student_loss(self, outputs: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
        return temperature**2 * self.soft_loss(outputs / temperature, teacher_logits / temperature)

    @staticmethod
    @abstractmethod
    def doubt(outputs: Tensor) -> Tensor:
        """Say how unsure a student is of each answer [answers]. Only the order matters."""

    @staticmethod
    @abstractmethod
    def write_doubt(graph: "Graph", outputs: str) -> str:
        """Write `doubt` into a graph."""

    @staticmethod
    def pool_windows(logits: Tensor, present: Tensor) -> Tensor:
        """Reduce the logits of each row's windows [rows, most, outputs] to the row's own, by softmax pooling.

        An output is the mean of its windows' logits, each weighted by its exponential. One sure window outweighs many
        that say little, and windows that say about as much are averaged. `present` [rows, most, 1] is 1, or 0 for
        padding, which repeats a window. One window's logits stay exactly as they are.
        """
        return (logits * (logits + present.log()).softmax(1)).sum(1)

    @staticmethod
    def write_pool_windows(graph: "Graph", logits: str, present: str) -> str:
        """Write `pool_windows` into a graph."""
        node = graph.node
        weights = node("Softmax", node("Add", logits, node("Log", present)), axis=1)
        return node("ReduceSum", node("Mul", logits, weights), [1], keepdims=0)

    @staticmethod
    def write_output(graph: "Graph", logits: str, mask: str, outputs: int) -> None:
        """End the graph, given the network's logits [answers, outputs] and the attention mask."""
        graph.output("logits", logits, ["batch", outputs])


def head_class(name: TaskName) -> type[TaskHead]:
    return import_module(f"bertsmith.tasks.{name}.head").HEAD


def make_head(task: Task, training: Dataset, smoothing: float) -> TaskHead:
    return head_class(task.name).for_data(task, training, smoothing)


def squared_distance(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return (logits - teacher_logits).square().mean(1).sum()
