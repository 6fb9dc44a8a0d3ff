"""The sections of a page that tell where a model is right and wrong."""

from bertsmith.report.pages import render
from bertsmith.report.scores import breakdown
from bertsmith.report.scores.findings import Choices, Findings, Values

LONGEST_QUOTE = 600  # characters


def score_sections(findings: Findings | None, before: Findings | None = None) -> str:
    """Render the findings as HTML. `before` holds the original's, on the same rows."""
    if findings is None:
        return ""
    from bertsmith.report.scores.plots import (
        calibration_plot,
        precision_plot,
        values_plot,
    )  # matplotlib is slow to import

    models = ({"before": before.answers} if before else {}) | {"after": findings.answers}
    choices = {name: each for name, each in models.items() if isinstance(each, Choices)}
    values = {name: each for name, each in models.items() if isinstance(each, Values)}
    plot = values_plot(values) if values else calibration_plot(choices) if len(choices["after"].scores) else None
    return render(
        "scores.html",
        findings=findings,
        wording=findings.wording,
        has_values=bool(values),
        answers=findings.answers,
        before=before and before.answers,
        plot=plot,
        precision_plot=precision_plot(choices, findings.abstention) if plot and not values else None,
        breakdown=breakdown,
        longest=LONGEST_QUOTE,
    )
