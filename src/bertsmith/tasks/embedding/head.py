"""A vector, held to a teacher's by their squared distance."""

from typing import TYPE_CHECKING

from torch import Tensor

from bertsmith.tasks.head import TaskHead

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph

NO_DOUBT = "A vector does not show how sure it is, so an embedder has no cascade."


class EmbeddingHead(TaskHead):
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.soft_loss(logits, targets)

    @staticmethod
    def soft_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Sum over the dimensions, so that for vectors of length 1 it is twice their cosine distance."""
        return (logits - teacher_logits).square().sum()

    @staticmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        return signs

    @staticmethod
    def doubt(outputs: Tensor) -> Tensor:
        raise TypeError(NO_DOUBT)

    @staticmethod
    def write_doubt(graph: "Graph", outputs: str) -> str:
        raise TypeError(NO_DOUBT)

    @staticmethod
    def write_output(graph: "Graph", logits: str, mask: str, outputs: int) -> None:
        graph.output("sentence_embedding", logits, ["batch", outputs])


HEAD = EmbeddingHead
