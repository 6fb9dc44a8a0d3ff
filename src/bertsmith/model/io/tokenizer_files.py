"""A folder's tokenizer, and the settings that transformers keeps beside it."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer, processors

from bertsmith.errors import InputError
from bertsmith.inference.files import read_json, read_tokenizer
from bertsmith.inference.hub import VOCABULARY_FILES

LOADING_SETTINGS = ("auto_map", "is_local", "local_files_only", "name_or_path")  # these say where it came from
TOKEN_TYPE_IDS = "token_type_ids"


def read_saved_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """Read tokenizer.json and tokenizer_config.json as they are, without transformers."""
    return read_tokenizer(folder), read_json(folder / "tokenizer_config.json")


def convert_tokenizer(folder: Path, name: str, *, uses_token_types: bool = False) -> tuple[Tokenizer, dict[str, Any]]:
    """Read a tokenizer through transformers, which knows the older formats and which settings overrule tokenizer.json.

    `uses_token_types` says that the model has token type embeddings, which must get the ids they were trained on.
    """
    # Without these files it would not fail, but make a tokenizer that knows no words.
    if not any((folder / file).exists() for file in VOCABULARY_FILES):
        raise InputError(f"{name} has no tokenizer: expected one of {', '.join(VOCABULARY_FILES)}.")
    from transformers import AutoTokenizer

    with TemporaryDirectory() as converted:
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            loaded.save_pretrained(converted)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"{name} has a tokenizer that cannot be read: {error}") from error
        tokenizer, settings = read_saved_tokenizer(Path(converted))
    # The direction can be set only with a length, which `limit_length` then replaces.
    tokenizer.enable_truncation(2**31, direction=loaded.truncation_side)
    if uses_token_types and TOKEN_TYPE_IDS not in loaded.model_input_names and not _had_token_types_in_v4(folder):
        tokenizer = _zero_token_types(tokenizer)
        settings["model_input_names"] = loaded.model_input_names
    return tokenizer, {key: value for key, value in settings.items() if key not in LOADING_SETTINGS}


def settings_to_save(tokenizer: Tokenizer, settings: Mapping[str, Any], *, uses_token_types: bool) -> dict[str, Any]:
    """Return the tokenizer_config.json under which transformers gives a model the inputs that it gets here."""
    side = tokenizer.truncation["direction"] if tokenizer.truncation else "right"
    saved = {**settings, "truncation_side": side, "padding_side": "right"}  # a head reads position 0
    if uses_token_types and _has_two_token_types(tokenizer):
        saved["model_input_names"] = ["input_ids", TOKEN_TYPE_IDS, "attention_mask"]
    return saved


def _has_two_token_types(tokenizer: Tokenizer) -> bool:
    return any(tokenizer.encode("", "").type_ids)


def _had_token_types_in_v4(folder: Path) -> bool:
    """Tell whether transformers 4 gave token type ids for this tokenizer.

    Version 5 renamed its generic tokenizer, and took them out of that class's default inputs.
    """
    stored = read_json(file) if (file := folder / "tokenizer_config.json").exists() else {}
    return stored.get("tokenizer_class") == "PreTrainedTokenizerFast" and "model_input_names" not in stored


def _zero_token_types(tokenizer: Tokenizer) -> Tokenizer:
    """Make the tokenizer give token type 0 to both texts of a pair."""
    if not _has_two_token_types(tokenizer):
        return tokenizer
    stored = json.loads(tokenizer.to_str())
    processor = stored["post_processor"]
    if processor["type"] == "BertProcessing":  # which has no ids to edit
        special = [tuple(processor["cls"]), tuple(processor["sep"])]
        single = [special[0][0], "$A", special[1][0]]
        tokenizer.post_processor = processors.TemplateProcessing(single, [*single, "$B:0", special[1][0]], special)
        return tokenizer
    for step in processor.get("processors", [processor]):
        for piece in step.get("pair", ()):
            next(iter(piece.values()))["type_id"] = 0
    return Tokenizer.from_str(json.dumps(stored))
