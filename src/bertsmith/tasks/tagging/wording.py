"""What reports, cards and prediction files say of a tagger."""

from bertsmith.report.wording import Wording

WORDING = Wording(
    title="Entity tagger",
    purpose="It finds entities in a sentence.",
    pipeline="token-classification",
    pipeline_keywords='aggregation_strategy="first"',
    headings=("entities",),
    examples="sentences",
    answers="entities",
    label="entity type",
    long_texts="read in windows",
    worst="The sentences with the most; entities that are right are not listed.",
)
