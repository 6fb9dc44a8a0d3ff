"""From a folder or a Hub name to a folder on disk. Only the files that are needed are downloaded."""

import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.options import Location
from bertsmith.runtime.manifest import MANIFEST

ONNX_FILE = "model.onnx"
HEADS_FILE = "heads.safetensors"  # of the pretraining objectives that transformers does not know
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
SMALL_FILES = (
    *VOCABULARY_FILES,
    *("config.json", MANIFEST, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
)


def locate(location: Location) -> Path:
    """The model's folder. Of a Hub model it holds the small files until `fetch_weights` or `fetch_onnx`."""
    if Path(location).is_file():
        raise InputError(f"{location} is a file. A model is a folder with a config.json, or a Hub name.")
    folder = find_folder(location)
    if not (folder / "config.json").exists():
        unfinished = " Its run has not finished." if (folder / "run.json").exists() else ""
        raise InputError(f"{location} is not a model: it has no config.json.{unfinished}")
    return folder


def find_folder(location: Location) -> Path:
    """Whatever it holds."""
    if Path(location).is_dir():
        return Path(location)
    if not _may_be_hub_name(location):
        raise InputError(f"There is no model folder {location}. Check the path.")
    return _download(str(location), SMALL_FILES, quiet=True)


def _may_be_hub_name(location: Location) -> bool:
    """A mistyped runs/a stays on this machine. A model folder here may well share its name with an owner there."""
    owner = Path(location).parent
    in_local_folder = owner != Path() and owner.is_dir() and not (owner / "config.json").exists()
    return isinstance(location, str) and not in_local_folder and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", location))


def fetch_weights(location: Location, folder: Path) -> None:
    for file in WEIGHT_FILES:
        stem, suffix = file.split(".")
        if not Path(location).is_dir() and not (folder / file).exists():
            _download(str(location), [file, HEADS_FILE, f"{file}.index.json", f"{stem}-*-of-*.{suffix}"])
        if any(folder.glob(f"{file}*")):
            return


def fetch_onnx(location: Location, folder: Path) -> Path | None:
    if not Path(location).is_dir() and not (folder / ONNX_FILE).exists():
        _download(str(location), [ONNX_FILE])
    return folder / ONNX_FILE if (folder / ONNX_FILE).exists() else None


def _download(name: str, patterns: Sequence[str], *, quiet: bool = False) -> Path:
    from huggingface_hub import snapshot_download  # half a second, which a local folder need not pay
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if quiet or not sys.stderr.isatty() else nullcontext():
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model {name} is not a folder here, and the Hugging Face Hub did not give it ({reason}) "
            "Check the name and the connection."
        ) from error
