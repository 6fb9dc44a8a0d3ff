"""report.html of `finetune` and `pretrain`. They hold no timings, so the same run gives the same file."""

from bertsmith.report import quantities
from bertsmith.report.pages import render
from bertsmith.report.quantities import Log
from bertsmith.report.scores.findings import Findings
from bertsmith.report.scores.sections import score_sections
from bertsmith.report.wording import CROSS_VALIDATED, NO_BETTER_THAN_CONSTANT, NOT_MEASURED
from bertsmith.results import FinetuneResult, PretrainResult


def finetune_page(result: FinetuneResult, log: Log, findings: Findings | None) -> str:
    """Render the page of `finetune`. `findings` are of the test rows, if they have labels."""
    return render(
        "training.html",
        kind="Fine-tuning",
        failure=NO_BETTER_THAN_CONSTANT,
        not_measured=NOT_MEASURED,
        cross_validated=CROSS_VALIDATED,
        result=result,
        findings=findings,
        quantities=quantities,
        plot=finetuning_plot(result, log),
        sections=score_sections(findings),
    )


def pretrain_page(result: PretrainResult, log: Log) -> str:
    from bertsmith.report.curves import curves_plot  # matplotlib is slow to import

    plot = curves_plot(log, list(result.metrics), "held-out loss", kept=result.best_step) if log else None
    return render(
        "pretrain.html", kind="Pretraining", result=result, findings=None, quantities=quantities, plot=plot, sections=""
    )


def finetuning_plot(result: FinetuneResult, log: Log) -> str | None:
    """Plot fine-tuning's losses and its main metric."""
    from bertsmith.report.curves import curves_plot

    metric = next(iter(result.metrics), "")
    logged = [metric] if any(metric in line for line in log) else []  # contrastive tuning has only a loss
    return curves_plot(log, logged, metric, kept=result.best_step) if log else None
