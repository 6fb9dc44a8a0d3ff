"""A small builder of ONNX graphs, whose matrices are stored as fp32 or as int8."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from bertsmith.model.int8 import LARGEST_EMBEDDING, LARGEST_WEIGHT, SIGNED, TokenRange, quantize_rows

FUSED = "com.microsoft"  # the domain of ONNX Runtime's fused operators

Input = str | int | Sequence[int] | np.float32 | np.uint8 | Tensor


class Graph:
    def __init__(self, *, int8: bool) -> None:
        self.int8 = int8
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(FUSED, 1)]
        self._model = helper.make_model(onnx.GraphProto(name="classifier"), opset_imports=opsets, ir_version=9)
        self._model.producer_name = "bertsmith"
        self._graph = self._model.graph
        self._quantized: dict[str, tuple[str, str]] = {}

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
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def product(self, x: str, linear: nn.Linear, span: TokenRange = SIGNED) -> str:
        """`linear` without its bias, which the caller folds into the operator that follows."""
        if not self.int8:
            return self.node("MatMul", x, linear.weight.T)
        if x not in self._quantized:  # query, key and value share their input
            self._quantized[x] = self._quantize_tokens(x, span)
        tokens, token_scales = self._quantized[x]
        weights, scales = quantize_rows(linear.weight, LARGEST_WEIGHT)
        inputs: tuple[Input, ...] = (tokens, weights.T, np.float32(1), scales[:, 0], np.uint8(span.zero))
        return self.node("Mul", self.node("MatMulIntegerToFloat", *inputs, domain=FUSED), token_scales)

    def _quantize_tokens(self, x: str, span: TokenRange) -> tuple[str, str]:
        peaks = self.node("ReduceMax", self.node("Abs", x) if span.lowest is None else x, [1])  # [tokens, 1]
        scales = self.node("Div", self.node("Max", peaks, np.float32(span.least_peak)), np.float32(span.steps))
        return self.node("QuantizeLinear", self.node("Div", x, scales), np.float32(1), np.uint8(span.zero)), scales

    def lookup(self, table: Tensor, indices: str) -> str:
        if not self.int8:
            return self.node("Gather", table, indices)
        integers, scales = quantize_rows(table, LARGEST_EMBEDDING)
        rows = self.node("Cast", self.node("Gather", integers, indices), to=TensorProto.FLOAT)
        return self.node("Mul", rows, self.node("Gather", scales, indices))

    def finish(self, logits: str, shape: Sequence[str | int]) -> bytes:
        self._graph.node.append(helper.make_node("Identity", [logits], ["logits"]))
        self._graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape))
        return self._model.SerializeToString()
