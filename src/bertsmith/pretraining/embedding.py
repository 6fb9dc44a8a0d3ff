"""Embed the rows of a file: load a model with its pooling and prompt, read the texts, and write the vectors."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, normalizers

from bertsmith.data.batching import in_chunks
from bertsmith.data.coverage import SAMPLE_ROWS, sample_words
from bertsmith.data.examples import TextRow, Words, open_rows
from bertsmith.data.formats.table import Table, format_count
from bertsmith.data.schema.opening import Schema
from bertsmith.data.schema.other_columns import OtherColumns
from bertsmith.data.tokens import limit_length, locate_rows, report_cut, tokenize, tokenize_counting_cuts
from bertsmith.errors import InputError
from bertsmith.finetuning.start_model import check_readable
from bertsmith.flags import as_list
from bertsmith.inference.files import atomic
from bertsmith.inference.hub import locate
from bertsmith.inference.manifest import Manifest
from bertsmith.inference.predictor import run
from bertsmith.inference.vector_files import EMBEDDING, WRITERS, rows_writer
from bertsmith.inference.writers import check_free
from bertsmith.model.io.folder import Model, open_model
from bertsmith.model.io.sentence_transformers import SentenceTransformerFolder, TextSettings
from bertsmith.options import DataOptions, EmbedOptions
from bertsmith.pretraining.pooling import PooledEncoder, SentenceEncoder
from bertsmith.registry import DEFAULT_TASK, TASKS, LabelKind
from bertsmith.report.terminal import SECONDS_BETWEEN_LINES
from bertsmith.training.device import choose_device

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embedder:
    """A model with the pooling and the prompt that turn a row into a vector."""

    model: Model
    network: PooledEncoder | SentenceEncoder
    prompt: str

    def embed(self, rows: list[TextRow]) -> tuple[np.ndarray, int]:
        """Return the vectors [rows, dimensions], and how many of the rows were truncated."""
        texts = [(" ".join(row.text),) if isinstance(row.text, Words) else row.text for row in rows]
        texts = [(self.prompt + first, *second) for first, *second in texts]
        with locate_rows(lambda index: rows[index].place):
            tokens, truncated = tokenize_counting_cuts(self.model.tokenizer, texts)
        vectors = run(self.network, tokens)
        if not (finite := np.isfinite(vectors).all(1)).all():
            raise InputError(f"{rows[finite.argmin()].place}: the model's vector is not finite. Train the model again.")
        return vectors, truncated


def load_embedder(options: EmbedOptions) -> Embedder:
    """Load a model with its own sentence-transformers modules and settings, where the options do not override them."""
    model = open_model(options.model)
    modules = SentenceTransformerFolder(options.model, locate(options.model))
    settings = modules.text_settings()
    own_length = min(settings.max_seq_length or model.manifest.max_length, model.manifest.length_limit)
    model = replace(model, manifest=replace(model.manifest, windows=None).with_length(options.max_length or own_length))
    prompt = _choose_prompt(settings, options)
    limit_length(model.tokenizer, model.manifest.max_length, pair=False)
    if settings.do_lower_case:
        own = [model.tokenizer.normalizer] if model.tokenizer.normalizer is not None else []
        model.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    prompt_tokens = _count_prompt_tokens(model.tokenizer, prompt, model.manifest.max_length)
    network = (
        PooledEncoder(model, options.pooling)
        if options.pooling
        else SentenceEncoder(model, modules.pipeline(model.config.spec.hidden_size), prompt_tokens)
    )
    return Embedder(model, network.to(choose_device(options.device)), prompt)


@contextmanager
def open_texts(embedder: Embedder, options: EmbedOptions) -> Iterator[tuple[Table, list[int], Iterator[TextRow]]]:
    """Yield DATA's table, its text columns and its rows, after checking that the tokenizer covers the first rows."""
    model = embedder.model
    reading = DataOptions(text=options.text, no_header=options.no_header, encoding=options.encoding)
    with open_rows(options.data, reading, _input_schema(model.manifest, options)) as (table, text_columns, rows):
        limit_length(model.tokenizer, model.manifest.max_length, pair=len(text_columns) == 2)
        head = list(islice(rows, SAMPLE_ROWS))
        check_readable(model, table.source, sample_words([row.text for row in head]), flag="")
        yield table, text_columns, chain(head, rows)


def gather_vectors(embedder: Embedder, table: Table, rows: Iterator[TextRow]) -> np.ndarray:
    """Return the vectors of all rows [rows, dimensions]."""
    none = np.empty((0, embedder.network.dimensions), np.float32)
    return np.concatenate([none, *(vectors for _, vectors in _embed_chunks(embedder, table, rows))], dtype=np.float32)


def write_vectors(
    embedder: Embedder, table: Table, text_columns: list[int], rows: Iterator[TextRow], out: Path, options: EmbedOptions
) -> int:
    """Embed the rows a chunk at a time, write them with their other columns, and return how many there were."""
    vectors_only = out.suffix.lower() == ".npy"
    others = OtherColumns(table, text_columns, taken=() if vectors_only else (EMBEDDING,))
    sidecar = _choose_sidecar(out, others, options) if vectors_only else None
    files = [(WRITERS[out.suffix.lower()], out), *([(rows_writer, sidecar)] if sidecar else [])]
    count = 0
    with ExitStack() as stack:
        # All files are complete and closed before the first is renamed.
        partials = [(writer, stack.enter_context(atomic(path))) for writer, path in files]
        writes = [stack.enter_context(writer(path, others, embedder.network.dimensions)) for writer, path in partials]
        for chunk, vectors in _embed_chunks(embedder, table, rows):
            for write in writes:
                write(chunk, vectors)
            count += len(chunk)
    also = f", and the other columns to {sidecar}" if sidecar else ""
    log.info(f"Wrote {format_count(count, 'vector')} to {out}{also}")
    return count


def _embed_chunks(
    embedder: Embedder, table: Table, rows: Iterator[TextRow]
) -> Iterator[tuple[list[TextRow], np.ndarray]]:
    """Yield chunks of rows with their vectors, and log the progress and the rows that were truncated."""
    count, truncated, last_logged = 0, 0, time.monotonic()
    for chunk in in_chunks(rows):
        vectors, too_long = embedder.embed(chunk)
        yield chunk, vectors
        count, truncated = count + len(chunk), truncated + too_long
        if time.monotonic() - last_logged >= SECONDS_BETWEEN_LINES:
            last_logged = time.monotonic()
            log.info(f"Embedded {format_count(count, 'row')} so far")
    report_cut(table.source, truncated, count, embedder.model.manifest.max_length)


def _choose_prompt(settings: TextSettings, options: EmbedOptions) -> str:
    if options.prompt is not None:
        return options.prompt
    name = options.prompt_name or settings.default_prompt_name
    if name is None:
        if names := [name for name, prompt in settings.prompts.items() if prompt]:
            log.info(f"{options.model} has no default prompt. --prompt-name chooses one of: {', '.join(names)}.")
        return ""
    if name not in settings.prompts:
        known = f"Give --prompt-name one of {', '.join(settings.prompts)}, or give" if settings.prompts else "Give"
        raise InputError(f"{options.model} has no prompt named {name}. {known} the text as --prompt.")
    return settings.prompts[name] or ""


def _count_prompt_tokens(tokenizer: Tokenizer, prompt: str, max_length: int) -> int:
    """Count the tokens before a row's own text, as sentence-transformers does: with [CLS], if there is a prompt."""
    if not prompt:
        return 0
    with locate_rows(lambda _: "The prompt"):
        ids = tokenize(tokenizer, [(prompt,)]).ids
    if len(ids) >= max_length:
        raise InputError(f"The prompt leaves no room for text in {max_length} tokens. Raise --max-length.")
    last = tokenizer.get_added_tokens_decoder().get(int(ids[-1]))
    return len(ids) - bool(last and last.special)


def _input_schema(manifest: Manifest, options: EmbedOptions) -> Schema:
    """Use the model's columns only as a default: without its head, it takes one text as well as a pair."""
    given = as_list(options.text)
    in_words = TASKS[manifest.task] is LabelKind.TAGS and len(given) < 2
    return Schema(None if given else manifest.columns, manifest.task if in_words else DEFAULT_TASK)


def _choose_sidecar(out: Path, others: OtherColumns, options: EmbedOptions) -> Path | None:
    """Return the CSV file for the columns that a .npy file cannot hold, if there are any."""
    path = out.with_suffix(".rows.csv")
    if others.names:
        check_free(path, f"--out {out} puts the other columns in {path}, which", options)
        return path
    if path.exists():
        log.warning(f"{path} is left as it is, and does not describe these rows: they have no other columns.")
    return None
