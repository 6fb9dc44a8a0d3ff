"""`compress` on a published tagger for CoNLL-2003, beside stock transformers."""

from pathlib import Path

import numpy as np
import transformers

from benchmarks import peers
from benchmarks.common import bertsmith, data, spread, table, verdict
from benchmarks.tagging import MODEL
from benchmarks.task_sets import conll

FLAGS = "--speedup 4.8 --minutes 28"
EVERY = 6  # of the length-sorted batches, those that are timed


def run(scratch: Path) -> str:
    done = bertsmith("compress", MODEL, data("conll2003/eng.train"), "--out", scratch, *FLAGS.split())
    f1 = bertsmith("evaluate", scratch, data("conll2003/eng.testb")).result["metrics"]["f1"]
    texts = [" ".join(words) for words, _ in conll(data("conll2003/eng.testb"))]
    model = transformers.AutoModelForTokenClassification.from_pretrained(MODEL)
    runners = [peers.stock(model, transformers.AutoTokenizer.from_pretrained(MODEL)), peers.plain_onnxruntime(scratch)]
    stock, ours = peers.race(runners, texts, peers.sorted_batches(texts, MODEL)[EVERY // 2 :: EVERY])
    met = np.median(stock / ours) >= 5 and f1 >= 0.895 and done.seconds <= 30 * 60
    cells = [f"`{FLAGS}`", f"{100 * f1:.2f}", spread(stock / ours)]
    cells += [f"{done.result['after']['bytes'] / 1e6:.1f}", f"{done.seconds / 60:.1f}"]
    return table(
        ["", "F1", "Ratio to transformers", "model.onnx, MB", "Minutes taken", "Target"],
        [[*cells, verdict("5 times at 89.5, in 30 minutes", met)]],
    )
