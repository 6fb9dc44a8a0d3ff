"""Tiny corpora and masked language models."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from bertsmith.distributed.world import ALONE
from bertsmith.options import CorpusOptions, PretrainOptions
from bertsmith.pretraining.corpus.corpus import Corpus
from bertsmith.pretraining.corpus.parts import CorpusSplit
from bertsmith.pretraining.corpus.passages import Passages
from bertsmith.pretraining.corpus.store_writer import open_store
from bertsmith.pretraining.inputs import PretrainingInputs, prepare
from bertsmith.pretraining.job import PretrainingJob
from bertsmith.pretraining.objectives.batches import ExampleSampler
from bertsmith.pretraining.objectives.edits import Masking
from bertsmith.pretraining.pipeline import starting_network
from bertsmith.pretraining.vocab.vocabulary import Vocabulary
from tests import tiny

TOPICS = ["cat", "green", "banana", "ox"]
COUNT = ["one", "two", "three", "four", "five", "six"]
WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "play", "##ing", "##ful", "the", ".", *TOPICS, *COUNT]
ALL = "mlm,sbo,tf,tf_idf,wlen,cap,tc,tgs,nsp,psp,sd,so,sc,rg,fs"


def tokenizer():
    backend = Tokenizer(models.WordPiece({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    backend.decoder, backend.post_processor = (
        decoders.WordPiece(),
        processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0)),
    )
    backend.add_special_tokens(WORDS[:5])
    return backend


def save_model(folder, family="bert", kind=transformers.AutoModelForMaskedLM, **changes):
    tiny.save(folder, family, kind, vocab_size=len(WORDS), **changes)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(), pad_token="[PAD]", mask_token="[MASK]", unk_token="[UNK]"
    ).save_pretrained(folder)
    return folder


def write(path, documents):
    path.write_text("\n\n".join("\n".join(sentences) for sentences in documents) + "\n")
    return path


def counting_documents(count=60):
    """A document keeps to its topic, and its sentences count up. Some lack an end, so that there are 16 different."""
    runs = [COUNT, COUNT[1:], COUNT[:-1], COUNT[1:-1]]
    return [[f"The {TOPICS[n % 4]} {number} ." for number in runs[n // 4 % 4]] for n in range(count)]


def random_documents(seed, count=12, most_sentences=9, longest=12):
    """Sentences grow towards a document's end, and some documents have only long ones: lengths say much here."""
    rng, words = np.random.default_rng(seed), ["Playing", "playful", "The", *TOPICS, *COUNT]
    return [
        [
            " ".join(rng.choice(words, 1 + rng.integers(1 + longest * (at + 4 * (n % 2)) // most_sentences)))
            for at in range(4 if n < 2 else rng.integers(1, most_sentences + 1))
        ]
        for n in range(count)
    ]


def rows(count, seed=0):
    """Labelled rows that this tokenizer can read."""
    rng, labels = np.random.default_rng(seed), [TOPICS[n % len(TOPICS)] for n in range(count)]
    return [(" ".join([label, *rng.choice(COUNT, 4)]), label) for label in labels]


def sampler(folder, documents, length=24):
    options = CorpusOptions(sentences="lines")
    store = open_store(Corpus.of([write(folder / "corpus.txt", documents)], options), tokenizer(), folder / "stores")
    vocabulary = Vocabulary.of(tokenizer(), {}, "tiny")
    return ExampleSampler(
        Passages(CorpusSplit.whole("corpus", store), vocabulary, length), vocabulary, Masking(), store.idf
    )


def pretraining(corpus, **given):
    options = PretrainOptions(corpus, out="unused", sentences="lines", device="cpu", **given)
    prepared = prepare(PretrainingInputs.read(options), options)
    torch.manual_seed(0)
    return PretrainingJob(
        starting_network(prepared, options), prepared.mix, prepared.training, options, prepared.length, ALONE
    )
