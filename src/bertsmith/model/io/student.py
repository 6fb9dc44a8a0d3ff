"""student.safetensors: the student of a folder, which keeps an encoder beside it."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from bertsmith.choices import Location, Pooling
from bertsmith.data.tokens import MAX_TOKENS
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic
from bertsmith.inference.hub import STUDENT_FILE, locate
from bertsmith.inference.manifest import FORMAT_VERSION, Manifest, StoredStudent, read_manifest, write_manifest
from bertsmith.model.io.embedder import open_for_task
from bertsmith.model.io.folder import Model
from bertsmith.model.network import Network
from bertsmith.model.student import Cascade, Student, TwoSided
from bertsmith.registry import TaskName

TABLE, SCALES, BAG = "encoder.embeddings.words.weight", "encoder.scales", "bag.weight"


def save_student(
    folder: Path, encoder: Manifest, student: Student, threshold: float | None, *, queries_only: bool = False
) -> None:
    """Add a quantized student to the encoder's folder. Rows are cut only where they were when it was measured."""
    weights, scales = student.state_dict(), student.encoder.scales
    assert scales is not None
    weights |= {SCALES: scales, TABLE: (weights[TABLE] / scales[0]).round().to(torch.int8)}
    if student.bag:
        weights[BAG] = weights[BAG].to(torch.int8)
    with atomic(folder / STUDENT_FILE) as file:
        save_file(weights, file)
    stored, limit = StoredStudent(student.spec, threshold, encoder.length_limit, queries_only), encoder.length_limit
    limit = max(limit, MAX_TOKENS) if threshold is None and not queries_only else limit  # a student has no positions
    write_manifest(folder, replace(encoder, format_version=FORMAT_VERSION, student=stored, length_limit=limit))


def open_network(
    location: Location, task: TaskName | None = None, pooling: Pooling | None = None
) -> tuple[Network, Model]:
    """Open the network that answers as the folder's model.onnx does, and the model with the folder's own manifest."""
    model, folder = open_for_task(location, task, pooling), locate(location)
    encoder, manifest = model.classifier(), read_manifest(folder)
    if pooling or not (manifest and manifest.task == encoder.task and (stored := manifest.student)):
        return encoder, model
    student = Student(stored.spec, encoder.task, encoder.outputs, takes_token_types=encoder.takes_token_types)
    try:
        weights = load_file(folder / STUDENT_FILE)
        scales = student.encoder.scales = weights.pop(SCALES)
        student.load_state_dict(weights | {TABLE: weights[TABLE] * scales[0]})
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(f"{folder / STUDENT_FILE} cannot be used ({str(error)[:200]}). Restore the file.") from error
    network: Network = student if stored.threshold is None else Cascade(student, encoder, stored.threshold)
    if stored.queries_only:
        network = TwoSided(student, encoder)
    return network, replace(model, manifest=manifest)
