"""What reports, cards and prediction files say of a classifier."""

from bertsmith.report.wording import Wording

WORDING = Wording(
    title="Text classifier",
    purpose="It gives each {text} one of its labels.",
    headings=("label", "score"),
    worst="Those of which the model was surest. Often it is the label that is wrong.",
)
