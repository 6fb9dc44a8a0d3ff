"""Whether a corpus has what its objectives and its tokenizer need."""

import logging

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from bertsmith.errors import InputError
from bertsmith.pretraining.corpus.parts import Part
from bertsmith.pretraining.corpus.passages import Layout, Passages
from bertsmith.pretraining.objectives.mix import Mix, layout_of

log = logging.getLogger(__name__)

MOST_DIGITS = 0.9
LEAST_USABLE, USUALLY_USABLE = 0.1, 0.8  # of a corpus's tokens


def check_layouts(passages: Passages, mix: Mix) -> None:
    for layout, name in _layouts(mix).items():
        passages.check(layout, name)


def _layouts(mix: Mix) -> dict[Layout, str]:
    """Those of training and of scoring, each with the objectives that ask for it."""
    return {
        layout_of(tasks): " with ".join([name for name in tasks if layout_of([name]) != Layout()] or tasks[:1])
        for tasks in [*([name] for name in mix.weights), *mix.fullest_steps()]
    }


def check_words(corpus: Part, tokenizer: Tokenizer) -> None:
    if isinstance(tokenizer.model, WordLevel):
        return
    counts, pieces = corpus.store.counts, tokenizer.get_vocab()
    digits = sum(counts[index] for piece, index in pieces.items() if piece[-1:].isdecimal())
    if digits > MOST_DIGITS * counts.sum():
        log.warning(
            f"{corpus.name} is nearly all digits, which are read as text. If they stand for words, add --codes."
        )


def check_usable(passages: Passages, mix: Mix) -> None:
    corpus = passages.part
    if "tgs" in mix.weights and passages.windows.lengths.max() < 3:
        raise InputError(f"tgs needs three tokens in a row, and {corpus.name} gives no such row. Leave tgs out.")
    layout, name = max(_layouts(mix).items(), key=lambda each: sum(each[0].around))
    share = passages.usable_share(layout)
    problem = f"{name} can use only documents of {sum(layout.around)} or more sentences, {share:.0%} of {corpus.name}."
    if share < LEAST_USABLE:
        raise InputError(f"{problem} See that --documents and --sentences fit it, or choose other objectives.")
    if share < USUALLY_USABLE:
        log.warning(f"{problem} Its steps see no other text.")
