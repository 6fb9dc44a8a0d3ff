"""A classifier of each word's first token."""

from typing import TYPE_CHECKING

from bertsmith.tasks.classification.head import ClassificationHead

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph


class TaggingHead(ClassificationHead):
    @staticmethod
    def write_output(graph: "Graph", logits: str, mask: str, outputs: int) -> None:
        """Put each token's logits back at its place in the inputs. Padding gets those of some real token."""
        node = graph.node
        so_far = node("CumSum", node("Reshape", mask, [-1]), 0)
        padded = node("Gather", logits, node("Reshape", node("Sub", so_far, 1), node("Shape", mask)))
        graph.output("logits", padded, ["batch", "sequence", outputs])


HEAD = TaggingHead
