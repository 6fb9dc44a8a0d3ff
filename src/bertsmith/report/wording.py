"""The words that the page, the model card and prediction files use for a task. Each task's folder has its own."""

from dataclasses import dataclass

NOT_MEASURED = "No accuracy was measured, since no row has a label. To measure it, give --test a labelled file."
CROSS_VALIDATED = "The eval scores are cross-validated. The model was then trained on every row."
NO_BETTER_THAN_CONSTANT = (
    "Failed: the model is no better than giving every row the same answer. "
    "Check the text and label columns, add rows of the rare classes, or train for longer."
)


@dataclass(frozen=True, kw_only=True)
class Wording:
    title: str
    purpose: str  # {text} stands for a text or a pair
    pipeline: str = "text-classification"  # the task's name on the Hub and in transformers
    pipeline_keywords: str = "truncation=True"
    headings: tuple[str, ...] = ()  # of a table of predictions
    examples: str = "rows"
    answers: str = "answers"  # what has a score
    label: str = "class"
    long_texts: str = "cut"  # what happens to a text over the length limit
    confusions: str = ""  # what counts as one, where that is not obvious
    worst: str = ""  # which mistakes a page quotes


ENCODER = Wording(
    title="Text encoder",
    purpose="It has no head for a task: fine-tune it, or take its vectors.",
    pipeline="feature-extraction",
)
