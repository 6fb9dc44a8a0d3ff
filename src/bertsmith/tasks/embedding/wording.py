"""What reports and cards say of an embedder."""

from bertsmith.report.wording import Wording

WORDING = Wording(
    title="Text embedder",
    purpose="It gives each {text} a vector.",
    pipeline="sentence-similarity",
    examples="queries",
)
