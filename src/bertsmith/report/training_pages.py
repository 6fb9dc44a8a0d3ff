"""report.html of `finetune` and `pretrain`. They hold no timings, so the same run gives the same file."""

from bertsmith.report import quantities
from bertsmith.report.pages import fill
from bertsmith.report.quantities import Log
from bertsmith.report.scores.findings import Findings
from bertsmith.report.scores.sections import score_sections
from bertsmith.report.wording import NO_BETTER_THAN_CONSTANT
from bertsmith.results import FinetuneResult, PretrainResult


def finetune_page(result: FinetuneResult, log: Log, findings: Findings | None) -> str:
    return fill(
        "training.html",
        kind="Fine-tuning",
        failure=NO_BETTER_THAN_CONSTANT,
        result=result,
        quantities=quantities,
        plot=tuning_plot(result, log),
        sections=score_sections(findings),
    )


def pretrain_page(result: PretrainResult, log: Log) -> str:
    from bertsmith.report.curves import curves_plot  # matplotlib is slow to import

    plot = curves_plot(log, list(result.metrics), "held-out loss", kept=result.best_step) if log else None
    return fill("pretrain.html", kind="Pretraining", result=result, quantities=quantities, plot=plot, sections="")


def tuning_plot(result: FinetuneResult, log: Log) -> str | None:
    from bertsmith.report.curves import curves_plot

    metric = next(iter(result.metrics))
    return curves_plot(log, [metric], metric, kept=result.best_step) if log else None
