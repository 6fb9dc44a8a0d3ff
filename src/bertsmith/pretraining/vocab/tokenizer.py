"""Trains or loads the tokenizer of a new model. Each comes with the contents of its tokenizer_config.json."""

import logging
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bertsmith.choices import Location
from bertsmith.data.formats.files import numbered_lines, open_bytes, open_text
from bertsmith.errors import InputError
from bertsmith.inference.files import read_tokenizer
from bertsmith.inference.hub import VOCABULARY_FILES, find_folder
from bertsmith.inference.manifest import read_manifest
from bertsmith.model.io.tokenizer_files import convert_tokenizer, read_saved_tokenizer
from bertsmith.pretraining.corpus.cache import DamagedError, cache_folder, read_or_build
from bertsmith.pretraining.corpus.corpus import Corpus, no_text_error
from bertsmith.pretraining.vocab.wordpiece import (
    SPECIAL_TOKENS,
    sample_uniformly,
    train_wordpiece,
    wordpiece,
    wordpiece_settings,
)

log = logging.getLogger(__name__)

METHOD_VERSION = 1  # part of a trained tokenizer's name in the cache
ROBERTA_TOKENS = dict(zip(SPECIAL_TOKENS, ("<pad>", "<unk>", "<s>", "</s>", "<mask>"), strict=True))


def train_tokenizer(corpus: Corpus, vocab_size: int, cache: Location | None) -> tuple[Tokenizer, dict[str, Any]]:
    """Train a WordPiece tokenizer on the corpus, or take it from the cache."""

    def train(folder: Path) -> None:
        log.info(f"Training a tokenizer on {corpus.name}.")
        sample = sample_uniformly(text for document in corpus.documents() for _, text in document.sentences)
        tokenizer = train_wordpiece(sample, vocab_size)
        if tokenizer.get_vocab_size() == len(SPECIAL_TOKENS):
            raise no_text_error(corpus.name)
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")

    folder = cache_folder(cache, "tokenizer", METHOD_VERSION, corpus.fingerprint, vocab_size)
    tokenizer, reused = read_or_build(folder, train, _read_cached)
    log.info(f"A tokenizer of {tokenizer.get_vocab_size():,} pieces, {'reused from' if reused else 'kept in'} {folder}")
    return tokenizer, wordpiece_settings(lowercase=True)


def _read_cached(folder: Path) -> Tokenizer:
    try:
        return read_tokenizer(folder)
    except InputError:
        raise DamagedError("tokenizer.json cannot be read") from None


def load_tokenizer(location: Location) -> tuple[Tokenizer, dict[str, Any]]:
    """Load --tokenizer: a model, a tokenizer.json or a vocab.txt."""
    file = Path(location) if Path(location).is_file() else None
    if not file and Path(location).suffix in (".json", ".txt") and not Path(location).is_dir():
        raise InputError(f"There is no tokenizer file {location}. Check the path.")
    folder = file.parent if file else find_folder(location)
    has_settings = any((folder / name).exists() for name in ("tokenizer_config.json", "config.json"))
    if has_settings and (not file or file.name in VOCABULARY_FILES):
        return read_saved_tokenizer(folder) if read_manifest(folder) else convert_tokenizer(folder, str(location))
    file = file or next((folder / name for name in ("tokenizer.json", "vocab.txt") if (folder / name).exists()), None)
    if not file:
        raise InputError(f"{location} has no tokenizer. Give a folder with a tokenizer.json or a vocab.txt.")
    return _from_json(file) if file.suffix.lower() == ".json" else _from_vocabulary(file)


def _from_json(file: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """Load a tokenizer.json. It does not give the special tokens' roles, so they must have the usual names."""
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"{file} is not a tokenizer ({error}). Give a tokenizer.json or a vocab.txt.") from error
    for names in (SPECIAL_TOKENS, ROBERTA_TOKENS):
        roles = {role: token for role, token in names.items() if tokenizer.token_to_id(token) is not None}
        if set(names) - set(roles) <= {"unk_token"}:
            marked = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
            tokenizer.add_special_tokens([token for token in roles.values() if token not in marked])
            return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    raise InputError(
        f"{file} has neither BERT's special tokens ({' '.join(SPECIAL_TOKENS.values())}) nor RoBERTa's. "
        "Give a folder in which a tokenizer_config.json names them."
    )


def _from_vocabulary(file: Path) -> tuple[Tokenizer, dict[str, Any]]:
    with open_bytes(file) as binary, open_text(binary, "utf-8") as text:
        vocabulary = {line.removesuffix("\n"): number - 1 for number, line in numbered_lines(text, str(file))}
    if missing := [token for token in SPECIAL_TOKENS.values() if token not in vocabulary]:
        raise InputError(
            f"{file} is not a BERT vocabulary, with one piece a line: it lacks {' '.join(missing)}. "
            "A table of words and ids is given with --vocab."
        )
    if len(vocabulary) <= max(vocabulary.values()):
        line = min(set(range(len(vocabulary) + 1)) - set(vocabulary.values())) + 1
        raise InputError(f"{file}, line {line}: this piece comes again further down. List each piece once.")
    lowercase = not any(len(piece) == 1 and piece != piece.lower() for piece in vocabulary)
    log.info(f"{file} is read as {'an uncased' if lowercase else 'a cased'} WordPiece vocabulary.")
    return wordpiece(vocabulary, lowercase=lowercase), wordpiece_settings(lowercase=lowercase)
