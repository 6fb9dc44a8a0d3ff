"""Vocabulary pruning: fewer word embeddings, and a tokenizer that shrinks with them and still covers any text."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bertsmith.compression.prune.token_models import TOKEN_MODELS, Json, TokenModel
from bertsmith.errors import InputError
from bertsmith.model.io.folder import Model
from bertsmith.training.weights import WORDS

log = logging.getLogger(__name__)

POSITIONS = "encoder.embeddings.positions.weight"

Slot = tuple[Any, str | int]  # a dict or list, and the place in it that holds a token's id


def prune_vocabulary(model: Model, ids: np.ndarray, size: int) -> Model:
    """Prune the vocabulary to at most `size` tokens. `ids` are the tokens of the training texts, with repeats."""
    full_size = model.config.spec.vocab_size
    if size >= full_size:
        log.info(f"The vocabulary has only {full_size:,} tokens, so --vocab-size {size} keeps them all.")
        return model
    description, stock = json.loads(model.tokenizer.to_str()), dict(model.config.stock)
    vocab = _token_model(description["model"], model.name)
    old_ids = {**vocab.ids, **{token["content"]: token["id"] for token in description["added_tokens"]}}
    names = {number: token for token, number in old_ids.items()}
    slots = [*_tokenizer_slots(description), *_config_slots(stock, names)]

    special = {names[container[key]] for container, key in slots} | (
        old_ids.keys() & _special_tokens(model.tokenizer_config)
    )
    needed, budget = special | vocab.needed, size - len(vocab.new_chars)
    if len(needed) > budget:
        raise InputError(
            f"--vocab-size {size} is too small for {model.name}: its tokenizer could no longer spell every text. "
            f"Give at least {min(len(needed) + len(vocab.new_chars), full_size)}."
        )
    counts = np.bincount(ids)
    used = [names[number] for number in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()]
    kept = sorted(_fill_budget(needed, chain(used, vocab.ranked), vocab.parts, budget), key=old_ids.__getitem__)

    # The order stays, since transformers takes XLM-R's first ids for granted, and the library numbers the tokens that
    # were added to a vocabulary from its end.
    inside = [*(token for token in kept if token in vocab.ids), *vocab.new_chars]
    tokens = [*inside, *(token for token in kept if token not in vocab.ids)]
    new_ids = {old_ids[token]: number for number, token in enumerate(tokens) if token in old_ids}
    for container, key in slots:
        container[key] = new_ids[container[key]]
    covered = np.isin(ids, list(new_ids)).sum()
    log.info(
        f"Vocabulary: kept {len(tokens):,} of {full_size:,} tokens, which cover {covered:,} of the {len(ids):,} "
        f"in the texts ({covered / max(len(ids), 1):.2%})."
    )
    return replace(
        _slice_embeddings(model, [old_ids[vocab.new_chars.get(token, token)] for token in tokens], stock),
        tokenizer=Tokenizer.from_str(json.dumps(description | {"model": vocab.rebuild(inside)})),
        tokenizer_config=_renumber_added_tokens(model.tokenizer_config, new_ids),
    )


def _token_model(section: Json, name: str) -> TokenModel:
    if section["type"] not in TOKEN_MODELS:
        raise InputError(
            f"{name} has a {section['type']} tokenizer, and --vocab-size works with these: "
            f"{', '.join(TOKEN_MODELS)}. Leave it out."
        )
    return TOKEN_MODELS[section["type"]](section)


def _fill_budget(needed: set[str], candidates: Iterable[str], parts: Mapping[str, list[str]], budget: int) -> set[str]:
    """Add to `needed` each of `candidates` in turn, if it fits together with the tokens that it is merged from."""
    kept, formed = set(needed), set[str]()  # a special token is kept without its parts, so these two differ
    for token in candidates:
        closure, frontier = set[str](), {token}
        while frontier := frontier - formed - closure:
            closure |= frontier
            frontier = {part for member in frontier for part in parts.get(member, ())}
        if len(kept) + len(closure - kept) <= budget:
            kept |= closure
            formed |= closure
        if len(kept) == budget:
            break
    return kept


def _slice_embeddings(model: Model, rows: list[int], stock: Json) -> Model:
    """Keep these rows of the word embeddings, under the renumbered config `stock`."""
    weights = {**model.weights, WORDS: model.weights[WORDS][rows]}
    # RoBERTa counts positions from the padding id + 1, so their embeddings move down as far as that token did.
    first = model.config.family.spec(stock).first_position
    if moved := model.config.spec.first_position - first:
        weights[POSITIONS] = weights[POSITIONS][moved:]
    positions = model.config.spec.positions - moved
    spec = replace(model.config.spec, vocab_size=len(rows), positions=positions, first_position=first)
    stock = stock | {"vocab_size": spec.vocab_size, "max_position_embeddings": spec.positions}
    return replace(model, weights=weights, config=replace(model.config, stock=stock, spec=spec))


def _tokenizer_slots(description: Json) -> Iterator[Slot]:
    yield from ((token, "id") for token in description["added_tokens"])
    yield from _processor_slots(description["post_processor"] or {})
    if description["padding"]:
        yield description["padding"], "pad_id"


def _processor_slots(processor: Json) -> Iterator[Slot]:
    yield from ((processor[role], 1) for role in ("cls", "sep") if role in processor)
    for token in processor.get("special_tokens", {}).values():
        yield from ((token["ids"], key) for key in range(len(token["ids"])))
    for step in processor.get("processors", ()):
        yield from _processor_slots(step)


def _config_slots(stock: Json, names: Mapping[int, str]) -> list[Slot]:
    return [
        (stock, key)
        for key, value in stock.items()
        if key.endswith("_token_id") and type(value) is int and value in names
    ]


def _special_tokens(settings: Mapping[str, Any]) -> set[str]:
    """Return the special tokens of a tokenizer_config.json, which transformers would add again if they were gone."""
    tokens = [token for key, token in settings.items() if key.endswith("_token")]
    tokens += settings.get("added_tokens_decoder", {}).values()
    return {token["content"] if isinstance(token, dict) else token for token in tokens}


def _renumber_added_tokens(settings: Mapping[str, Any], new_ids: Mapping[int, int]) -> Mapping[str, Any]:
    if "added_tokens_decoder" not in settings:
        return settings
    added = {str(new_ids[int(number)]): token for number, token in settings["added_tokens_decoder"].items()}
    return {**settings, "added_tokens_decoder": added}
