"""student.safetensors: the student of a folder, which keeps an encoder beside it."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from bertsmith.choices import Location
from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic
from bertsmith.inference.hub import STUDENT_FILE, locate
from bertsmith.inference.manifest import FORMAT_VERSION, StoredStudent, read_manifest, write_manifest
from bertsmith.model.io.folder import Model, open_model
from bertsmith.model.network import Network
from bertsmith.model.student import Cascade, Student

TABLE, SCALES = "encoder.embeddings.words.weight", "encoder.scales"
STUDENT_LENGTH = 100_000  # tokens; a student has no positions, and this only bounds the memory that one row can take


def save_student(
    folder: Path, encoder: Model, student: Student, threshold: float | None, max_length: int | None
) -> Model:
    """Add a quantized student to the encoder's folder, and return the model as that folder now reads text.

    A student that answers for whole rows by itself cuts them only at a `max_length` that is given.
    """
    weights, scales = student.state_dict(), student.encoder.scales
    assert scales is not None
    weights |= {SCALES: scales, TABLE: (weights[TABLE] / scales[0]).round().to(torch.int8)}
    with atomic(folder / STUDENT_FILE) as file:
        save_file(weights, file)
    own, tokenizer = encoder.manifest, Tokenizer.from_str(encoder.tokenizer.to_str())
    stored = StoredStudent(student.spec, threshold, own.max_length, own.length_limit)
    manifest = replace(own, format_version=FORMAT_VERSION, student=stored)
    if threshold is None:
        length = max_length or (own.max_length if student.per_token else STUDENT_LENGTH)
        manifest = replace(manifest, max_length=length, length_limit=max(length, STUDENT_LENGTH))
        limit_length(tokenizer, length, pair=False)
        with atomic(folder / "tokenizer.json") as file:
            file.write_text(tokenizer.to_str(), encoding="utf-8")
    write_manifest(folder, manifest)
    return replace(encoder, tokenizer=tokenizer, manifest=manifest)


def open_network(location: Location) -> tuple[Network, Model]:
    """Open the network that answers as the folder's model.onnx does, and the model with the folder's own manifest."""
    model, folder = open_model(location), locate(location)
    encoder, manifest = model.classifier(), read_manifest(folder)
    if not (manifest and (stored := manifest.student)):
        return encoder, model
    student = Student(stored.spec, encoder.task, encoder.outputs, takes_token_types=encoder.takes_token_types)
    try:
        weights = load_file(folder / STUDENT_FILE)
        scales = student.encoder.scales = weights.pop(SCALES)
        student.load_state_dict(weights | {TABLE: weights[TABLE] * scales[0]})
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(f"{folder / STUDENT_FILE} cannot be used ({str(error)[:200]}). Restore the file.") from error
    network = student if stored.threshold is None else Cascade(student, encoder, stored.threshold)
    return network, replace(model, manifest=manifest)
