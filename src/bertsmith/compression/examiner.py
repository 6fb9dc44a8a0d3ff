"""Measuring candidates as ONNX graphs, beside the original's fp32 export."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bertsmith.compression.timing import throughputs
from bertsmith.data.tokens import Tokens
from bertsmith.model.classifier import Classifier
from bertsmith.model.export import write_onnx
from bertsmith.model.onnx_graph import build_graph
from bertsmith.options import Processor
from bertsmith.runtime.hub import ONNX_FILE
from bertsmith.runtime.predictor import run
from bertsmith.runtime.session import Session

SAMPLE_ROWS = 16


@dataclass(frozen=True)
class Export:
    """An ONNX file, as reloaded."""

    session: Session
    bytes: int
    logits: np.ndarray  # on the evaluation rows


@dataclass(frozen=True)
class Texts:
    """As one model's tokenizer reads them."""

    training: Tokens
    evaluation: Tokens

    def export(
        self, network: Classifier, *, int8: bool, processor: Processor = "any", folder: Path | None = None
    ) -> Export:
        """Without a `folder`, the file is gone afterwards."""
        rows = np.random.default_rng(0).permutation(len(self.training))[:SAMPLE_ROWS]
        with TemporaryDirectory() as scratch:
            path = Path(folder or scratch, ONNX_FILE)
            write_onnx(network, path, self.training.take(rows), int8=int8, processor=processor)
            session, size = Session(path), path.stat().st_size
        return Export(session, size, run(session, self.evaluation))


@dataclass(frozen=True)
class Examiner:
    before: Export
    originals: Texts
    students: Texts
    processor: Processor

    def export(self, network: Classifier, *, int8: bool) -> Export:
        return self.students.export(network, int8=int8, processor=self.processor)

    def throughputs(self, session: Session) -> list[float]:
        return throughputs([self.before.session, session], [self.originals.training, self.students.training])

    def speedup(self, network: Classifier) -> float:
        """In int8, and quickly: the graph is not checked."""
        before, after = self.throughputs(Session(build_graph(network, int8=True, processor=self.processor)))
        return after / before
