"""What a compression reads: the model, the files, the recipe and the options that follow from it."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.choices import Location, Method
from bertsmith.compression.recipe.file import read_recipe
from bertsmith.compression.recipe.schema import Recipe
from bertsmith.data.examples import Text, without_labels
from bertsmith.data.schema.opening import Schema
from bertsmith.data.splits import fingerprint
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import DataFiles, Datasets, with_length
from bertsmith.flags import flag_name
from bertsmith.inference.manifest import Manifest
from bertsmith.model.io.embedder import open_for_task
from bertsmith.model.io.folder import Model
from bertsmith.onnx_export.export import check_size
from bertsmith.options import BuildOptions, CompressOptions
from bertsmith.registry import TaskName
from bertsmith.report.terminal import only_errors
from bertsmith.training.device import choose_device

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompressionInputs:
    files: DataFiles
    recipe: Recipe | None
    unlabelled: list[Text]

    @staticmethod
    def read(files: DataFiles, options: CompressOptions | BuildOptions, known: Schema) -> "CompressionInputs":
        files = files.with_unlabelled(options, known)
        texts = list(files.unlabelled)
        return CompressionInputs(files, read_recipe(Path(options.recipe)) if options.recipe else None, texts)

    def fingerprints(self) -> dict[str, Any]:
        recipe = asdict(self.recipe) if self.recipe else {}
        if not recipe.get("student"):  # a run that 0.1.0 began has its fingerprint without this key
            recipe.pop("student", None)
        return self.files.fingerprints() | {
            "recipe": fingerprint([recipe]) if recipe else None,
        }


def recipes_options(given: dict[str, Any]) -> dict[str, Any]:
    """Return the training options that --recipe sets, as far as `given` leaves them open."""
    if not isinstance(path := given.get("recipe"), Location):
        return {}
    with only_errors():  # it is read again with the other inputs
        options = dict(read_recipe(Path(path)).training)
    on_cpu = choose_device(str(given.get("device", "auto"))).type == "cpu"
    if options.get("precision") == "fp16" and "precision" not in given and on_cpu:
        log.warning(f"{path} asks for fp16, which needs a GPU. On this CPU, training is in fp32.")
        del options["precision"]
    return options


def as_started(options: CompressOptions, started_by: str) -> CompressOptions:
    """Keep an unfinished run of 0.1.0 to the one method that its checkpoints can be of."""
    return replace(options, method="prune") if started_by == "0.1.0" else options


def choose_method(options: CompressOptions, recipe: Recipe | None, manifest: Manifest) -> Method:
    """Settle what --method auto stands for, as far as the task and the other options do. Refuse what cannot be."""
    method, student = options.method, recipe and recipe.student
    if recipe:
        method = "prune" if not student else "cascade" if student.deferred else "student"
        if student and student.queries_only:
            if not manifest.embedding or student.deferred:
                raise InputError("The recipe's queries_only is for an embedding model, without deferred. Leave it out.")
            method = "auto"
        if options.method not in ("auto", method):
            raise InputError(f"The recipe is for --method {method}, not {options.method}. Leave out one of the two.")
        if student and replace(recipe, layers=None, vocab_size=None) != recipe:
            raise InputError("A recipe with a student takes neither layers nor vocab_size. Leave them out.")
    of_encoders = ["student", "teacher", "vocab_size", *["distill"] * (method != "cascade")]
    obstacles = [
        f"{flag_name(name)} is about an encoder. Leave it out, or" for name in of_encoders if getattr(options, name)
    ]
    if options.steps == 0:
        obstacles.append("it needs steps of training. Allow some, or")
    if manifest.takes_pairs and not manifest.embedding:
        obstacles.append("it has no attention with which to compare the two texts of a pair. For pairs,")
    if len(manifest.labels) < 2 and manifest.make_task().has_classes:
        obstacles.append("the model has only one output to be sure of. For such a model,")
    if obstacles and method in ("student", "cascade"):
        raise InputError(f"--method {method} trains a student, and {obstacles[0]} use --method prune.")
    return "prune" if obstacles else method


def open_original(location: Location, task: TaskName | None) -> Model:
    model = open_for_task(location, task)
    model.classifier()  # refuses a model with no trained head
    check_size(model, int8=False)
    return model


def read_inputs(model: Model, options: CompressOptions) -> CompressionInputs:
    files = DataFiles.read(options, model.manifest.schema, labelled="others")
    return CompressionInputs.read(files, options, replace(model.manifest.schema, columns=files.data.columns))


def check_drop_needs_no_labels(options: CompressOptions, method: Method) -> None:
    """Refuse a target that only labels can show. Without them, a cascade is held to its agreement with the original."""
    if options.targets_max_drop and (options.max_drop is not None or method == "prune"):
        raise InputError(
            f"{options.data} has no labels to measure a drop with. Give --label or --eval, or use --speedup."
        )


def tokenize_inputs(
    model: Model, inputs: CompressionInputs, options: CompressOptions, started_by: str
) -> tuple[Model, CompressionInputs, Datasets]:
    """Check the files against the model, choose the validation rows, and tokenize."""
    files = inputs.files
    data, manifest = files.data, model.manifest
    model = replace(model, manifest=replace(manifest, columns=manifest.columns or data.columns))
    method = choose_method(options, inputs.recipe, model.manifest)
    if data.labels is None and not files.evaluations and not manifest.make_task().unlabelled_losses:
        check_drop_needs_no_labels(options, method)
    if (
        not options.targets_max_drop
        and options.label is None
        and data.labels
        and not manifest.make_task().matches(data)
    ):
        files = replace(files, data=without_labels(data, "It holds none of the model's classes."))
    files.report_repeats()
    model = with_length(model, options.max_length)
    files.warn_if_trained_on(model)
    datasets = Datasets.encode(
        files, model, options.layout, files.earlier_split(model, options.seed, started_by) or options.seed
    )
    if datasets.split.unseen is False and method != "prune":
        log.warning(
            f"{model.name} was trained on the rows of {options.data}, so their labels cannot measure it. A student is "
            "held to its agreement with it instead. For scores, give --eval or --test with rows that it has not seen."
        )
        datasets = replace(datasets, evaluations={"held out": replace(datasets.validation, targets=None)})
    elif not datasets.split.unseen:
        log.warning(
            f"{model.name} may have been trained on the rows of {options.data}, which would hide what is lost. "
            "Give --eval with rows that it has not seen."
        )
    return model, replace(inputs, files=files), datasets
