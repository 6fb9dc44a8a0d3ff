"""bertsmith.json: what prediction and later runs must know of a model, beyond its weights."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from bertsmith.data.columns import Columns
from bertsmith.data.splits import HeldOut
from bertsmith.errors import InputError
from bertsmith.runtime.files import read_json, write_json

MANIFEST = "bertsmith.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    task: str = "classification"
    labels: list[str]
    max_length: int  # where rows are cut
    length_limit: int  # the most tokens that the model has positions for
    columns: Columns | None = None  # None for a model that was trained elsewhere, and likewise:
    held_out: HeldOut | None = None

    def with_length(self, wanted: int | None) -> "Manifest":
        if wanted and wanted > self.length_limit:
            raise InputError(
                f"--max-length {wanted} is more than this model can read. Give at most {self.length_limit}."
            )
        return replace(self, max_length=wanted or self.max_length)


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder that bertsmith did not write."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    stored = read_json(path)
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade bertsmith."
        )
    try:
        return TypeAdapter(Manifest).validate_python(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path} is damaged ({fault['loc'][0]}: {fault['msg']}). Restore the file.") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, asdict(manifest))
