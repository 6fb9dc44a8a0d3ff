"""The student as an ONNX graph, alone or beside an encoder, and the student's quantization.

Unlike the encoder, the student works on padded rows: batches are sorted by length, and its pooling needs them so.
"""

from typing import NamedTuple

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn

from bertsmith.data.tokens import Tokens
from bertsmith.inference.session import BATCH_TOKENS_KEY, DEFERRED, QUERY, QUERY_BATCH_TOKENS_KEY
from bertsmith.model.embedder import Embedder
from bertsmith.model.packed import Packed
from bertsmith.model.student import LARGEST_ACTIVATION, LARGEST_GATE, WINDOW, Cascade, Student, TwoSided
from bertsmith.onnx_export.embedder import add_embedder, add_normalize
from bertsmith.onnx_export.encoder import add_classifier
from bertsmith.onnx_export.graph import FUSED, Graph, Inputs
from bertsmith.onnx_export.int8 import LARGEST_WEIGHT, quantize_rows
from bertsmith.tasks.head import head_class

BATCH_TOKENS = 4096  # enough that the encoder gets several deferred rows at once
ONE, ZERO_POINT = np.float32(1), np.uint8(128)


@torch.no_grad()
def quantize_student(student: Student, sample: Tokens) -> None:
    """Round the token vectors and the convolutions to int8 in place, and fix the activations' scales on a sample."""
    encoder = student.encoder
    table = encoder.embeddings.words.get_parameter("weight")
    inputs = [table, *encoder.states(Packed.of(sample, student.device))[1:-1]]
    encoder.scales = torch.stack([each.abs().amax(0).clamp(min=1e-6) / LARGEST_ACTIVATION for each in inputs])
    table.copy_((table / encoder.scales[0]).round() * encoder.scales[0])
    for layer, scales in zip(encoder.layers, encoder.scales, strict=True):
        integers, weight_scales = _integer_weights(layer, scales)
        layer.get_parameter("weight").copy_(integers * weight_scales / scales.repeat(len(WINDOW)))
    if student.bag:  # it keeps integers, and the head takes their scales
        scales = student.bag.weight.abs().amax(0).clamp(min=1e-6) / LARGEST_ACTIVATION
        student.bag.weight.div_(scales).round_()
        student.head.weight[:, -len(scales) :] *= scales


def _integer_weights(layer: nn.Module, input_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize a convolution that reads its input's integers, so that their scales are part of its weights."""
    return quantize_rows(layer.get_parameter("weight") * input_scales.repeat(len(WINDOW)), LARGEST_WEIGHT["any"])


class _Slots(NamedTuple):
    """The names of the values that place tokens in rows padded on the right."""

    ids: str  # [rows * longest]; padding repeats the row's last token
    positions: str  # [rows, longest]; likewise
    last: str  # [rows, 1]
    starts: str  # [rows, 1]: each row's first slot
    real: str  # [rows, longest], true where there is a token
    shape: str  # rows, longest, -1


def _slots(graph: Graph, inputs: Inputs) -> _Slots:
    node = graph.node
    packed = node("Gather", node("Reshape", inputs.ids, [-1]), _places(graph, node("Reshape", inputs.mask, [-1])))
    lengths = node("ReduceSum", inputs.mask, [1])  # [rows, 1]
    longest, last = node("ReduceMax", lengths, keepdims=0), node("Sub", lengths, 1)
    places = node("Range", 0, longest, 1)
    positions = node("Min", places, last)
    ids = node("Gather", packed, node("Add", node("CumSum", lengths, 0, exclusive=1), positions))
    starts = node("CumSum", node("Expand", longest, node("Shape", lengths)), 0, exclusive=1)
    shape = node("Concat", node("Shape", positions), [-1], axis=0)
    return _Slots(node("Reshape", ids, [-1]), positions, last, starts, node("Less", places, lengths), shape)


def _places(graph: Graph, flags: str) -> str:
    return graph.node("Reshape", graph.node("NonZero", flags), [-1])


def _windows(graph: Graph, slots: _Slots, dilation: int) -> str:
    """Return the slots that each slot's convolution reads [rows, longest, 3]."""
    node = graph.node
    around = node("Add", node("Unsqueeze", slots.positions, [2]), [dilation * offset for offset in WINDOW])
    inside = node("Min", node("Max", around, 0), node("Unsqueeze", slots.last, [2]))
    return node("Add", inside, node("Unsqueeze", slots.starts, [2]))


def _table_rows(student: Student, graph: Graph, slots: _Slots) -> str:
    if student.spec.rows == student.spec.vocab_size:
        return slots.ids
    row_of_id = student.encoder.embeddings.row_of_id.cpu().numpy().astype(np.uint16)
    return graph.node("Cast", graph.node("Gather", row_of_id, slots.ids), to=TensorProto.INT32)


def _states(student: Student, graph: Graph, slots: _Slots, rows: str) -> str:
    """Write the convolutions, and return their output [rows * longest, channels]. Between them lie uint8 values."""
    node, encoder, scales = graph.node, student.encoder, student.encoder.scales
    assert scales is not None
    table = encoder.embeddings.words.get_parameter("weight")
    x = node("Gather", ((table / scales[0]).round() + int(ZERO_POINT)).to(torch.uint8), rows)
    for number, (layer, dilation) in enumerate(zip(encoder.layers, encoder.dilations, strict=True)):
        is_last = number + 1 == len(scales)
        unit = torch.ones(()) if is_last else scales[number + 1]  # the output counts in the next layer's integers
        integers, weight_scales = _integer_weights(layer, scales[number])
        weight_scales, bias = weight_scales[:, 0] / unit, layer.get_parameter("bias") / unit
        windows = node("Reshape", node("Gather", x, _windows(graph, slots, dilation)), [-1, integers.shape[1]])
        if student.spec.int8:
            inputs = windows, integers.T.contiguous(), ONE, weight_scales, ZERO_POINT, "", bias
            y = node("Relu", node("MatMulIntegerToFloat", *inputs, domain=FUSED))
        else:
            weights = node("Mul", node("Cast", integers.T.contiguous(), to=TensorProto.FLOAT), weight_scales)
            y = node("Relu", node("Gemm", node("DequantizeLinear", windows, ONE, ZERO_POINT), weights, bias))
        if not is_last:
            residual = node("Mul", node("DequantizeLinear", x, ONE, ZERO_POINT), scales[number] / unit)
            x = node("QuantizeLinear", node("Add", residual, y), ONE, ZERO_POINT)
    return y


def _raw_outputs(student: Student, graph: Graph, slots: _Slots) -> str:
    """Return [rows, or in tagging all slots; outputs and the task's extra ones]."""
    node, rows = graph.node, _table_rows(student, graph, slots)
    states = _states(student, graph, slots, rows)
    if student.gate is not None:
        gates = node("Gemm", states, student.gate.weight, student.gate.bias, transB=1)
        gates = node("Reshape", gates, node("Shape", slots.real))  # [rows, longest]
        gates = node("Clip", gates, np.float32(-LARGEST_GATE), np.float32(LARGEST_GATE))
        weights = node("Mul", node("Exp", gates), node("Cast", slots.real, to=TensorProto.FLOAT))
        weights = node("Div", weights, node("Mul", node("ReduceSum", weights, [1]), np.float32(0.5)))
        padded = node("Reshape", states, slots.shape)
        means = node("Squeeze", node("MatMul", node("Unsqueeze", weights, [1]), padded), [1])
        states = node("Concat", means, node("ReduceMax", padded, [1], keepdims=0), axis=1)
        if student.bag:
            words = node("Cast", node("Gather", student.bag.weight.to(torch.int8), rows), to=TensorProto.FLOAT)
            bags = node("MatMul", node("Unsqueeze", weights, [1]), node("Reshape", words, slots.shape))
            states = node("Concat", states, node("Squeeze", bags, [1]), axis=1)
    return node("Gemm", states, student.head.weight, student.head.bias, transB=1)


def _logits(student: Student, graph: Graph, slots: _Slots, outputs: str) -> str:
    if student.per_token:
        outputs = graph.node("Gather", outputs, _places(graph, graph.node("Reshape", slots.real, [-1])))
    if student.head.out_features > student.outputs:
        outputs = graph.node("Slice", outputs, [0], [student.outputs], [1])
    return graph.node("Mul", outputs, np.float32(student.spec.logit_scale))


def add_student(student: Student, graph: Graph, inputs: Inputs) -> str:
    graph.annotate(**{BATCH_TOKENS_KEY: str(BATCH_TOKENS)})
    return _answers(student, graph, inputs)


def _answers(student: Student, graph: Graph, inputs: Inputs) -> str:
    slots = _slots(graph, inputs)
    logits = _logits(student, graph, slots, _raw_outputs(student, graph, slots))
    return add_normalize(graph, logits) if student.spec.normalize else logits


def add_two_sided(network: TwoSided, graph: Graph, inputs: Inputs) -> str:
    graph.annotate(**{QUERY_BATCH_TOKENS_KEY: str(BATCH_TOKENS)})
    node, encoder = graph.node, network.encoder
    assert isinstance(encoder, Embedder)
    are_queries = node("Greater", node("ReduceMin", graph.optional_input(QUERY), keepdims=0), 0)
    return graph.choose(
        are_queries, lambda: [_answers(network.student, graph, inputs)], lambda: [add_embedder(encoder, graph, inputs)]
    )[0]


def add_cascade(cascade: Cascade, graph: Graph, inputs: Inputs) -> str:
    graph.annotate(**{BATCH_TOKENS_KEY: str(BATCH_TOKENS)})
    node, student, slots = graph.node, cascade.student, _slots(graph, inputs)
    outputs = _raw_outputs(student, graph, slots)
    logits, doubts = _logits(student, graph, slots, outputs), head_class(student.task).write_doubt(graph, outputs)
    if student.per_token:
        doubts = node("ReduceMax", node("Reshape", doubts, node("Shape", slots.real)), [1], keepdims=0)
    doubtful = node("Greater", doubts, np.float32(cascade.threshold))  # [rows]
    rows = _places(graph, graph.rename(doubtful, DEFERRED))

    def with_encoder() -> str:
        ids, mask = node("Gather", inputs.ids, rows), node("Gather", inputs.mask, rows)
        token_types = inputs.token_types and node("Gather", inputs.token_types, rows)
        answers = rows
        if student.per_token:
            of_slots = node("Expand", node("Unsqueeze", doubtful, [1]), node("Shape", slots.real))
            answers = _places(graph, node("Compress", of_slots, node("Reshape", slots.real, [-1])))
        better = add_classifier(cascade.encoder, graph, Inputs(ids, mask, token_types))
        return node("ScatterND", logits, node("Unsqueeze", answers, [1]), better)

    return graph.replace_if(node("Greater", node("Size", rows), 0), [logits], lambda: [with_encoder()])[0]
