"""Opens a model for a task that needs no training: any encoder gives vectors."""

from collections.abc import Mapping
from dataclasses import replace

from tokenizers import normalizers
from torch import Tensor

from bertsmith.choices import Location, Pooling
from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.inference.hub import locate
from bertsmith.inference.manifest import MANIFEST, Manifest
from bertsmith.inference.ranking import as_ranker
from bertsmith.model.io.folder import Model, open_model
from bertsmith.model.io.sentence_transformers import SentenceTransformerFolder, read_layer_weights
from bertsmith.model.spec import Activation
from bertsmith.registry import DEFAULT_TASK, VECTOR_TASK, TaskName, gives_vectors, ranks
from bertsmith.tasks.embedding.settings import EmbeddingSettings, Layer, LayerActivation

PROJECTION = "heads.rg.projection"  # among a pretrained model's heads
# A Dense module can only name a class. GELU's two forms are within 0.0005 of each other.
POOLER_ACTIVATIONS: dict[Activation, LayerActivation] = {
    "tanh": "Tanh",
    "relu": "ReLU",
    "gelu": "GELU",
    "gelu_tanh": "GELU",
}


def open_for_task(location: Location, task: TaskName | None = None, pooling: Pooling | None = None) -> Model:
    """Open a model with its own head, or as an embedder if that is asked for or implied."""
    return choose_head(open_model(location), location, task, pooling)


def choose_head(model: Model, location: Location, task: TaskName | None, pooling: Pooling | None) -> Model:
    """Make an embedder of the model at `location` if `task` or `pooling` asks for one.

    A model without a head implies it, if sentence-transformers or bertsmith's pretraining wrote it.
    """
    if ranks(task) and not pooling:
        return replace(model, manifest=as_ranker(model.manifest, model.name))
    if not pooling and (model.manifest.embedding or (model.has_head and not gives_vectors(task))):
        return model
    modules = SentenceTransformerFolder(location, folder := locate(location))
    if not (pooling or gives_vectors(task) or modules.is_embedder or (folder / MANIFEST).exists()):
        return model
    stored = model.manifest.embedding
    settings = stored or modules.text_settings(model.config.spec.hidden_size)
    if pooling:
        settings, weights = _with_pooling(model, settings, pooling)
    else:
        settings = modules.with_modules(settings)
        weights = read_layer_weights(location, folder, settings, model.config.spec.hidden_size, modules.layer_paths)
    if settings.lower_case and not stored:
        own = [model.tokenizer.normalizer] if model.tokenizer.normalizer is not None else []
        model.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    old = model.manifest
    manifest = Manifest(
        task=VECTOR_TASK,
        labels=[],
        max_length=min(modules.max_length or old.max_length, old.length_limit),
        length_limit=old.length_limit,
        fixed_vectors=old.fixed_vectors,
        embedding=settings,
    )
    limit_length(model.tokenizer, manifest.max_length, pair=False)
    encoder = (model if stored else model.plain()).for_task(DEFAULT_TASK, [], keep_head=False)
    return replace(encoder, weights={**encoder.weights, **weights}, manifest=manifest)


def _with_pooling(
    model: Model, settings: EmbeddingSettings, pooling: Pooling
) -> tuple[EmbeddingSettings, Mapping[str, Tensor]]:
    """Replace the pooling and the layers as --pooling says. Also return the layers' weights."""
    spec, trained = model.config.spec, {**model.weights, **model.heads}
    settings = replace(settings, modes=("mean" if pooling == "mean" else "cls",), include_prompt=True)
    if pooling != "projection":
        return replace(settings, layers=(), dimensions=spec.hidden_size), {}
    names = {
        f"head.{index}.linear.{kind}": f"{module}.{kind}"
        for index, module in enumerate(("pooler", PROJECTION))
        for kind in ("weight", "bias")
    }
    if not trained.keys() >= set(names.values()) or trained[f"{PROJECTION}.weight"].shape[1:] != (spec.hidden_size,):
        raise InputError(
            f"{model.name} has no trained projection. Use --pooling mean or first, or pretrain it with rg."
        )
    width = len(trained[f"{PROJECTION}.weight"])
    layers = Layer("Dense", spec.hidden_size, POOLER_ACTIVATIONS[spec.pooler_activation]), Layer("Dense", width, "Tanh")
    return replace(settings, layers=layers, dimensions=width), {new: trained[old] for new, old in names.items()}
