"""From a labelled file to a small, fast, measured BERT-family model.

Each verb of the command is a function here, with the flags as keywords. These names are the whole public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertsmith.errors import InputError
from bertsmith.global_state import preserve_global_state as _preserve_global_state
from bertsmith.results import (
    Abstention,
    AuditResult,
    BuildResult,
    CheckResult,
    CompressResult,
    EmbedResult,
    EntitiesPrediction,
    Entity,
    EvaluateResult,
    ExportResult,
    FinetuneResult,
    LabelScore,
    LabelsPrediction,
    Measurement,
    Prediction,
    Predictions,
    PretrainResult,
    ProfileResult,
    TopLabelsPrediction,
    TopPrediction,
    ValuePrediction,
)

if TYPE_CHECKING:
    from bertsmith.api.audit import audit
    from bertsmith.api.build import build
    from bertsmith.api.check import check
    from bertsmith.api.compress import compress
    from bertsmith.api.embed import embed
    from bertsmith.api.evaluate import evaluate
    from bertsmith.api.export import export
    from bertsmith.api.finetune import finetune
    from bertsmith.api.load import load
    from bertsmith.api.predict import predict
    from bertsmith.api.pretrain import pretrain
    from bertsmith.api.profile import profile
    from bertsmith.api.serve import serve
    from bertsmith.distributed.hook import GradientExchange
    from bertsmith.pretraining.text_encoder import TextEncoder

__version__ = "0.2.0"
__all__ = [
    "Abstention",
    "AuditResult",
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
    "LabelScore",
    "LabelsPrediction",
    "Measurement",
    "Prediction",
    "Predictions",
    "PretrainResult",
    "ProfileResult",
    "TextEncoder",
    "TopLabelsPrediction",
    "TopPrediction",
    "ValuePrediction",
    "audit",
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
    "serve",
]
_CLASSES = {"GradientExchange": "distributed.hook", "TextEncoder": "pretraining.text_encoder"}
_WORK_WITH_TOKENIZERS_1 = ("embed", "evaluate", "load", "predict", "serve", "GradientExchange")


def __getattr__(name: str) -> Any:
    # Import on first use, because most verbs import torch and `predict` must not.
    if name in __all__:
        module = _CLASSES.get(name, f"api.{name}")
        with _preserve_global_state():
            if name not in _WORK_WITH_TOKENIZERS_1 or name in _CLASSES:
                import_module("bertsmith.installation").require_full_install(name)
            if name not in _WORK_WITH_TOKENIZERS_1:
                import_module("bertsmith.data.tokenizer_versions").require_version_0(name)
            return getattr(import_module(f"bertsmith.{module}"), name)
    raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
