"""bertsmith embed"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, normalizers

from bertsmith.api.verb import verb
from bertsmith.data.batching import in_chunks
from bertsmith.data.coverage import SAMPLE_ROWS, sample_words
from bertsmith.data.examples import TextRow, Words, open_rows
from bertsmith.data.formats.files import source_name
from bertsmith.data.formats.table import counted
from bertsmith.data.schema.opening import Schema
from bertsmith.data.schema.other_columns import OtherColumns
from bertsmith.data.tokens import limit_length, naming_rows, report_cut, tokenize, tokenize_counting_cuts
from bertsmith.errors import InputError
from bertsmith.finetuning.start_model import check_readable
from bertsmith.inference.files import atomic
from bertsmith.inference.hub import locate
from bertsmith.inference.manifest import Manifest
from bertsmith.inference.predictor import run
from bertsmith.inference.vector_files import EMBEDDING, WRITERS, rows_writer
from bertsmith.inference.writers import check_free, checked_out
from bertsmith.model.io.folder import open_model
from bertsmith.model.io.sentence_transformers import SentenceTransformerFolder, TextSettings
from bertsmith.options import DataOptions, EmbedOptions, listed
from bertsmith.pretraining.pooling import Pooled, SentenceEncoder
from bertsmith.report.terminal import SECONDS_BETWEEN_LINES
from bertsmith.results import EmbedResult
from bertsmith.training.device import choose_device

log = logging.getLogger(__name__)


@verb(EmbedOptions)
def embed(options: EmbedOptions) -> EmbedResult:
    out = checked_out(options.out, options, WRITERS)
    model = open_model(options.model)
    modules = SentenceTransformerFolder(options.model, locate(options.model))
    settings, source = modules.text_settings(), source_name(options.data)
    own_length = min(settings.max_seq_length or model.manifest.max_length, model.manifest.length_limit)
    manifest, prompt = model.manifest.with_length(options.max_length or own_length), _prompt(settings, options)
    limit_length(model.tokenizer, manifest.max_length, pair=False)
    if settings.do_lower_case:
        own = [model.tokenizer.normalizer] if model.tokenizer.normalizer is not None else []
        model.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    prompt_tokens = _prompt_tokens(model.tokenizer, prompt, manifest.max_length)
    network = (
        Pooled(model, options.pooling)
        if options.pooling
        else SentenceEncoder(model, modules.pipeline(model.config.spec.hidden_size), prompt_tokens)
    ).to(choose_device(options.device))
    reading = DataOptions(text=options.text, no_header=options.no_header, encoding=options.encoding)
    count, cut, shown = 0, 0, time.monotonic()
    with ExitStack() as stack:
        table, text, rows = stack.enter_context(open_rows(options.data, reading, _known(manifest, options)))
        limit_length(model.tokenizer, manifest.max_length, pair=len(text) == 2)
        head = list(islice(rows, SAMPLE_ROWS))
        check_readable(model, source, sample_words([row.text for row in head]), flag="")
        bare = out.suffix.lower() == ".npy"
        others = OtherColumns(table, text, taken=() if bare else (EMBEDDING,))
        beside = _rows_file(out, others, options) if bare else None
        files = [(WRITERS[out.suffix.lower()], out), *([(rows_writer, beside)] if beside else [])]
        # All files are complete and closed before the first is renamed.
        partials = [(writer, stack.enter_context(atomic(path))) for writer, path in files]
        writes = [stack.enter_context(writer(path, others, network.dimensions)) for writer, path in partials]
        for chunk, vectors, too_long in _embedded(network, model.tokenizer, prompt, chain(head, rows)):
            for write in writes:
                write(chunk, vectors)
            count, cut = count + len(chunk), cut + too_long
            if time.monotonic() - shown >= SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                log.info(f"Embedded {counted(count, 'row')} so far")
    report_cut(source, cut, count, manifest.max_length)
    log.info(f"Wrote {counted(count, 'vector')} to {out}" + (f", and the other columns to {beside}" if beside else ""))
    return EmbedResult(examples=count, dimensions=network.dimensions, pooling=network.pooling)


def _prompt(settings: TextSettings, options: EmbedOptions) -> str:
    if options.prompt is not None:
        return options.prompt
    name = options.prompt_name or settings.default_prompt_name
    if name is None:
        if named := [name for name, prompt in settings.prompts.items() if prompt]:
            log.info(f"{options.model} has no default prompt. --prompt-name chooses one of: {', '.join(named)}.")
        return ""
    if name not in settings.prompts:
        known = f"Give --prompt-name one of {', '.join(settings.prompts)}, or give" if settings.prompts else "Give"
        raise InputError(f"{options.model} has no prompt named {name}. {known} the text as --prompt.")
    return settings.prompts[name] or ""


def _prompt_tokens(tokenizer: Tokenizer, prompt: str, max_length: int) -> int:
    """Counts the tokens before a row's own text, as sentence-transformers does: with [CLS], if there is a prompt."""
    if not prompt:
        return 0
    with naming_rows(lambda _: "The prompt"):
        ids = tokenize(tokenizer, [(prompt,)]).ids
    if len(ids) >= max_length:
        raise InputError(f"The prompt leaves no room for text in {max_length} tokens. Raise --max-length.")
    last = tokenizer.get_added_tokens_decoder().get(int(ids[-1]))
    return len(ids) - bool(last and last.special)


def _known(manifest: Manifest, options: EmbedOptions) -> Schema:
    """The model's columns are only a default: without its head, it takes one text as well as a pair."""
    given = listed(options.text)
    in_words = manifest.task == "tagging" and len(given) < 2
    return Schema(None if given else manifest.columns, "tagging" if in_words else "classification")


def _rows_file(out: Path, others: OtherColumns, options: EmbedOptions) -> Path | None:
    path = out.with_suffix(".rows.csv")
    if others.names:
        check_free(path, f"--out {out} puts the other columns in {path}, which", options)
        return path
    if path.exists():
        log.warning(f"{path} is left as it is, and does not describe these rows: they have no other columns.")
    return None


def _embedded(
    network: Pooled | SentenceEncoder, tokenizer: Tokenizer, prompt: str, rows: Iterator[TextRow]
) -> Iterator[tuple[list[TextRow], np.ndarray, int]]:
    """Each chunk with its vectors, and how many of its rows were cut."""

    def of(chunk: list[TextRow]) -> tuple[list[TextRow], np.ndarray, int]:
        texts = [(" ".join(row.text),) if isinstance(row.text, Words) else row.text for row in chunk]
        texts = [(prompt + first, *second) for first, *second in texts]
        with naming_rows(lambda index: chunk[index].place):
            tokens, cut = tokenize_counting_cuts(tokenizer, texts)
        vectors = run(network, tokens)
        if not (finite := np.isfinite(vectors).all(1)).all():
            raise InputError(
                f"{chunk[finite.argmin()].place}: the model's vector is not finite. Train the model again."
            )
        return chunk, vectors, cut

    return map(of, in_chunks(rows))
