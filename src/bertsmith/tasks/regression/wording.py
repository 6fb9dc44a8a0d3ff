"""What reports, cards and prediction files say of a regressor."""

from bertsmith.report.wording import Wording

WORDING = Wording(
    title="Text regressor",
    purpose="It gives each {text} a number.",
    pipeline_keywords='truncation=True, function_to_apply="none"',
    headings=("value",),
    worst="The largest errors.",
)
