"""Resolves a path or a Hub name to a folder on disk, downloading only the files that are needed."""

import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from bertsmith.choices import Location
from bertsmith.errors import InputError
from bertsmith.inference.files import NO_ROOM
from bertsmith.inference.manifest import MANIFEST
from bertsmith.redaction import cause_without_secrets, without_secrets

RECIPE_FILE = "recipe.yaml"
ONNX_FILE = "model.onnx"
STUDENT_FILE = "student.safetensors"
HEADS_FILE = "heads.safetensors"  # of the pretraining objectives that transformers does not know
# What sentence-transformers adds to an encoder's folder, with a subfolder for each module that has settings.
MODULES_FILE, SENTENCE_MODEL_FILE, TRANSFORMER_FILE = EMBEDDER_FILES = (
    "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json",
)  # fmt: skip
MODULE_FILE = re.compile(r"\d+_(Pooling|Dense|LayerNorm)/(config\.json|model\.safetensors)")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
SMALL_FILES = (
    *VOCABULARY_FILES,
    *("config.json", MANIFEST, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
)

_COMMITS: ContextVar[dict[str, str]] = ContextVar("commits")


@contextmanager
def pinned_commits(known: Mapping[str, str]) -> Iterator[None]:
    """Within the block, keep each Hub name to its `known` commit, or else to the first that it gets."""
    token = _COMMITS.set(dict(known))
    try:
        yield
    finally:
        _COMMITS.reset(token)


def used_commits() -> dict[str, str]:
    """Return the commit of each Hub name that was used within `pinned_commits`."""
    return dict(_COMMITS.get())


def is_embedder_file(name: str) -> bool:
    """Tell whether a path within a model's folder is one that bertsmith writes for sentence-transformers."""
    return name in EMBEDDER_FILES or bool(MODULE_FILE.fullmatch(name))


def embedder_files(folder: Path) -> list[str]:
    """List those files of a folder."""
    paths = (*folder.glob("*.json"), *folder.glob("[0-9]*_*/*"))
    return sorted(filter(is_embedder_file, (path.relative_to(folder).as_posix() for path in paths)))


def locate(location: Location) -> Path:
    """Return a model's folder. A Hub model's has only the small files until `fetch_weights` or `fetch_onnx`."""
    if Path(location).is_file():
        raise InputError(f"{location} is a file. A model is a folder with a config.json, or a Hub name.")
    folder = find_folder(location)
    if not (folder / "config.json").exists():
        unfinished = " Its run has not finished." if (folder / "run.json").exists() else ""
        raise InputError(f"{location} is not a model: it has no config.json.{unfinished}")
    return folder


def find_folder(location: Location) -> Path:
    """Return the folder of a path or a Hub name, whether or not it holds a model."""
    if Path(location).is_dir():
        return Path(location)
    if not _may_be_hub_name(location):
        raise InputError(f"There is no model folder {location}. Check the path.")
    commits, name = _COMMITS.get({}), str(location)
    folder = _download(name, commits.get(name), SMALL_FILES, quiet=True)
    commits[name] = folder.name  # the Hub's cache names a snapshot after its commit
    return folder


def _may_be_hub_name(location: Location) -> bool:
    """Tell whether to ask the Hub, which must not hear of a mistyped path such as runs/a.

    A local model folder does not make a name a path, since it may well be named after an owner on the Hub.
    """
    owner = Path(location).parent
    in_local_folder = owner != Path() and owner.is_dir() and not (owner / "config.json").exists()
    return isinstance(location, str) and not in_local_folder and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", location))


def fetch_weights(location: Location, folder: Path) -> None:
    """Download a Hub model's weights into its folder, as safetensors if it has them."""
    for file in WEIGHT_FILES:
        stem, suffix = file.split(".")
        if not Path(location).is_dir():  # even if `file` is there: a download may have been cut after it
            shards = f"{file}.index.json", f"{stem}-*-of-*.{suffix}"
            _download(str(location), folder.name, [file, HEADS_FILE, STUDENT_FILE, *shards])
        if any(folder.glob(f"{file}*")):
            return


def fetch_files(location: Location, folder: Path, patterns: Sequence[str]) -> None:
    """Download a Hub model's files that match the patterns into its folder."""
    if not Path(location).is_dir():
        _download(str(location), folder.name, patterns, quiet=True)


def fetch_onnx(location: Location, folder: Path) -> Path | None:
    """Return the path of model.onnx, downloaded if need be, or None if the model has none."""
    if not Path(location).is_dir() and not (folder / ONNX_FILE).exists():
        _download(str(location), folder.name, [ONNX_FILE])
    return folder / ONNX_FILE if (folder / ONNX_FILE).exists() else None


def _download(name: str, commit: str | None, patterns: Sequence[str], *, quiet: bool = False) -> Path:
    """Download the files of that commit, or of the latest. What the cache has of a commit needs no connection."""
    from huggingface_hub import snapshot_download  # half a second, which a local folder need not pay
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with ExitStack() as restore:
        if quiet or not sys.stderr.isatty():
            restore.enter_context(disable_progress_bars())
        if (logger := logging.getLogger("huggingface_hub")).level == logging.WARNING:  # its default
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)  # it warns of each retry, with the signed address
        try:
            return Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns)))
        except Exception as error:  # its own, its HTTP client's and Xet's share no base class
            raise _explain(error, name, commit) from error


def _explain(error: Exception, name: str, commit: str | None) -> Exception:
    """Turn a failed download into an error with its cause and the remedy."""
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{name} is gated. Ask for access on its page of the Hugging Face Hub, then {log_in}.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return InputError(
            f"The model {name} is neither a folder here nor on the Hugging Face Hub. "
            f"Check the name. If it is private, {log_in}."
        )
    if isinstance(error, errors.RevisionNotFoundError | errors.RemoteEntryNotFoundError) and commit:
        return InputError(
            f"This run began with commit {commit} of {name}, which is no longer in the cache or on the Hugging Face "
            "Hub. To start again from the latest, add --overwrite."
        )
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        reason = f"There is no room for {name} in {constants.HF_HUB_CACHE}."
        return OSError(error.errno, f"{reason} Free some space there, or set HF_HOME to another folder.")
    first_line = without_secrets(str(error).strip().partition("\n")[0])
    return InputError(
        f"The model {name} is not a folder here, and the Hugging Face Hub did not give it "
        f"({cause_without_secrets(f'{type(error).__name__}: {first_line}')}). "
        "Check the name, the connection and any proxy, and run the same command again."
    )
