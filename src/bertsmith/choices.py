"""The values that options can take. They stand apart from their implementations, so that --help imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
EXCHANGE_NAMES = "allreduce, fp16, bf16, ps, powersgd, topk, topk-global, mstopk, randomk, signsgd, local, sparseloco"
OBJECTIVE_NAMES = "mlm, sbo, tf, tf_idf, wlen, cap, tc, tgs, nsp, psp, sd, so, sc, rg, fs"

Location = str | Path
if TYPE_CHECKING:
    Source = Location | Any  # callers may give rows in memory, which have a name by the time that options are made
else:
    Source = Location
Column = str | int
Schedule = Literal["linear", "cosine", "constant", "exponential", "wsd"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Distill = Literal["none", "logits", "hidden", "full", "layerwise"]
Method = Literal["auto", "student", "cascade", "prune"]
Backend = Literal["onnx", "torch"]
Size = Literal["tiny", "mini", "small", "medium", "base", "notes"]
TaskSchedule = Literal["sum", "incremental", "alternating", "continual"]
Tracker = Literal["tensorboard", "comet", "mlflow"]
Processor = Literal["any", "vnni"]
Pooling = Literal["mean", "first", "projection"]
LayoutName = Literal[
    "cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte",
    "ag-news", "ag-news-pair", "dbpedia", "sogou", "yelp", "imdb", "yahoo", "trec",
]  # fmt: skip
