"""From a labelled file to a small, fast, measured BERT-family model.

Each verb of the command is a function here, with the flags as keywords. These names are the whole public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertsmith.as_found import as_found as _as_found
from bertsmith.errors import InputError
from bertsmith.profile_results import ProfileResult
from bertsmith.results import (
    BuildResult,
    CheckResult,
    CompressResult,
    EmbedResult,
    EntitiesPrediction,
    Entity,
    EvaluateResult,
    ExportResult,
    FinetuneResult,
    LabelsPrediction,
    Measurement,
    Prediction,
    PretrainResult,
    ValuePrediction,
)

if TYPE_CHECKING:
    from bertsmith.commands.build import build
    from bertsmith.commands.check import check
    from bertsmith.commands.compress import compress
    from bertsmith.commands.embed import embed
    from bertsmith.commands.evaluate import evaluate
    from bertsmith.commands.export import export
    from bertsmith.commands.finetune import finetune
    from bertsmith.commands.load import load
    from bertsmith.commands.predict import predict
    from bertsmith.commands.pretrain import pretrain
    from bertsmith.commands.profile import profile
    from bertsmith.distributed.hook import GradientExchange
    from bertsmith.pretraining.joint import TextEncoder

__version__ = "0.1.0"
__all__ = [
    "BuildResult",
    "CheckResult",
    "CompressResult",
    "EmbedResult",
    "EntitiesPrediction",
    "Entity",
    "EvaluateResult",
    "ExportResult",
    "FinetuneResult",
    "GradientExchange",
    "InputError",
    "LabelsPrediction",
    "Measurement",
    "Prediction",
    "PretrainResult",
    "ProfileResult",
    "TextEncoder",
    "ValuePrediction",
    "build",
    "check",
    "compress",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "load",
    "predict",
    "pretrain",
    "profile",
]
_CLASSES = {"GradientExchange": "distributed.hook", "TextEncoder": "pretraining.joint"}
_WITH_ANY_TOKENIZERS = ("evaluate", "load", "predict", "GradientExchange")


def __getattr__(name: str) -> Any:
    # On first use, because most verbs import torch and `predict` must not.
    if name in __all__:
        module = _CLASSES.get(name, f"commands.{name}")
        with _as_found():
            if name not in _WITH_ANY_TOKENIZERS:
                import_module("bertsmith.data.tokenizer_versions").require_version_0(name)
            return getattr(import_module(f"bertsmith.{module}"), name)
    raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
