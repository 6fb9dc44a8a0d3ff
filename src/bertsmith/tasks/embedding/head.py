"""A vector, held to a teacher's by their squared distance."""

from typing import TYPE_CHECKING

from torch import Tensor

from bertsmith.tasks.head import TaskHead

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph


class EmbeddingHead(TaskHead):
    @staticmethod
    def soft_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Sum over the dimensions, so that for vectors of length 1 it is twice their cosine distance."""
        return (logits - teacher_logits).square().sum()

    @staticmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        return signs

    @staticmethod
    def write_output(graph: "Graph", logits: str, mask: str, outputs: int) -> None:
        graph.output("sentence_embedding", logits, ["batch", outputs])


HEAD = EmbeddingHead
