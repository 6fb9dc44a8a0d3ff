"""Puts into words how an embedder's compression was scored, and what became of its query side."""

from bertsmith.results import CompressResult, Metrics

INDEX = "index_"


def title(metric: str) -> str:
    return f"{metric.removeprefix(INDEX)} in the original's index" if metric.startswith(INDEX) else metric


def both_views(metrics: Metrics) -> list[str]:
    """Name the main metric on a model's own vectors and against the original's index, the deciding one first."""
    return list(metrics)[:2]


def how_scored(result: CompressResult) -> list[str]:
    if not (search := result.search):
        return []
    rows = f"{search.queries:,} held-out queries among {search.documents:,} documents"
    measure = (
        f"There were no judgments to use, so the model was chosen by agreement: how well {rows} find the original's "
        "nearest neighbours, as an nDCG@10."
        if search.measure == "agreement"
        else f"The model was chosen by nDCG@10, on {rows}."
    )
    space = f"Its vectors are in the original's space, at a mean cosine of {search.cosine:.3f} from the original's."
    return [measure, space]


def query_side(result: CompressResult) -> list[str]:
    """Say what answers queries, and what that costs."""
    if not result.search:
        return []
    if not (side := result.search.query_side):
        meant = "It is meant for queries against the original's index, and was trained on texts as short as those."
        return [meant] if result.drop_metric.startswith(INDEX) else []
    kept = f"keeps {side.kept:.1%} of the original's nDCG@10"
    if result.search.measure == "agreement":
        kept = f"has an agreement of {side.kept:.1%}"
    if not side.shipped:
        why = f"and needs {side.needed:.1%}" if side.needed else "and may lose more than --max-drop allows"
        return [
            f"A student for queries {kept}, {why}, so the encoder answers them too. "
            "--method student ships it all the same."
        ]
    assert side.per_second and side.original_per_second
    return [
        f"Queries go through a student, {side.per_second / side.original_per_second:.1f}x as fast as the original, "
        f"which {kept}. It answers embed(texts, query=True), and the prompt name query."
    ]
