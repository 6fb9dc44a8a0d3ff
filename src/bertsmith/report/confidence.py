"""Puts a model's calibration and its threshold into words, for the terminal, the page and the card."""

from bertsmith.results import Abstention, EvaluateResult, Scores

CONFIDENCE = 0.9  # of the bound on the precision


def describe_confidence(scores: Scores | EvaluateResult) -> list[str]:
    """Say how far the scores can be trusted, and when the model abstains. The test rows speak where there are any."""
    error, metrics, rows = scores.calibration_error, scores.metrics, "these rows"
    if isinstance(scores, Scores):
        rows = "the evaluation rows"
        if scores.test_metrics:
            error, metrics, rows = scores.test_calibration_error, scores.test_metrics, "the test rows"
    lines = [] if error is None else [f"The scores' calibration error on {rows} is {100 * error:.1f} points."]
    if not (abstention := scores.abstention):
        return lines
    lines.append(f"It abstains below a score of {abstention.min_score:.3f}.")
    if "coverage" in metrics:
        precision = f", with a precision of {metrics['precision']:.1%}" * bool(metrics["coverage"])
        lines[-1] += f" It answers {metrics['coverage']:.1%} of {rows}{precision}."
    return lines if abstention.shown else [*lines, missed_precision(abstention)]


def missed_precision(abstention: Abstention) -> str:
    """Say why --min-precision is not shown, and what would help."""
    start = f"--min-precision {abstention.min_precision:g} cannot be shown"
    if abstention.precision_bound is None:
        return f"{start} without labelled rows that the model was not trained on. Give some as --eval."
    others = f" and {abstention.out_of_scope_rows:,} out of scope" * bool(abstention.out_of_scope_rows)
    return (
        f"{start} on {abstention.rows:,} evaluation rows{others}. The threshold is where they show the most: "
        f"{abstention.precision_bound:.1%}, with {CONFIDENCE:.0%} confidence. Give --eval more rows, or ask for less."
    )
