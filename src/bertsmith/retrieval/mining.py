"""Mine hard negatives: the documents that an embedder finds for a query, and that are not relevant to it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bertsmith.data.repeats import text_hashes
from bertsmith.report.terminal import progress
from bertsmith.retrieval.collection import Collection
from bertsmith.retrieval.search import CHUNK, Embed, vectors

POOL = 20_000  # documents that are searched; more would cost more than the training that they serve
# What scores nearly as high as a positive is often one that nobody has judged (Moreira et al. 2024, NV-Retriever).
MARGIN = 0.05


def mine_negatives(
    embed: Embed, data: Collection, queries: Sequence[str], count: int, seed: int, *, cosine: bool = True
) -> dict[str, list[str]]:
    """Return the ids of up to `count` negatives for each of these queries, the hardest first.

    None repeats the query or a positive of it, and all score clearly below its best positive. The corpus is read into
    memory, so give `splits.sample_corpus(data, POOL, seed)`.
    """
    documents = dict(data.corpus)
    names = list(documents)
    pool = [names[at] for at in np.sort(np.random.default_rng(seed).permutation(len(names))[:POOL])]
    places, parts = {name: at for at, name in enumerate(pool)}, []
    with progress("Mining negatives", len(pool)) as show:
        for at in range(0, len(pool), CHUNK):
            parts.append(vectors(embed, [documents[name] for name in pool[at : at + CHUNK]], False, cosine=cosine))
            show(at + len(parts[-1]), "")
    candidates, copies = np.concatenate(parts), defaultdict(list)
    for at, key in enumerate(_keys([documents[name] for name in pool])):
        copies[key].append(at)
    relevant = defaultdict(set)  # by the query's text, which may be there under several ids
    for query, key in zip(data.queries, _keys(list(data.queries.values())), strict=True):
        for positive in _keys([documents[name] for name in data.positives(query)]):
            relevant[key].add(positive)
            relevant[positive].add(key)

    mined = {}
    for start in range(0, len(queries), CHUNK):
        chunk = queries[start : start + CHUNK]
        texts = [data.queries[query] for query in chunk]
        embedded = vectors(embed, texts, True, cosine=cosine)
        outside = list(dict.fromkeys(name for query in chunk for name in data.positives(query) if name not in places))
        more = (
            vectors(embed, [documents[name] for name in outside], False, cosine=cosine) if outside else candidates[:0]
        )
        others = dict(zip(outside, more, strict=True))
        for query, key, vector, scores in zip(chunk, _keys(texts), embedded, embedded @ candidates.T, strict=True):
            best = max(
                scores[places[name]] if name in places else others[name] @ vector for name in data.positives(query)
            )
            allowed = scores < best - MARGIN * abs(best)
            allowed[[at for each in (key, *relevant[key]) for at in copies.get(each, ())]] = False
            found = np.flatnonzero(allowed)
            if len(found) > count:
                found = found[np.argpartition(-scores[found], count)[:count]]
            mined[query] = [pool[at] for at in found[np.argsort(-scores[found], kind="stable")]]
    return mined


def _keys(texts: Sequence[str]) -> list[int]:
    return text_hashes([(text,) for text in texts]).tolist()
