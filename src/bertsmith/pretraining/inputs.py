"""Reads and checks the inputs of `pretrain`: its corpora and the model to start from."""

import logging
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.choices import Location
from bertsmith.data.coverage import check_readable, sample_words
from bertsmith.data.formats.table import format_count
from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.flags import as_list, flag_name
from bertsmith.inference.files import lies_in
from bertsmith.model.io.folder import Model, open_model
from bertsmith.options import PretrainOptions
from bertsmith.pretraining import start
from bertsmith.pretraining.corpus.corpus import Corpus, hash_file
from bertsmith.pretraining.corpus.parts import CorpusSplit, drop_duplicates, split_corpus
from bertsmith.pretraining.corpus.passages import Passages
from bertsmith.pretraining.corpus.store_writer import open_store
from bertsmith.pretraining.objectives.batches import ExampleSampler
from bertsmith.pretraining.objectives.edits import Masking
from bertsmith.pretraining.objectives.mix import ObjectiveMix
from bertsmith.pretraining.objectives.registry import OBJECTIVES
from bertsmith.pretraining.objectives.suitability import check_formats, check_usable, check_words
from bertsmith.pretraining.vocab.tokenizer import load_tokenizer, train_tokenizer
from bertsmith.pretraining.vocab.vocabulary import Vocabulary
from bertsmith.pretraining.vocab.words import read_lexicon
from bertsmith.report.terminal import only_errors
from bertsmith.runs.record import model_fingerprint

log = logging.getLogger(__name__)

CORPUS_SENTENCES = 10_000
MAX_LENGTH = 8192
WORD_SOURCES = ("tokenizer", "vocab", "vectors")


@dataclass(frozen=True)
class PretrainingInputs:
    """The corpora of a run, listed and hashed but not yet tokenized."""

    corpus: Corpus
    evaluations: dict[str, Corpus]
    test: Corpus | None
    words: dict[str, str]  # fingerprints of what a new model's words come from

    @staticmethod
    def read(options: PretrainOptions) -> "PretrainingInputs":
        _check_options(options)
        _check_outputs_are_outside(options)

        def corpus(location: Location) -> Corpus:
            return Corpus.of([location], options, codes=options.codes)

        evaluations = {location: corpus(location) for location in as_list(options.eval)}
        test = corpus(options.test) if options.test else None
        held = {file.path.resolve() for each in (*evaluations.values(), test) if each for file in each.files}
        return PretrainingInputs(
            Corpus.of(as_list(options.corpus), options, codes=options.codes, without=held),
            evaluations,
            test,
            {name: _fingerprint(location) for name in WORD_SOURCES if (location := getattr(options, name))},
        )

    def fingerprints(self) -> dict[str, Any]:
        return {
            "corpus": self.corpus.fingerprint,
            "eval": [each.fingerprint for each in self.evaluations.values()],
            "test": self.test and self.test.fingerprint,
            **{name: self.words.get(name) for name in WORD_SOURCES},
        }


@dataclass(frozen=True)
class PretrainingSetup:
    """The start model, the objectives, and a sampler of examples for each split."""

    model: Model
    mix: ObjectiveMix
    length: int
    training: ExampleSampler
    validations: dict[str, ExampleSampler]
    test: ExampleSampler

    @property
    def unigram_entropy(self) -> float:
        counts = self.training.passages.part.store.counts
        shares = counts[counts > 0] / counts.sum()
        return float(-(shares * np.log(shares)).sum())


def prepare(inputs: PretrainingInputs, options: PretrainOptions) -> PretrainingSetup:
    """Open or create the model, tokenize the corpora, and hold out validation and test documents."""
    mix = ObjectiveMix.of(options)
    model, length = _start_model(inputs.corpus, options)
    vocabulary = Vocabulary.of(model.tokenizer, model.tokenizer_config, str(options.tokenizer or model.name))
    masking = Masking(options.mask_share, options.mask_unit, options.max_predictions)

    def tokenize(corpus: Corpus) -> CorpusSplit:
        return CorpusSplit.whole(corpus.name, open_store(corpus, model.tokenizer, options.store))

    corpus = tokenize(inputs.corpus)
    # A token that only held-out text has gets the highest idf.
    idf = np.where(corpus.store.counts > 0, corpus.store.idf, np.log(len(corpus.begins)))

    def sampler(part: CorpusSplit) -> ExampleSampler:
        passages = Passages(part, vocabulary, length)
        check_formats(passages, mix)
        return ExampleSampler(passages, vocabulary, masking, idf)

    check_words(corpus, model.tokenizer)
    check_usable(sampler(corpus).passages, mix)
    names = ["validation"] * (not inputs.evaluations) + ["test"] * (not inputs.test)
    validations = {name: tokenize(each) for name, each in inputs.evaluations.items()}
    tests = [tokenize(inputs.test)] if inputs.test else []
    corpus = drop_duplicates(corpus, [*validations.values(), *tests])
    training, *held = split_corpus(corpus, [f"the {name} part of {corpus.name}" for name in names], options.seed)
    for name, part in zip(["training", *names], [training, *held], strict=True):
        log.info(f"For {name}: {format_count(len(part.begins), 'document')}, {format_count(part.tokens, 'token')}")
    validations, test = validations or {"held out": held[0]}, (tests or held)[-1]
    return PretrainingSetup(
        model,
        mix,
        length,
        sampler(training),
        {name: sampler(each) for name, each in validations.items()},
        sampler(test),
    )


def sample_corpus(corpus: Corpus) -> list[str]:
    """Draw words from the start of a corpus, which may be too large to read for this."""
    with only_errors():  # it is read again, whole
        sentences = ((text,) for document in corpus.documents() for _, text in document.sentences)
        return sample_words(list(islice(sentences, CORPUS_SENTENCES)))


def _check_options(options: PretrainOptions) -> None:
    given = [name for name in (*WORD_SOURCES, "vocab_size") if getattr(options, name) is not None]
    if given and not options.size:
        raise InputError(f"{flag_name(given[0])} is for a new model, since one that exists has its words. Add --size.")
    lexical = options.vocab or options.vectors or options.codes
    if (options.tokenizer and lexical) or (options.vocab_size and (options.tokenizer or lexical)):
        raise InputError(
            "The words come from --tokenizer, from --vocab, --vectors and --codes, or from a tokenizer of "
            "--vocab-size that is trained. Choose one of these."
        )
    if options.vectors_index is not None and not options.vectors:
        raise InputError("--vectors-index chooses among the matrices of --vectors. Give that too.")
    if options.train_vectors and options.size and not options.vectors:
        raise InputError("--train-vectors has no vectors to train. Give --vectors, or leave it out.")
    if options.code_offset and not (options.codes and options.size):
        raise InputError("--code-offset is for a new model with --codes. Add --codes and --size, or leave it out.")
    if options.codes and (
        spelled_out := [name for name in ObjectiveMix.of(options).weights if OBJECTIVES[name].spelling]
    ):
        raise InputError(f"{spelled_out[0]} learns from the letters of words, and --codes has none. Leave it out.")
    if options.size and (options.max_length or 0) > MAX_LENGTH:
        raise InputError(
            f"--max-length {options.max_length} is more than a new model can have. Give at most {MAX_LENGTH}."
        )


def _check_outputs_are_outside(options: PretrainOptions) -> None:
    """Refuse --out or --store inside a corpus folder, where the next run would read them as text."""
    for folder in [*as_list(options.corpus), *as_list(options.eval), *as_list(options.test or ())]:
        for name in ("out", "store"):
            output = getattr(options, name)
            if output and Path(folder).is_dir() and lies_in(output, folder):
                raise InputError(f"{flag_name(name)} {output} lies in the corpus {folder}. Choose a folder outside it.")


def _fingerprint(location: Location) -> str:
    return hash_file(Path(location)) if Path(location).is_file() else model_fingerprint(location)


def _start_model(corpus: Corpus, options: PretrainOptions) -> tuple[Model, int]:
    """Open or create the start model. Return it and the length of its examples."""
    if not options.size:
        assert options.model
        model = start.strip_head(open_model(options.model))
        check_readable(model.name, model.tokenizer, corpus.name, sample_corpus(corpus))
        manifest = model.manifest
        # A model of coded notes or other fixed vectors goes on at the length that it had.
        usual = (
            manifest.max_length if manifest.fixed_vectors or options.codes else min(start.LENGTH, manifest.length_limit)
        )
        length = manifest.with_length(options.max_length or usual).max_length
        fixed = manifest.fixed_vectors
        model = replace(model, manifest=replace(manifest, max_length=max(manifest.max_length, length)))
    else:
        length, vectors = options.max_length or start.LENGTH, None
        if options.vocab or options.vectors or options.codes:
            lexicon = read_lexicon(options)
            tokenizer, settings, vectors = lexicon.tokenizer, lexicon.tokenizer_config, lexicon.vectors
        elif options.tokenizer:
            tokenizer, settings = load_tokenizer(options.tokenizer)
        else:
            vocab_size = options.vocab_size or start.ARCHITECTURES[options.size].vocab_size
            tokenizer, settings = train_tokenizer(corpus, vocab_size, options.store)
        model = start.new_model(options.size, tokenizer, settings, vectors, length, options.seed)
        fixed = vectors is not None
    limit_length(model.tokenizer, model.manifest.max_length, pair=False)
    return replace(model, manifest=replace(model.manifest, fixed_vectors=fixed and not options.train_vectors)), length
