"""A small builder of ONNX graphs, whose matrices are stored as fp32 or as int8."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from bertsmith.choices import Processor
from bertsmith.model.encoder import Linear
from bertsmith.model.rounding import LEAST_SCALE, Rounding, saved_quantizers
from bertsmith.onnx_export.int8 import (
    LARGEST_EMBEDDING,
    LARGEST_WEIGHT,
    SIGNED,
    TokenRange,
    int8_quantizers,
    quantize_rows,
)

FUSED = "com.microsoft"  # the domain of ONNX Runtime's fused operators
LEAST_PACKED = 4096  # integers in a matrix; fewer would not pay for the table that unpacks them
PROBE_SIZE = 16

Input = str | int | Sequence[int] | np.generic | np.ndarray | Tensor
Writer = Callable[[], Sequence[str]]  # adds nodes, and returns the names of its results


class Inputs(NamedTuple):
    """The names of a network's padded inputs, each [rows, sequence]."""

    ids: str
    mask: str
    token_types: str | None


class Graph:
    """An ONNX graph that is being built. Its methods add nodes, and return the names of their outputs."""

    def __init__(self, *, int8: bool, processor: Processor) -> None:
        self.int8, self._largest_weight = int8, LARGEST_WEIGHT[processor]
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(FUSED, 1)]
        self._model = helper.make_model(onnx.GraphProto(name="classifier"), opset_imports=opsets, ir_version=9)
        self._model.producer_name = "bertsmith"
        if int8:
            self.annotate(processor=processor)
        self._graph = self._model.graph
        self._nodes, self._numbers = self._graph.node, count()  # the nodes are a branch's while one is written
        # Query, key and value share their input, which is quantized only once.
        self._rounded: dict[tuple[str, Rounding], str] = {}
        self._quantized: dict[str, tuple[str, str]] = {}

    def annotate(self, **properties: str) -> None:
        """Add entries to the model's metadata."""
        for key, value in properties.items():
            self._model.metadata_props.add(key=key, value=value)

    def replace_if(
        self, condition: str, values: Sequence[str], write: Writer, dtype: int = TensorProto.FLOAT
    ) -> list[str]:
        """Return `values`, or what `write` computes in their place. Its nodes run only if the condition holds."""
        return self.choose(condition, write, lambda: [self.node("Identity", each) for each in values], dtype)

    def choose(self, condition: str, then: Writer, otherwise: Writer, dtype: int = TensorProto.FLOAT) -> list[str]:
        """Return what one of two functions computes. The other's nodes do not run."""
        branches: dict[str, Any] = {
            "then_branch": self._branch(then, dtype),
            "else_branch": self._branch(otherwise, dtype),
        }
        names = [f"If_{next(self._numbers)}" for _ in branches["then_branch"].output]
        self._nodes.append(helper.make_node("If", [condition], names, names[0], **branches))
        return names

    def loop(self, times: str, start: Input, write: Callable[[str, str], str]) -> str:
        """Return a float value after so many turns. `write` computes the next from the turn's number and the last."""
        turn, goes_on, value = (f"Loop_{next(self._numbers)}" for _ in range(3))
        body, typed = self._branch(lambda: [write(turn, value)], TensorProto.FLOAT), helper.make_tensor_value_info
        condition = typed(goes_on, TensorProto.BOOL, [])
        body.input.extend([typed(turn, TensorProto.INT64, []), condition, typed(value, TensorProto.FLOAT, None)])
        body.output.insert(0, condition)
        return self.node("Loop", times, np.True_, start, body=body)

    def _branch(self, write: Writer, dtype: int) -> onnx.GraphProto:
        """Collect the nodes that `write` adds into the subgraph of an If or Loop. Constants stay in the main graph."""
        outer, branch = self._nodes, onnx.GraphProto()
        self._nodes = branch.node
        branch.output.extend(helper.make_tensor_value_info(name, dtype, None) for name in write())
        branch.name = branch.output[0].name
        self._nodes = outer
        return branch

    def input(self, name: str) -> str:
        """Declare an input of integers [batch, sequence]."""
        self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "sequence"]))
        return name

    def optional_input(self, name: str) -> str:
        """Declare an input of an integer for each row, which is 0 if it is left out."""
        self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, [None]))
        self._graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.int64), name))
        return name

    def node(self, operator: str, *inputs: Input, **attributes: Any) -> str:
        """Add an operator, and return the name of its output. Of TopK's two, that is the values."""
        name = f"{operator}_{next(self._numbers)}"
        names = list(map(self.named, inputs))
        outputs = [name, f"{name}_indices"] if operator == "TopK" else [name]
        self._nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
        return name

    def named(self, value: Input) -> str:
        """Return the name of a value. A number, array or tensor is first added as a constant."""
        if isinstance(value, str):
            return value
        name = f"constant_{len(self._graph.initializer)}"
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def product(self, x: str, linear: Linear, span: TokenRange = SIGNED) -> str:
        """Apply `linear` without its bias, which the caller folds into the operator that follows."""
        if not self.int8:
            return self.node("MatMul", self.rounded(x, saved_quantizers(linear)), linear.weight.T)
        quantizers, span = int8_quantizers(saved_quantizers(linear), span)
        x = self.rounded(x, quantizers)
        if x not in self._quantized:
            self._quantized[x] = self._quantize_tokens(x, span)
        tokens, token_scales = self._quantized[x]
        weights, scales = quantize_rows(linear.weight, self._largest_weight)
        inputs = (tokens, self._pack_integers(weights.T), np.float32(1), scales[:, 0], np.uint8(span.zero))
        if weights.abs().max() <= LARGEST_WEIGHT["any"]:
            return self.node("Mul", self.node("MatMulIntegerToFloat", *inputs, domain=FUSED), token_scales)
        return self.node("Mul", self._full_range_product(*map(self.named, inputs)), token_scales)

    def _full_range_product(self, tokens: str, weights: str, *rest: str) -> str:
        """Multiply by weights that use all 8 bits, on any processor.

        Where signed weights would saturate, they are shifted to unsigned ones, whose kernel is exact but slower.
        The condition is constant, so ONNX Runtime keeps only one branch as it loads.
        """
        shift = self.named(np.uint8(128))

        def branch(name: str, *steps: tuple[str, list[str], dict[str, Any]]) -> onnx.GraphProto:
            nodes = [helper.make_node(op, inputs, [f"{name}_{op}"], **attributes) for op, inputs, attributes in steps]
            output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
            return helper.make_graph(nodes, name, [], [output])

        signed, unsigned = f"{weights}_signed", f"{weights}_unsigned"
        return self.node(
            "If",
            self._products_are_exact,
            then_branch=branch(signed, ("MatMulIntegerToFloat", [tokens, weights, *rest], {"domain": FUSED})),
            else_branch=branch(
                unsigned,
                ("Cast", [weights], {"to": TensorProto.UINT8}),
                ("BitwiseXor", [f"{unsigned}_Cast", shift], {}),
                ("MatMulIntegerToFloat", [tokens, f"{unsigned}_BitwiseXor", *rest, shift], {"domain": FUSED}),
            ),
        )

    @cached_property
    def _products_are_exact(self) -> str:
        """A node that tests whether the int8 kernel at hand saturates, which is surer than a list of processors."""
        shape = (PROBE_SIZE, PROBE_SIZE)
        sums = self.node("MatMulInteger", np.full(shape, 255, np.uint8), np.full(shape, 127, np.int8))
        return self.node("Equal", self.node("ReduceMin", sums, keepdims=0), np.int32(255 * 127 * PROBE_SIZE))

    def rounded(self, x: str, roundings: Sequence[Rounding]) -> str:
        """Fake-quantize activations, as the model's own quantizers do in PyTorch."""
        for rounding in roundings:
            if (x, rounding) not in self._rounded:
                scale, lowest, highest = self._grid(x, rounding)
                levels = self.node("Round", self.node("Div", x, scale))
                levels = self.node("Min", self.node("Max", levels, lowest), highest)
                self._rounded[x, rounding] = self.node("Mul", levels, scale)
            x = self._rounded[x, rounding]
        return x

    def _grid(self, x: str, rounding: Rounding) -> tuple[Input, Input, Input]:
        """Return a quantizer's scale and its lowest and highest level, which are fixed or computed for each token."""
        if grid := rounding.fixed_grid():
            return grid.scale, grid.lowest, grid.highest
        node, f32, levels = self.node, np.float32, 2**rounding.bits
        if rounding.symmetric:
            peaks = node("Max", node("ReduceMax", node("Abs", x), [1]), f32(LEAST_SCALE))
            return node("Div", peaks, f32(levels / 2)), f32(-levels / 2), f32(levels / 2 - 1)
        low, high = node("Min", node("ReduceMin", x, [1]), f32(0)), node("Max", node("ReduceMax", x, [1]), f32(0))
        scale = node("Div", node("Max", node("Sub", high, low), f32(LEAST_SCALE)), f32(levels))
        lowest = node("Round", node("Div", low, scale))
        return scale, lowest, node("Add", lowest, f32(levels - 1))

    def _pack_integers(self, matrix: Tensor) -> Input:
        """Bit-pack an int8 matrix of at most 16 distinct values. ONNX Runtime unpacks it once, as it loads."""
        array = matrix.cpu().numpy()
        if array.size < LEAST_PACKED or len(np.unique(array[0])) > 16:
            return matrix
        present = np.zeros(256, bool)
        present[array.view(np.uint8)] = True
        if not (bits := next((bits for bits in (1, 2, 4) if present.sum() <= 2**bits), None)):
            return matrix
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        codes = (present.cumsum() - 1).astype(np.uint8)[array.view(np.uint8)].ravel()
        codes = np.pad(codes, (0, -len(codes) % len(shifts))).reshape(-1, len(shifts))  # [bytes, codes in a byte]
        values = np.resize(np.flatnonzero(present), 2**bits).astype(np.int8)
        table = values[(np.arange(256)[:, None] >> shifts) % 2**bits]  # [256, codes in a byte]
        indices = self.node("Cast", (codes << shifts).sum(1, dtype=np.uint8), to=TensorProto.INT32)
        flat = self.node("Reshape", self.node("Gather", table, indices), [-1])
        return self.node("Reshape", self.node("Slice", flat, [0], [array.size]), array.shape)

    def _quantize_tokens(self, x: str, span: TokenRange) -> tuple[str, str]:
        """Quantize each token to uint8, with no other tensor of x's size. Also return the scales [tokens, 1]."""
        node = self.node
        peaks = [node("ReduceMax", x, [1], keepdims=0)]  # [tokens]
        if span.lowest is None:
            peaks.append(node("Neg", node("ReduceMin", x, [1], keepdims=0)))
        scales = node("Div", node("Max", *peaks, np.float32(span.least_peak)), np.float32(span.steps))
        zeros = node("Expand", np.uint8(span.zero), node("Shape", scales))
        return node("QuantizeLinear", x, scales, zeros, axis=0), node("Unsqueeze", scales, [1])

    def lookup(self, table: Tensor, indices: str) -> str:
        """Gather rows of an embedding table. In int8, each row has its own scale."""
        if not self.int8:
            return self.node("Gather", table, indices)
        integers, scales = quantize_rows(table, LARGEST_EMBEDDING)
        rows = self.node("Cast", self.node("Gather", self._pack_integers(integers), indices), to=TensorProto.FLOAT)
        return self.node("Mul", rows, self.node("Gather", scales, indices))

    def rename(self, value: str, name: str) -> str:
        """Give a value a name by which others can find it, and return that name."""
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        return name

    def output(self, name: str, value: str, shape: Sequence[str | int]) -> None:
        """Declare `value` an output of the graph, under `name`."""
        self._graph.output.append(helper.make_tensor_value_info(self.rename(value, name), TensorProto.FLOAT, shape))

    def serialize(self) -> bytes:
        return self._model.SerializeToString()
