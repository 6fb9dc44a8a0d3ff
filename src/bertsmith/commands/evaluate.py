"""bertsmith evaluate"""

from bertsmith.commands.load import load_parts
from bertsmith.commands.verb import verb
from bertsmith.data.examples import read_examples
from bertsmith.data.labels import label_ids
from bertsmith.data.tokens import tokenize
from bertsmith.options import EvaluateOptions
from bertsmith.results import EvaluateResult
from bertsmith.runtime.predictor import all_logits
from bertsmith.runtime.session import Session
from bertsmith.scoring.classification import metrics


@verb(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateResult:
    model = load_parts(options.model, options.backend, options.device, options.max_length)
    examples = read_examples(options.data, options, model.manifest.columns)
    targets = label_ids(examples, model.manifest.labels)
    logits = all_logits(model.network, tokenize(model.tokenizer, examples.texts, examples.source))
    backend = "onnx" if isinstance(model.network, Session) else "torch"
    return EvaluateResult(examples=len(targets), metrics=metrics(logits, targets), backend=backend)
