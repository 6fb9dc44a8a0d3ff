"""A folder's tokenizer, and the settings that transformers keeps beside it."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from bertsmith.errors import InputError
from bertsmith.runtime.files import read_json, read_tokenizer
from bertsmith.runtime.hub import VOCABULARY_FILES

LOADING_SETTINGS = ("auto_map", "is_local", "local_files_only", "name_or_path")  # of where a tokenizer came from


def saved_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    return read_tokenizer(folder), read_json(folder / "tokenizer_config.json")


def converted_tokenizer(folder: Path, name: str) -> tuple[Tokenizer, dict[str, Any]]:
    """transformers knows the older formats, and which of a folder's settings overrule its tokenizer.json."""
    # Without these files it would not fail, but make a tokenizer that knows no words.
    if not any((folder / file).exists() for file in VOCABULARY_FILES):
        raise InputError(f"{name} has no tokenizer: expected one of {', '.join(VOCABULARY_FILES)}.")
    from transformers import AutoTokenizer

    with TemporaryDirectory() as converted:
        try:
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(converted)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"{name} has a tokenizer that cannot be read: {error}") from error
        tokenizer, settings = saved_tokenizer(Path(converted))
    return tokenizer, {key: value for key, value in settings.items() if key not in LOADING_SETTINGS}
