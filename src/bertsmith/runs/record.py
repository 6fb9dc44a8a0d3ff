"""What run.json says of a run before it has a result, and how two runs differ."""

import hashlib
import json
import platform
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bertsmith import __version__
from bertsmith.choices import Location
from bertsmith.data.splits import fingerprint
from bertsmith.errors import InputError
from bertsmith.flags import as_list, flag_name
from bertsmith.inference.files import read_json
from bertsmith.inference.session import import_onnxruntime
from bertsmith.options import INPUT_OPTIONS, PATH_OPTIONS, OutOptions
from bertsmith.redaction import without_secrets

Record = dict[str, Any]

RUN_FILE = "run.json"
# These do not change what a run computes. Inputs are compared by their contents as read, which show the task too.
FREE_OPTIONS = {"out", "overwrite", "upload", "device", "accumulate", "save_every", "task", "separator", *INPUT_OPTIONS}
FREE_OPTIONS |= {"workers", "timeout", "overlap", "bucket_mb", "store", "checkpoint_activations", "track", "compile"}
COLLECTIVE_OPTIONS = {"overlap", "bucket_mb", "save_every"}  # free between runs, but not between the processes of one
LIBRARIES = ("torch", "transformers", "tokenizers", "onnx")
NOT_RECORDED = "(not recorded)"
MODEL_OPTIONS = ("model", "student", "teacher", "tokenizer")  # each may be a Hub name


def new_record(verb: str, options: OutOptions, fingerprints: Mapping[str, Any], files: Sequence[str]) -> Record:
    """Describe a new run: its verb, options, input fingerprints, library versions and files."""
    values = stored_options(options)
    others = [*as_list(values.get("student") or ()), *values.get("teacher", ())]
    fingerprints = {"model": values["model"] and model_fingerprint(values["model"]), **fingerprints}
    fingerprints |= {"student or teacher": list(map(model_fingerprint, others)) or None}
    return {
        "verb": verb,
        "options": values,
        "fingerprints": json.loads(json.dumps(fingerprints)),
        "versions": {"bertsmith": __version__, "python": platform.python_version()}
        | {library: version(library) for library in LIBRARIES}
        | {"onnxruntime": import_onnxruntime().__version__},
        "files": list(files),
    }


def stored_options(options: OutOptions) -> dict[str, Any]:
    """Return the options as JSON values, each in one canonical form."""
    return _normalize({field.name: getattr(options, field.name) for field in fields(options)})


def read_record(folder: Path) -> Record:
    """Read a folder's run.json. Return an empty record if it is missing, unreadable or another program's."""
    with suppress(InputError):
        return validate_record(read_json(folder / RUN_FILE))
    return {}


def validate_record(stored: Any) -> Record:
    """Return parsed JSON if it is one of bertsmith's records, or else an empty record."""
    parts = {"verb": str, "options": dict, "fingerprints": dict, "versions": dict, "files": list}
    complete = isinstance(stored, dict) and all(isinstance(stored.get(name), kind) for name, kind in parts.items())
    return stored if complete and "bertsmith" in stored["versions"] else {}


def without_paths(record: Record) -> Record:
    """Remove local paths from a record. The folder gets shipped, and inputs are known by their fingerprints."""
    stored = record | {"options": _options_without_paths(record["options"])}
    if "result" in record:
        numbered = [f"eval {number}" for number in range(1, len(record["options"].get("eval", ())) + 1)]
        stored["result"] = _replace_names(record["result"], numbered, stored["options"].get("model"))
    return stored


def _options_without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    def hide(option: str, value: Any) -> Any:
        if isinstance(value, list):
            return [hide(option, each) for each in value]
        if value is None or re.fullmatch(r"\w+( \d+)? \(in memory\)", value):
            return value
        on_hub = option in MODEL_OPTIONS and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", value) and not Path(value).exists()
        return value if on_hub else NOT_RECORDED

    return {name: hide(name, value) if name in (*PATH_OPTIONS, "upload") else value for name, value in values.items()}


def with_paths(result: Record, options: OutOptions) -> Record:
    """Put this command's paths back into a stored result."""
    values = stored_options(options)
    return _replace_names(result, list(dict.fromkeys(values.get("eval", ()))), values["model"])


def _replace_names(result: Record, evaluations: Sequence[str], model: str | None) -> Record:
    renamed = dict(result)
    for name, value in result.items():
        if name == "metrics_by_file" and value:
            renamed[name] = dict(zip(evaluations, value.values(), strict=False))  # a file may be given twice
        elif name == "model":
            renamed[name] = model
        elif name in ("before", "after", "finetune"):
            renamed[name] = _replace_names(value, evaluations, model)
    return renamed


def differences(old: Record, new: Record, kind: type[OutOptions], free: Set[str] = FREE_OPTIONS) -> list[str]:
    """List the ways in which a new run differs from a recorded one, apart from the `free` options."""
    if old["verb"] != new["verb"]:
        return [f"it was {old['verb']}, not {new['verb']}"]
    # A release that lacked an option did what is now its default.
    was = _normalize({field.name: field.default for field in fields(kind)}) | old["options"]
    return [
        f"{flag_name(name)} was {was[name]}, now {value}"
        for name, value in new["options"].items()
        if name not in free and was[name] != value
    ] + [
        f"the {name} input differs"
        for name, value in new["fingerprints"].items()
        if old["fingerprints"].get(name) != value
    ]


def _normalize(values: dict[str, Any]) -> dict[str, Any]:
    several = ("text", "eval", "exchanges", "teacher", "corpus", "track")
    values = values | {name: as_list(values[name]) for name in several if name in values}
    if values.get("label") is not None:  # a position is a number in Python and a string as a flag
        values["label"] = ", ".join(as_list(values["label"]))
    if "objectives" in values:  # one string or a list of them
        values["objectives"] = "".join(",".join(as_list(values["objectives"])).lower().split())
    if "matryoshka" in values:
        values["matryoshka"] = "".join(",".join(as_list(values["matryoshka"])).split())
    if values.get("upload"):
        values["upload"] = without_secrets(values["upload"])
    return json.loads(json.dumps(values, default=str))


def model_fingerprint(model: Location) -> str:
    """Return a Hub model's name, or a hash of a folder's files: a folder can be trained anew under the same name."""
    if not Path(model).is_dir():
        return str(model)
    digests = []
    for path in sorted(Path(model).iterdir()):
        if path.is_file() and path.suffix in (".json", ".safetensors", ".bin", ".txt") and path.name != RUN_FILE:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return fingerprint(digests)
