"""A small builder of ONNX graphs, whose matrices are stored as fp32 or as int8."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

FUSED = "com.microsoft"  # the domain of ONNX Runtime's fused operators
# Without VNNI, ONNX Runtime adds two products of a uint8 and a weight in 16 bits, which saturate above this.
LARGEST_WEIGHT = 64

Input = str | int | Sequence[int] | np.ndarray | Tensor


class Graph:
    def __init__(self, *, int8: bool) -> None:
        self.int8 = int8
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(FUSED, 1)]
        self._model = helper.make_model(onnx.GraphProto(name="classifier"), opset_imports=opsets, ir_version=9)
        self._model.producer_name = "bertsmith"
        self._graph = self._model.graph

    def input(self, name: str) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "sequence"]))
        return name

    def node(self, operator: str, *inputs: Input, **attributes: Any) -> str:
        """An input that is not the name of a value becomes a constant."""
        name = f"{operator}_{len(self._graph.node)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._graph.node.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def constant(self, value: Input) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(_array(value), name))
        return name

    def linear(self, x: str, linear: nn.Linear) -> str:
        if not self.int8:
            return self.node("Gemm", x, linear.weight, linear.bias, transB=1)
        integers, scales = _quantize_rows(_array(linear.weight), LARGEST_WEIGHT)
        return self.node("DynamicQuantizeMatMul", x, integers.T, scales, "", linear.bias, domain=FUSED)

    def lookup(self, table: Tensor, indices: str) -> str:
        if not self.int8:
            return self.node("Gather", table, indices)
        integers, scales = _quantize_rows(_array(table), 127)
        rows = self.node("Cast", self.node("Gather", integers, indices), to=TensorProto.FLOAT)
        return self.node("Mul", rows, self.node("Gather", scales[:, None], indices))

    def finish(self, logits: str, classes: int) -> bytes:
        self._graph.node.append(helper.make_node("Identity", [logits], ["logits"]))
        self._graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", classes]))
        return self._model.SerializeToString()


def _array(value: Input) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def _quantize_rows(matrix: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.maximum(np.abs(matrix).max(1), np.float32(1e-20)) / np.float32(largest)
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales
