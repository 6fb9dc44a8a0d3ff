"""What reports, cards and prediction files say of a reranker."""

from bertsmith.report.wording import Wording

WORDING = Wording(
    title="Reranker",
    purpose="It scores how well each passage answers a query, so that the best can be put first.",
    pipeline="text-ranking",
    headings=("value",),
    examples="queries",
    worst="Queries with an irrelevant passage first, by how far it is ahead of the first relevant one.",
)
