"""Fine-tuning an embedder, from the files to a trained model: `read_files`, `prepare`, `finetune`."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from bertsmith.choices import Location
from bertsmith.data.coverage import check_readable
from bertsmith.data.repeats import TrainedTexts
from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.finetuning.embedder.examples import Examples, SearchTokenizer
from bertsmith.finetuning.embedder.files import SearchFiles
from bertsmith.finetuning.embedder.findings import find
from bertsmith.finetuning.embedder.job import Scorer, Validation, embedder_job
from bertsmith.finetuning.start import default_lr, unfreeze, with_dropout
from bertsmith.finetuning.start_model import choose_model
from bertsmith.flags import as_list
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.embedder import open_for_task
from bertsmith.model.io.folder import Model
from bertsmith.options import BuildOptions, FinetuneOptions
from bertsmith.registry import VECTOR_TASK
from bertsmith.report.scores.search import SearchFindings, embedder_page
from bertsmith.results import FinetuneResult
from bertsmith.retrieval.collection import Collection, ScoredPairs, SearchData, Triplets
from bertsmith.retrieval.evaluation import uses_cosine
from bertsmith.retrieval.splits import JUDGED_NEGATIVES, query_hashes, sample_corpus, split_by_query, texts_by_side
from bertsmith.runs.cards import write_with_card
from bertsmith.runs.folder import REPORT_FILE, RunFolder
from bertsmith.tasks.embedding.settings import Layer
from bertsmith.training.device import choose_device, choose_dtype
from bertsmith.training.loop import train
from bertsmith.training.metrics_log import read_metrics
from bertsmith.training.updates import TrainingSetup

log = logging.getLogger(__name__)

OptionsT = TypeVar("OptionsT", bound=FinetuneOptions)

OTHER_DOCUMENTS = 1000  # in a validation corpus, beside the judged ones
LR_FACTOR = 0.6  # of a classifier's: 5e-5 at MiniLM's width, and at BERT's near sentence-transformers' usual 2e-5
MIN_STEPS, ENOUGH_STEPS, MAX_EPOCHS = 100, 1000, 10


@dataclass(frozen=True)
class SearchSets:
    """The training, validation and test sets for one model."""

    tokenizer: SearchTokenizer
    training: Examples
    evaluations: dict[str, SearchData]  # with sampled corpora
    validation_ids: np.ndarray  # the tokens of the first of them
    corpus_sample: tuple[int, int] | None
    test: SearchData | None
    widths: list[int]
    cosine: bool

    @property
    def validation(self) -> SearchData:
        return next(iter(self.evaluations.values()))


@dataclass(frozen=True)
class TunedEmbedder:
    model: Model
    result: FinetuneResult
    findings: SearchFindings
    base: Location | None

    def write(self, run: RunFolder[Any]) -> FinetuneResult:
        """Save the model, its card and the report in the run's folder."""
        write_with_card(run, self.model, self.result, self.base)
        run.document(REPORT_FILE, lambda: embedder_page(self.result, read_metrics(run.path), self.findings))
        return self.result


def open_start(location: Location, max_length: int | None) -> Model:
    """Open any encoder as an embedder. One that is trained by the cosine gets vectors of length 1."""
    model = open_for_task(location, VECTOR_TASK).plain()
    settings = model.manifest.embedding
    assert settings
    if uses_cosine(settings.similarity, model.name) and [each.kind for each in settings.layers[-1:]] != ["Normalize"]:
        settings = replace(settings, layers=(*settings.layers, Layer("Normalize")))
    manifest = replace(model.manifest.with_length(max_length), embedding=settings)
    limit_length(model.tokenizer, manifest.max_length, pair=False)
    return replace(model, manifest=manifest)


def read_files(options: OptionsT) -> tuple[SearchFiles, OptionsT]:
    """Read DATA, --eval and --test, and fill in --model if it was not given."""
    files = SearchFiles.read(options)
    return files, replace(options, model=options.model or choose_model(files.data.source, files.sample_words()))


def prepare(files: SearchFiles, options: FinetuneOptions) -> tuple[Model, SearchSets]:
    """Open the start model, hold out queries, and tokenize. Whatever is to be refused is refused here."""
    assert options.model
    model = open_start(options.model, options.max_length)
    settings, trained = model.manifest.embedding, model.manifest.trained_texts
    assert settings
    if options.freeze > (layers := len(model.config.spec.heads)) - 1:
        raise InputError(f"--freeze {options.freeze} leaves nothing to train: {model.name} has {layers} layers.")
    if options.unlabelled and not isinstance(options, BuildOptions):
        raise InputError("--unlabelled does not apply to fine-tuning an embedding model. Leave it out.")
    widths = _nested_widths(options, settings.dimensions)
    check_readable(model.name, model.tokenizer, files.data.source, files.sample_words())
    files.report_overlap(trained)

    training, whole = split(files, options.seed, trained)
    evaluations = {name: _for_validation(data) for name, data in whole.items()}
    first, validation = next(iter(whole.values())), next(iter(evaluations.values()))
    sample = None
    if type(first) is Collection and isinstance(validation, Collection) and validation.corpus.size < first.corpus.size:
        sample = validation.corpus.size, first.corpus.size

    tokenizer = SearchTokenizer(model)
    examples = Examples.of(training, tokenizer, options.negatives, options.seed)
    examples.check_batch_size(options.batch_size)
    sides = zip(texts_by_side(validation), (True, False), strict=True)
    ids = np.concatenate([tokenizer(texts, query).tokens.ids for texts, query in sides if texts])
    log.info(f"Task: {VECTOR_TASK} of {len(examples.pairs):,} pairs, from {model.name}")
    seen = (trained or TrainedTexts()).add(query_hashes(training))
    cosine = uses_cosine(settings.similarity, model.name)
    sets = SearchSets(tokenizer, examples, evaluations, ids, sample, files.test, widths, cosine)
    return replace(model, manifest=replace(model.manifest, trained_texts=seen)), sets


def split(files: SearchFiles, seed: int, trained: TrainedTexts | None) -> tuple[SearchData, dict[str, SearchData]]:
    """Return what to train on, and what to evaluate on: the --eval files, or else queries that are held out."""
    if files.evaluations:
        return files.data, files.evaluations
    training, held_out = split_by_query(files.data, seed, trained)
    hashes, unit = query_hashes(held_out), "pairs" if isinstance(held_out, ScoredPairs) else "queries"
    log.info(f"Holding out {len(hashes):,} of {len(query_hashes(files.data)):,} {unit} to evaluate on")
    if isinstance(held_out, ScoredPairs) and not np.ptp(held_out.scores):
        raise InputError(f"{held_out.source} has too few pairs to hold out any that differ. Add some, or give --eval.")
    if trained and trained.estimate(hashes):
        log.warning(f"The start model was trained on these {unit}, so the scores will be too high. Give --eval.")
    return training, {"held out": held_out}


def _for_validation(data: SearchData) -> SearchData:
    if isinstance(data, Triplets):  # they are scored without a search
        return sample_corpus(data, 0, 0)
    return sample_corpus(data, OTHER_DOCUMENTS, 0, most_negatives=JUDGED_NEGATIVES)


def _nested_widths(options: FinetuneOptions, dimensions: int) -> list[int]:
    """Return the widths of --matryoshka, the largest first, and without the full one."""
    given = [part.strip() for each in as_list(options.matryoshka) for part in each.split(",")]
    if not all(each.isdecimal() and len(each) < 10 and 0 < int(each) <= dimensions for each in given):
        raise InputError(
            f"--matryoshka {','.join(given):.80}: give numbers of dimensions from 1 to the model's {dimensions}, "
            "with commas between them."
        )
    return sorted(set(map(int, given)) - {dimensions}, reverse=True)


def build_network(model: Model, options: FinetuneOptions) -> Classifier:
    """Build the network to train, on the chosen device."""
    start = model.classifier()
    network = start.with_spec(with_dropout(start.spec, options.dropout)).assign(start.state_dict())
    unfreeze(network)
    if model.manifest.fixed_vectors:
        network.encoder.embeddings.words.requires_grad_(False)
    if options.freeze:
        network.encoder.embeddings.requires_grad_(False)
        network.encoder.layers[: options.freeze].requires_grad_(False)
    return network.to(choose_device(options.device))


def default_epochs(steps_per_epoch: int) -> int:
    """Choose the number of epochs: three, but fewer of large data, and more of so little that few steps are taken."""
    usual = min(3, math.ceil(ENOUGH_STEPS / steps_per_epoch))
    return min(MAX_EPOCHS, max(usual, math.ceil(MIN_STEPS / steps_per_epoch)))


def finetune(model: Model, sets: SearchSets, options: FinetuneOptions, run: RunFolder[Any]) -> TunedEmbedder:
    """Mine negatives, train all weights, and keep those that score best, which may be the start's."""
    network = build_network(model, options)
    scorer = Scorer(network, sets.tokenizer, run.world, sets.cosine, sets.widths)
    validation = Validation(scorer, sets.validation, sets.validation_ids)
    job = embedder_job(scorer, sets.training, validation, options)
    lr = options.lr or LR_FACTOR * default_lr(network.spec.hidden_size, options.exchange, random_head=False)
    setup = TrainingSetup(job, options, run.world, options.seed)
    outcome = train(setup, run.path, peak_lr=lr, epochs=lambda _: default_epochs(job.steps_per_epoch))

    dtype = choose_dtype(options.precision, network.device, network.spec.hidden_size)
    run.note(task=VECTOR_TASK, lr=lr, steps=outcome.steps, device=str(network.device))
    run.note(max_length=model.manifest.max_length, precision=str(dtype).removeprefix("torch."))
    run.note(exchange=outcome.exchange, overlap=outcome.overlap, processes=run.world.size)
    best, start_metrics = validation.best_and_start()
    by_file = {
        name: (best if data is sets.validation else scorer.evaluate(data)).metrics
        for name, data in sets.evaluations.items()
    }
    test = (sets.test, scorer.evaluate(sets.test)) if sets.test else None
    result = FinetuneResult(
        **outcome.figures(),
        processes=run.world.size,
        metrics=best.metrics,
        metrics_by_file=by_file if len(by_file) > 1 else None,
        test_metrics=test[1].metrics if test else None,
        start_metrics=start_metrics,
        corpus_sample=sets.corpus_sample,
    )
    tuned = model.holding(network)
    # BERT's pooler is of no use here, but sentence-transformers would report it as missing.
    tuned = replace(tuned, weights={**model.weights, **tuned.weights})
    findings = find((sets.validation, best), test, quoting=options.report_examples)
    return TunedEmbedder(tuned, result, findings, options.model)
