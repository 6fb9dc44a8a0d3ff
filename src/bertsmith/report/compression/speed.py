"""Puts every model of a compression on one scale of speed: texts a second, from text to answer."""

from dataclasses import dataclass

from bertsmith.report.compression import text
from bertsmith.results import CompressResult


@dataclass(frozen=True)
class Point:
    name: str
    per_second: float
    score: float  # on the evaluation rows
    steps: int | None = None  # a candidate's, and likewise:
    accepted: bool | None = None


@dataclass(frozen=True)
class Tradeoff:
    """Score against speed, for the plot and its table."""

    original: Point
    candidates: list[Point]
    cascade: list[Point]  # by the deferred share, which is each one's name
    baseline: Point | None
    shipped: Point
    tokenizing_ms: float | None  # for one text; None if only graphs were timed


def tradeoff(result: CompressResult) -> Tradeoff:
    """Place the models. Candidates were timed as graphs, so each gets the shipped model's time outside its graph."""
    before, after, linear = result.before, result.after, result.baseline
    old, new, tokenizing = before.examples_per_second, after.examples_per_second, None
    if before.texts_per_second and after.texts_per_second:
        old, new = before.texts_per_second, after.texts_per_second
        tokenizing = max(0, 1 / new - 1 / after.examples_per_second)  # on several cores it can hide behind the graph

    def per_second(speedup: float) -> float:
        return 1 / (1 / (speedup * before.examples_per_second) + (tokenizing or 0))

    original_score, shipped_score = text.end_scores(result)
    curve = sorted(result.cascade_curve, key=lambda each: each.deferred)
    return Tradeoff(
        original=Point("original (teacher)", old, original_score),
        candidates=[Point(c.name, per_second(c.speedup), c.score, c.steps, c.accepted) for c in result.candidates],
        cascade=[Point(text.percent(each.deferred), per_second(each.speedup), each.score) for each in curve],
        baseline=Point("TF-IDF baseline", linear.texts_per_second, linear.score) if linear else None,
        shipped=Point("shipped model", new, shipped_score),
        tokenizing_ms=None if tokenizing is None else 1000 * tokenizing,
    )
