"""--out and its run.json: what may be written there, and whether this run is already done."""

import hashlib
import json
import logging
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from pydantic import TypeAdapter

from bertsmith import __version__
from bertsmith.data.splits import fingerprint
from bertsmith.errors import InputError
from bertsmith.model.folder import MODEL_FILES
from bertsmith.options import INPUT_OPTIONS, Location, OutOptions, listed, spelled
from bertsmith.runtime.files import read_json, write_json
from bertsmith.runtime.hub import ONNX_FILE
from bertsmith.training.loop import METRICS_FILE

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RUN_FILE = "run.json"
OUR_FILES = {*MODEL_FILES, ONNX_FILE, METRICS_FILE}
# These do not change what a run computes. Inputs are compared by their contents as read, which show the task too.
FREE_OPTIONS = {"out", "overwrite", "device", "accumulate", "save_every", "task", *INPUT_OPTIONS}
LIBRARIES = ("torch", "transformers", "tokenizers", "onnx", "onnxruntime")


class RunFolder(Generic[Result]):
    """Construction only checks. Nothing is written or removed before `start`."""

    def __init__(
        self, verb: str, options: OutOptions, fingerprints: Mapping[str, Any], kind: type[Result], files: Sequence[str]
    ) -> None:
        self.path = Path(options.out)
        values = {field.name: getattr(options, field.name) for field in fields(options)}
        values |= {name: listed(values[name]) for name in ("text", "eval") if name in values}
        if values.get("label") is not None:  # a position is a number in Python and a string as a flag
            values["label"] = str(values["label"])
        record = {
            "verb": verb,
            "options": values,
            "fingerprints": {"model": _model_fingerprint(values["model"]), **fingerprints},
            "versions": {"bertsmith": __version__, "python": platform.python_version()}
            | {library: version(library) for library in LIBRARIES},
            "files": [*MODEL_FILES, *files],
        }
        self._record = json.loads(json.dumps(record, default=str))  # as it would read back
        self._check_inputs_are_outside(values)
        self._earlier = self._read_earlier()
        self.earlier_result: Result | None = None
        # A run that failed before it had a model leaves nothing to protect.
        if self._earlier and not options.overwrite and (self.path / "model.safetensors").exists():
            self._check_same_run()
            if "result" in self._earlier and all((self.path / name).exists() for name in self._record["files"]):
                log.info(f"{self.path} already holds this run. To run it again, add --overwrite.")
                self.earlier_result = TypeAdapter(kind).validate_python(self._earlier["result"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def start(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for name in self._earlier_files():
                (self.path / name).unlink(missing_ok=True)
            write_json(self.path / RUN_FILE, self._record)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(
                f"--out {self.path} cannot be written ({error.strerror}). Choose another folder."
            ) from error

    def note(self, **resolved: Any) -> None:
        """Records choices that were left to bertsmith."""
        self._record["resolved"] = self._record.get("resolved", {}) | resolved

    def finish(self, result: Any) -> Result:
        write_json(self.path / RUN_FILE, self._record | {"result": asdict(result)})
        return result

    def _earlier_files(self) -> set[str]:
        return OUR_FILES.intersection(self._earlier.get("files", ()))  # run.json cannot point anywhere else

    def _check_inputs_are_outside(self, values: Mapping[str, Any]) -> None:
        for location in (each for name in INPUT_OPTIONS if values.get(name) for each in listed(values[name])):
            if Path(location).exists() and Path(location).resolve().is_relative_to(self.path.resolve()):
                raise InputError(f"--out {self.path} holds the input {location}. Choose another folder.")

    def _read_earlier(self) -> dict[str, Any]:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Give a new or empty folder.")
        present = {file.name for file in self.path.glob("*") if not file.name.startswith(".")}
        earlier = {}
        with suppress(InputError):  # a run.json that is missing or unreadable is not ours
            stored = read_json(self.path / RUN_FILE)
            earlier = stored if stored.keys() >= self._record.keys() and "bertsmith" in stored["versions"] else {}
        # Files that users put beside an earlier run may stay, unless they would pass for a part of the model.
        foreign = (present & OUR_FILES) - set(earlier["files"]) if earlier else present
        if foreign:
            names = ", ".join(sorted(foreign)[:3]) + (", ..." if len(foreign) > 3 else "")
            raise InputError(
                f"--out {self.path} holds files that bertsmith did not write ({names}). Give a new or empty folder."
            )
        return earlier

    def _check_same_run(self) -> None:
        old, new = self._earlier, self._record
        if old["verb"] != new["verb"]:
            differences = [f"it was {old['verb']}, not {new['verb']}"]
        else:
            differences = [
                f"{spelled(name)} was {old['options'][name]}, now {value}"
                for name, value in new["options"].items()
                if name not in FREE_OPTIONS and old["options"].get(name, value) != value
            ] + [
                f"the {name} input differs"
                for name, value in new["fingerprints"].items()
                if old["fingerprints"].get(name) != value
            ]
        if differences:
            raise InputError(
                f"--out {self.path} holds another run: {'; '.join(differences)}. "
                "Choose another folder, or add --overwrite to replace it."
            )


def _model_fingerprint(model: Location) -> str:
    """A Hub model's name, or a hash of a folder's files: a folder can be trained anew under the same name."""
    if not Path(model).is_dir():
        return str(model)
    digests = []
    for path in sorted(Path(model).iterdir()):
        if path.is_file() and path.suffix in (".json", ".safetensors", ".bin", ".txt") and path.name != RUN_FILE:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return fingerprint(digests)
