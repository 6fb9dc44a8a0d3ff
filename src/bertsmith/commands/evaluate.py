"""bertsmith evaluate"""

from bertsmith.commands.load import load_parts
from bertsmith.commands.verb import verb
from bertsmith.data.examples import read_examples
from bertsmith.options import EvaluateOptions
from bertsmith.results import EvaluateResult
from bertsmith.runtime.predictor import run, spreading
from bertsmith.runtime.session import Session


@verb(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateResult:
    model = load_parts(options.model, options.backend, options.device, options.max_length, bulk=True)
    task, examples = model.manifest.its_task(options.layout), read_examples(options.data, options, model.manifest.known)
    data = task.encode(model.tokenizer, examples)
    with spreading(model.network) as spread:
        metrics = task.metrics(run(model.network, data.tokens, task.decide, spread), data)
    backend = "onnx" if isinstance(model.network, Session) else "torch"
    return EvaluateResult(examples=len(examples.texts), metrics=metrics, backend=backend)
