"""A whole `build` by pruning on Banking77, timed in plain onnxruntime beside stock transformers."""

from pathlib import Path

from benchmarks import peers
from benchmarks.common import MINILM, bertsmith, data, read, spread, table

FLAGS = "--method prune --speedup 4.4"


def run(scratch: Path) -> str:
    out, files = scratch / "model", (data("banking77/train.csv"), "--test", data("banking77/test.csv"))
    built = bertsmith("build", *files, "--out", out, *FLAGS.split())
    texts = [row["text"].strip() for row in read("banking77/test.csv")]
    runners = [peers.stock_from_hub(MINILM), peers.plain_onnxruntime(out)]  # a random head is as fast as a trained one
    stock, pruned = peers.race(runners, texts, peers.sorted_batches(texts, MINILM)[2::4])

    def cells(side: str) -> list[str]:
        measured = built.result[side]
        accuracy, megabytes = measured["test_metrics"]["accuracy"], measured["bytes"] / 1e6
        return [f"{accuracy:.2%}", f"{megabytes:.1f}", f"{measured['latency_ms']:.2f}"]

    whole_run = f"{built.seconds:.0f} s, {built.peak_bytes / 1e9:.1f} GB"
    return table(
        ["", "Test accuracy", "model.onnx, MB", "Latency, ms", "Ratio to transformers", "Whole run"],
        [
            ["Fine-tuned, fp32", *cells("before"), "", ""],
            [f"`{FLAGS}`", *cells("after"), spread(stock / pruned), whole_run],
        ],
    )
