"""Checks that a corpus suits its objectives and its tokenizer."""

import logging

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from bertsmith.errors import InputError
from bertsmith.pretraining.corpus.parts import CorpusSplit
from bertsmith.pretraining.corpus.passages import ExampleFormat, Passages
from bertsmith.pretraining.objectives.mix import ObjectiveMix, format_of

log = logging.getLogger(__name__)

MAX_DIGITS = 0.9
MIN_USABLE, WARN_BELOW_USABLE = 0.1, 0.8  # of a corpus's tokens


def check_formats(passages: Passages, mix: ObjectiveMix) -> None:
    """Refuse a split that cannot supply the examples of some objective."""
    for form, name in _formats(mix).items():
        passages.check(form, name)


def _formats(mix: ObjectiveMix) -> dict[ExampleFormat, str]:
    """Map each example format of training and evaluation to the objectives that need it."""
    return {
        format_of(tasks): " with ".join([name for name in tasks if format_of([name]) != ExampleFormat()] or tasks[:1])
        for tasks in [*([name] for name in mix.weights), *mix.fullest_steps()]
    }


def check_words(corpus: CorpusSplit, tokenizer: Tokenizer) -> None:
    """Warn if a corpus of codes is about to be read as text."""
    if isinstance(tokenizer.model, WordLevel):
        return
    counts, pieces = corpus.store.counts, tokenizer.get_vocab()
    digits = sum(counts[index] for piece, index in pieces.items() if piece[-1:].isdecimal())
    if digits > MAX_DIGITS * counts.sum():
        log.warning(
            f"{corpus.name} is nearly all digits, which are read as text. If they stand for words, add --codes."
        )


def check_usable(passages: Passages, mix: ObjectiveMix) -> None:
    """Refuse objectives that can use too little of the corpus, and warn if they skip much of it."""
    corpus = passages.part
    if "tgs" in mix.weights and passages.windows.lengths.max() < 3:
        raise InputError(f"tgs needs three tokens in a row, and {corpus.name} gives no such row. Leave tgs out.")
    form, name = max(_formats(mix).items(), key=lambda each: sum(each[0].around))
    share = passages.usable_share(form)
    problem = f"{name} can use only documents of {sum(form.around)} or more sentences, {share:.0%} of {corpus.name}."
    if share < MIN_USABLE:
        raise InputError(f"{problem} See that --documents and --sentences fit it, or choose other objectives.")
    if share < WARN_BELOW_USABLE:
        log.warning(f"{problem} Its steps see no other text.")
