"""Tiny transformers models of each family, and texts that they can learn from."""

import csv

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bertsmith.data.tokens import Tokens

FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "electra", "mpnet", "modernbert"]
LABELS = ["animal", "colour", "fruit"]
TOPICS = {
    "animal": ["cat", "dog", "fox", "owl"],
    "colour": ["red", "blue", "green", "grey"],
    "fruit": ["apple", "pear", "plum", "fig"],
}
FILLERS = ["the", "a", "very", "old", "new", "small", "big", "my"]
UNUSED = [f"unused{n}" for n in range(20)]
WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *(word for words in TOPICS.values() for word in words), *FILLERS, *UNUSED]


def tokenizer(family):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family in ("bert", "electra"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_input_names=inputs)


def config(family, **changes):
    shared = {"vocab_size": len(WORDS), "max_position_embeddings": 66, "pad_token_id": 1, "initializer_range": 0.15}
    if family == "distilbert":
        own = {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 64}
    else:
        own = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
        own |= {"type_vocab_size": 1, "layer_norm_eps": 1e-5} if "roberta" in family else {}
        own |= {"embedding_size": 16} if family == "electra" else {}
    if family == "modernbert":  # one global layer, then two local ones whose window most rows pass
        own |= {"local_attention": 8, "cls_token_id": 0, "bos_token_id": 0, "sep_token_id": 2, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(family, **shared | own | changes)


def save(folder, family="bert", kind=transformers.AutoModelForSequenceClassification, **changes):
    torch.manual_seed(0)
    model = kind.from_config(config(family, **{"id2label": dict(enumerate(LABELS))} | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide a mix-up
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return folder


def oracle(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()


def oracle_inputs(folder, texts):
    columns = map(list, zip(*texts, strict=True))
    return transformers.AutoTokenizer.from_pretrained(folder)(*columns, padding=True, return_tensors="pt")


def oracle_logits(folder, texts):
    with torch.no_grad():
        return oracle(folder)(**oracle_inputs(folder, texts)).logits.numpy()


def rows(count, seed=0, longest=6):
    rng = np.random.default_rng(seed)
    labels = [LABELS[n % len(LABELS)] for n in range(count)]
    words = [[*rng.choice(TOPICS[label], 2), *rng.choice(FILLERS, rng.integers(longest))] for label in labels]
    return [(" ".join(rng.permutation(row)), label) for row, label in zip(words, labels, strict=True)]


def pairs(count=12):
    """Of such mixed lengths that attention needs several groups."""
    firsts, seconds = rows(count, 1, longest=40), rows(count, 2)
    return [(first, second) for (first, _), (second, _) in zip(firsts, seconds, strict=True)]


def write_table(path, table, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([header, *table])
    return path


def random_tokens(lengths, seed=0):
    rng, total = np.random.default_rng(seed), sum(lengths)
    ids, segments = rng.integers(2, len(WORDS), total, np.int32), rng.integers(2, size=total, dtype=np.int8)
    return Tokens(ids, segments, np.array(lengths))
