"""Unlabelled texts that no student trains on, which make up for too few validation rows.

They show where a student differs from its teacher, and how many rows a cascade defers.
"""

import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bertsmith.compression.benchmark import OnnxModel
from bertsmith.data.batching import take_within
from bertsmith.data.examples import Text
from bertsmith.data.repeats import text_hashes
from bertsmith.data.tokens import Tokens
from bertsmith.inference.predictor import make_batch_map, run

if TYPE_CHECKING:
    from bertsmith.compression.setup import CompressionSetup

log = logging.getLogger(__name__)

ENOUGH_ROWS = 300  # so many validation rows need no help, and fewer texts give none
SHARE, MOST_ROWS, MOST_TOKENS = 0.2, 1500, 200_000
STANDARD_ERRORS, LEAST_SHIFT = 3, 0.1  # in the validation rows' mean rank among the texts, from 0 to 1


@dataclass(frozen=True)
class HeldOutTexts:
    texts: list[Text]
    tokens: Tokens
    teacher_logits: np.ndarray  # calibrated
    other_rows: np.ndarray  # of the teacher's texts: those to train on


def hold_out_texts(setup: "CompressionSetup", teacher: OnnxModel, scale: float, seed: int) -> HeldOutTexts | None:
    """Choose the texts, if they are needed, and if there are enough of the validation rows' kind."""
    inputs, texts, files = setup.teachers[0], setup.unlabelled, setup.files
    task, validation, tokens = inputs.datasets.task, inputs.datasets.validation, inputs.texts.tokens
    if not (texts and task.expected_losses) or validation.targets is None or len(validation.tokens) >= ENOUGH_ROWS:
        return None
    hashes, start = text_hashes(texts), len(tokens) - len(texts)
    distinct, firsts = np.unique(hashes, return_index=True)
    known = text_hashes([*files.data.texts, *files.out_of_scope])
    new = np.random.default_rng(seed).permutation(firsts[~np.isin(distinct, known)])
    chosen = take_within(new[: min(MOST_ROWS, int(SHARE * len(new)))], tokens.lengths[start:], MOST_TOKENS, min_rows=0)
    if len(chosen) < ENOUGH_ROWS:
        return None

    log.info(f"Holding out {len(chosen):,} unlabelled texts, to compare a student with its teacher on")
    with make_batch_map(teacher.session) as batch_map:
        logits = run(teacher.session, held := tokens.take(start + chosen), batch_map=batch_map)
    if not are_alike(teacher.logits, logits):
        log.warning("The model's scores on them are unlike those on the validation rows, so those alone decide.")
        return None
    others = np.delete(np.arange(len(tokens)), start + np.flatnonzero(np.isin(hashes, hashes[chosen])))
    return HeldOutTexts([texts[row] for row in chosen], held, logits * scale, others)


def are_alike(validation_logits: np.ndarray, logits: np.ndarray) -> bool:
    """Tell whether a model is about as sure of both sets of rows, by Mann and Whitney's test on its margins."""
    few, many = (np.ptp(np.sort(each)[:, -2:], axis=1) for each in (validation_logits, logits))
    shift = abs(float(np.mean(few[:, None] > many)) - 0.5)
    return shift <= max(LEAST_SHIFT, STANDARD_ERRORS * math.sqrt((1 / len(few) + 1 / len(many)) / 12))
