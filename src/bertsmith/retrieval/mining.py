"""Mine hard negatives: the documents that an embedder finds for a query, and that are not relevant to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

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
    candidates = np.concatenate(parts)
    related = false_negatives(data, documents)

    mined = {}
    for start in range(0, len(queries), CHUNK):
        chunk = queries[start : start + CHUNK]
        embedded = vectors(embed, [data.queries[query] for query in chunk], True, cosine=cosine)
        outside = list(dict.fromkeys(name for query in chunk for name in data.positives(query) if name not in places))
        more = (
            vectors(embed, [documents[name] for name in outside], False, cosine=cosine) if outside else candidates[:0]
        )
        others = dict(zip(outside, more, strict=True))
        for query, vector, scores in zip(chunk, embedded, embedded @ candidates.T, strict=True):
            best = max(
                scores[places[name]] if name in places else others[name] @ vector for name in data.positives(query)
            )
            allowed = scores < best - MARGIN * abs(best)
            allowed[[places[name] for name in related[query] if name in places]] = False
            found = np.flatnonzero(allowed)
            if len(found) > count:
                found = found[np.argpartition(-scores[found], count)[:count]]
            mined[query] = [pool[at] for at in found[np.argsort(-scores[found], kind="stable")]]
    return mined


def false_negatives(data: Collection, documents: Mapping[str, str]) -> dict[str, set[str]]:
    """Return the ids of the documents that are never to be mined for each query.

    They are the query itself, its positives, the texts of which it is a positive, and copies of all these.
    """
    keys = dict(zip(documents, _keys(list(documents.values())), strict=True))
    query_keys = dict(zip(data.queries, _keys(list(data.queries.values())), strict=True))
    copies, related = defaultdict(list), defaultdict(set)  # by text, which may be there under several ids
    for name, key in keys.items():
        copies[key].append(name)
    for query, key in query_keys.items():
        related[key].add(key)
        for positive in map(keys.__getitem__, data.positives(query)):
            related[key].add(positive)
            related[positive].add(key)
    return {query: {name for each in related[key] for name in copies[each]} for query, key in query_keys.items()}


def _keys(texts: Sequence[str]) -> list[int]:
    return text_hashes([(text,) for text in texts]).tolist()
