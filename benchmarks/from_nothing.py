"""A tiny model from random weights."""

from pathlib import Path

from benchmarks.common import Run, bertsmith, data, table, verdict


def tiny(out: Path, *flags: object) -> Run:
    corpus = data("sotu"), data("wikitext-2-raw")
    return bertsmith("pretrain", *corpus, "--size", "tiny", "--out", out, "--store", out.parent / "stores", *flags)


def run(scratch: Path) -> str:
    result = tiny(scratch / "model", "--tokens", "20M").result
    losses, entropy = [result[key]["mlm_loss"] for key in ("metrics", "test_metrics")], result["unigram_entropy"]
    cells = [f"{result['tokens']:,}", *(f"{each:.2f}" for each in (entropy, *losses, entropy - losses[1]))]
    return table(
        ["Tokens", "Unigram entropy", "Validation loss", "Test loss", "Below the entropy", "Target"],
        [[*cells, verdict("0.5", entropy - losses[1] >= 0.5)]],
    )
