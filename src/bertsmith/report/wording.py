"""What the page, the model card and prediction files say of each task."""

from dataclasses import dataclass

from bertsmith.options import TaskName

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
    answers: str = "answers"  # what has a score
    worst: str = ""  # which mistakes a page quotes


ENCODER = Wording(
    title="Text encoder",
    purpose="It has no head for a task: fine-tune it, or take its vectors.",
    pipeline="feature-extraction",
)
WORDINGS: dict[TaskName, Wording] = {
    "classification": Wording(
        title="Text classifier",
        purpose="It gives each {text} one of its labels.",
        headings=("label", "score"),
        worst="Those of which the model was surest. Often it is the label that is wrong.",
    ),
    "regression": Wording(
        title="Text regressor",
        purpose="It gives each {text} a number.",
        pipeline_keywords='truncation=True, function_to_apply="none"',
        headings=("value",),
        worst="The largest errors.",
    ),
    "multilabel": Wording(
        title="Multi-label text classifier",
        purpose="It gives each {text} any number of its labels.",
        pipeline_keywords="truncation=True, top_k=None",
        headings=("labels", "scores"),
        answers="labels",
        worst="Those of which the model was surest.",
    ),
    "tagging": Wording(
        title="Entity tagger",
        purpose="It finds entities in a sentence.",
        pipeline="token-classification",
        pipeline_keywords='aggregation_strategy="first"',
        headings=("entities",),
        answers="entities",
        worst="The sentences with the most; entities that are right are not listed.",
    ),
}
