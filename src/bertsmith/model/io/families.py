"""The supported model families, each as a Spec from its config.json and a table of transformers' weight names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.kernels.attention.relative_bias import BUCKETS
from bertsmith.model.spec import Activation, Spec

# Matrices that a family's files hold as one. Here each part is a linear layer, named as `Wqkv.query` is.
Fused = Mapping[str, tuple[str, ...]]  # from the last word of a module's name to its parts, whose rows lie end to end


def unfuse(stored: Mapping[str, Tensor], fused: Fused) -> dict[str, Tensor]:
    """Split each fused matrix or bias into its parts."""
    apart: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if tensor.ndim and (parts := fused.get(module.rpartition(".")[2])):
            apart |= dict(zip(_names(module, parts, kind), tensor.tensor_split(len(parts)), strict=True))
        else:
            apart[name] = tensor
    return apart


def fuse(apart: Mapping[str, Tensor], fused: Fused) -> dict[str, Tensor]:
    """Concatenate the parts of each fused matrix. If one is packed, and so has other names, they stay apart."""
    stored = dict(apart)
    for name in apart:
        layer, _, kind = name.rpartition(".")
        module = layer.rpartition(".")[0]
        names = _names(module, fused.get(module.rpartition(".")[2], ()), kind)
        if names and all(each in stored for each in names):
            stored[f"{module}.{kind}"] = torch.cat([stored.pop(each) for each in names])
    return stored


def _names(module: str, parts: tuple[str, ...], kind: str) -> list[str]:
    return [f"{module}.{part}.{kind}" for part in parts]


Config = Mapping[str, Any]

ACTIVATION_NAMES: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def _activation(name: str) -> Activation:
    if name not in ACTIVATION_NAMES:
        raise InputError(f"its activation is {name}; these work: {', '.join(ACTIVATION_NAMES)}")
    return ACTIVATION_NAMES[name]


def _bert(config: Config) -> Spec:
    if config.get("is_decoder") or config.get("position_embedding_type") not in (None, "absolute"):
        raise InputError("it is a decoder or has relative positions, and only plain encoders work")
    return Spec(
        vocab_size=config["vocab_size"],
        embedding_size=config["hidden_size"],
        hidden_size=config["hidden_size"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        heads=(config["num_attention_heads"],) * config["num_hidden_layers"],
        intermediate_sizes=(config["intermediate_size"],) * config["num_hidden_layers"],
        positions=config["max_position_embeddings"],
        first_position=0,
        type_vocab_size=config["type_vocab_size"],
        activation=_activation(config["hidden_act"]),
        pooler_activation="tanh",
        norm_eps=config["layer_norm_eps"],
        hidden_dropout=config["hidden_dropout_prob"],
        attention_dropout=config["attention_probs_dropout_prob"],
        attention_output_dropout=config["hidden_dropout_prob"],
    )


def _roberta(config: Config) -> Spec:
    return replace(_bert(config), first_position=config["pad_token_id"] + 1)


def _mpnet(config: Config) -> Spec:
    if (buckets := config["relative_attention_num_buckets"]) != BUCKETS:
        raise InputError(f"its relative_attention_num_buckets is {buckets}, and only {BUCKETS} works")
    # transformers takes 1 for the padding id, whatever the config says.
    return replace(
        _bert({**config, "type_vocab_size": 0}), first_position=2, bias_columns=config["num_attention_heads"]
    )


def _electra(config: Config) -> Spec:
    return replace(_bert(config), embedding_size=config["embedding_size"], pooler_activation="gelu")


def _distilbert(config: Config) -> Spec:
    in_bert_terms = {
        "hidden_size": config["dim"],
        "num_attention_heads": config["n_heads"],
        "num_hidden_layers": config["n_layers"],
        "intermediate_size": config["hidden_dim"],
        "hidden_act": config["activation"],
        "hidden_dropout_prob": config["dropout"],
        "attention_probs_dropout_prob": config["attention_dropout"],
        "type_vocab_size": 0,
        "layer_norm_eps": 1e-12,
    }
    return replace(_bert({**config, **in_bert_terms}), pooler_activation="relu", attention_output_dropout=0.0)


def _modernbert(config: Config) -> Spec:
    kinds, window = config["layer_types"], config["local_attention"] // 2
    rotations = [config["rope_parameters"][kind] for kind in kinds]
    if scaled := {each["rope_type"] for each in rotations} - {"default"}:
        raise InputError(f"its rotary positions are of the type {min(scaled)}, and only the default type works")
    if window < 1:
        raise InputError(f"its local_attention is {config['local_attention']}, and must be at least 2")
    in_bert_terms = {
        "hidden_act": config["hidden_activation"],
        "hidden_dropout_prob": config["embedding_dropout"],
        "attention_probs_dropout_prob": config["attention_dropout"],
        "type_vocab_size": 0,
        "layer_norm_eps": config["norm_eps"],
        "position_embedding_type": None,  # published configs have one, which transformers ignores
    }
    return replace(
        _bert({**config, **in_bert_terms}),
        pooler_activation=_activation(config["classifier_activation"]),
        attention_output_dropout=config["attention_dropout"],
        norm_first=True,
        gated=True,
        rope_thetas=tuple(float(each["rope_theta"]) for each in rotations),
        sliding_windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        neuron_dropout=config["mlp_dropout"],
        mean_pooling=config["classifier_pooling"] == "mean",
        shared_pooler=True,
        attention_bias=config["attention_bias"],
        mlp_bias=config["mlp_bias"],
        norm_bias=config["norm_bias"],
        pooler_bias=config["classifier_bias"],
    )


BERT_EMBEDDINGS = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "widen": "embeddings_project",
}
MPNET_EMBEDDINGS = BERT_EMBEDDINGS | {"relative_bias": "encoder.relative_attention_bias"}
MODERNBERT_EMBEDDINGS = {"words": "embeddings.tok_embeddings", "norm": "embeddings.norm"}
BERT_LAYER = {
    "attention.query": "encoder.layer.{}.attention.self.query",
    "attention.key": "encoder.layer.{}.attention.self.key",
    "attention.value": "encoder.layer.{}.attention.self.value",
    "attention.output": "encoder.layer.{}.attention.output.dense",
    "attention.norm": "encoder.layer.{}.attention.output.LayerNorm",
    "feed_forward.input": "encoder.layer.{}.intermediate.dense",
    "feed_forward.output": "encoder.layer.{}.output.dense",
    "feed_forward.norm": "encoder.layer.{}.output.LayerNorm",
}
DISTILBERT_LAYER = {
    "attention.query": "transformer.layer.{}.attention.q_lin",
    "attention.key": "transformer.layer.{}.attention.k_lin",
    "attention.value": "transformer.layer.{}.attention.v_lin",
    "attention.output": "transformer.layer.{}.attention.out_lin",
    "attention.norm": "transformer.layer.{}.sa_layer_norm",
    "feed_forward.input": "transformer.layer.{}.ffn.lin1",
    "feed_forward.output": "transformer.layer.{}.ffn.lin2",
    "feed_forward.norm": "transformer.layer.{}.output_layer_norm",
}
MPNET_LAYER = BERT_LAYER | {
    "attention": "encoder.layer.{}.attention",
    "attention.query": "encoder.layer.{}.attention.attn.q",
    "attention.key": "encoder.layer.{}.attention.attn.k",
    "attention.value": "encoder.layer.{}.attention.attn.v",
    "attention.output": "encoder.layer.{}.attention.attn.o",
    "attention.norm": "encoder.layer.{}.attention.LayerNorm",
}
MODERNBERT_LAYER = {
    "attention.query": "layers.{}.attn.Wqkv.query",
    "attention.key": "layers.{}.attn.Wqkv.key",
    "attention.value": "layers.{}.attn.Wqkv.value",
    "attention.output": "layers.{}.attn.Wo",
    "attention.norm": "layers.{}.attn_norm",
    "feed_forward.input": "layers.{}.mlp.Wi.input",
    "feed_forward.gate": "layers.{}.mlp.Wi.gate",
    "feed_forward.output": "layers.{}.mlp.Wo",
    "feed_forward.norm": "layers.{}.mlp_norm",
}
MODERNBERT_FUSED = {"Wqkv": ("query", "key", "value"), "Wi": ("input", "gate")}
BERT_TOP = {"pooler": "bert.pooler.dense", "head": "classifier"}
DISTILBERT_TOP = {"pooler": "pre_classifier", "head": "classifier"}
ROBERTA_TOP = {"pooler": "classifier.dense", "head": "classifier.out_proj"}
MODERNBERT_TOP = {
    "encoder.final_norm": "model.final_norm",
    "pooler": "head.dense",
    "pooler_norm": "head.norm",
    "head": "classifier",
}


@dataclass(frozen=True)
class LanguageNames:
    """transformers' names for the modules of a masked language model's head."""

    dense: str
    norm: str
    decoder: str
    bias: str  # the one that holds the decoder's bias where the decoder is tied
    activation: Activation | None = None  # if it is not the encoder's, or a shared pooler's
    bias_key: str | None = None  # in config.json, where the decoder can be without a bias

    def stock_names(self, name: str, *, tied: bool) -> list[str]:
        """Return transformers' names for a weight of LanguageHead, main one first. An untied bias may have two."""
        if name == "bias":
            return [f"{module}.bias" for module in dict.fromkeys([self.bias] if tied else [self.decoder, self.bias])]
        if name == "decoder":
            return [f"{self.decoder}.weight"]
        _, module, kind = name.split(".")
        return [f"{getattr(self, module)}.{kind}"]


BERT_LM = LanguageNames(
    "cls.predictions.transform.dense",
    "cls.predictions.transform.LayerNorm",
    "cls.predictions.decoder",
    "cls.predictions",
)
DISTILBERT_LM = LanguageNames("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector")
ROBERTA_LM = LanguageNames("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head", "gelu")
ELECTRA_LM = LanguageNames(
    "generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head", "generator_lm_head", "gelu"
)
MODERNBERT_LM = LanguageNames("head.dense", "head.norm", "decoder", "decoder", bias_key="decoder_bias")


@dataclass(frozen=True)
class Family:
    """How transformers names and configures one architecture."""

    title: str  # as in transformers' class names
    prefix: str
    spec: Callable[[Config], Spec]
    layer: Mapping[str, str]
    top: Mapping[str, str]
    language: LanguageNames
    # In config.json:
    depth_key: str = "num_hidden_layers"
    width_key: str = "hidden_size"
    heads_key: str = "num_attention_heads"
    # In the weights' file:
    embeddings: Mapping[str, str] = field(default_factory=BERT_EMBEDDINGS.copy)
    fused: Fused = field(default_factory=dict)

    def stock_module(self, name: str, *, per_token: bool) -> str:
        return self.stock_name(f"{name}.weight", per_token=per_token).removesuffix(".weight")

    def stock_name(self, name: str, *, per_token: bool) -> str:
        """Return transformers' name for one of our weights, with that of its part if it is `fused` there."""
        module, _, kind = name.rpartition(".")
        if match := re.fullmatch(r"encoder\.layers\.(\d+)\.(.+)", module):
            return f"{self.prefix}.{self.layer[match[2]].format(match[1])}.{kind}"
        if match := re.fullmatch(r"encoder\.embeddings\.(.+)", module):
            return f"{self.prefix}.{self.embeddings[match[1]]}.{kind}"
        return f"{'classifier' if per_token and module == 'head' else self.top[module]}.{kind}"


DISTILBERT_KEYS = "n_layers", "dim", "n_heads"
FAMILIES = {
    "bert": Family("Bert", "bert", _bert, BERT_LAYER, BERT_TOP, BERT_LM),
    "distilbert": Family(
        "DistilBert", "distilbert", _distilbert, DISTILBERT_LAYER, DISTILBERT_TOP, DISTILBERT_LM, *DISTILBERT_KEYS
    ),
    "roberta": Family("Roberta", "roberta", _roberta, BERT_LAYER, ROBERTA_TOP, ROBERTA_LM),
    "xlm-roberta": Family("XLMRoberta", "roberta", _roberta, BERT_LAYER, ROBERTA_TOP, ROBERTA_LM),
    "electra": Family("Electra", "electra", _electra, BERT_LAYER, ROBERTA_TOP, ELECTRA_LM),
    "mpnet": Family("MPNet", "mpnet", _mpnet, MPNET_LAYER, ROBERTA_TOP, ROBERTA_LM, embeddings=MPNET_EMBEDDINGS),
    "modernbert": Family(
        "ModernBert",
        "model",
        _modernbert,
        MODERNBERT_LAYER,
        MODERNBERT_TOP,
        MODERNBERT_LM,
        embeddings=MODERNBERT_EMBEDDINGS,
        fused=MODERNBERT_FUSED,
    ),
}
