"""What reports, cards and prediction files say of a multi-label classifier."""

from bertsmith.report.wording import Wording

WORDING = Wording(
    title="Multi-label text classifier",
    purpose="It gives each {text} any number of its labels.",
    pipeline_keywords="truncation=True, top_k=None",
    headings=("labels", "scores"),
    answers="labels",
    confusions="A label that a row missed, with one that the same row got wrongly.",
    worst="Those of which the model was surest.",
)
