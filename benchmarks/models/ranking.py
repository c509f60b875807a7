"""Ranking at the defaults, beside LightGBM's own LambdaRank. DATA is a folder with `search/`."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
import pandas as pd
from sklearn.datasets import dump_svmlight_file
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.metrics import ndcg_score
from sklearn.preprocessing import normalize

from benchmarks.models.boosting import scores_of
from benchmarks.training.ratings import movielens
from tidewise.train.dispatch import train
from tidewise.train.job import Job

FOLDS, CANDIDATES = 5, 100


def _signals(queries, texts):
    """Each of them is (queries, documents). The first is BM25."""
    words = CountVectorizer(stop_words="english")
    counts, asked = words.fit_transform(texts).toarray(), words.transform(queries).toarray().clip(0, 1)
    lengths, having = counts.sum(1, keepdims=True), (counts > 0).sum(0)
    rarity = np.log(1 + (len(counts) - having + 0.5) / (having + 0.5))
    yield asked * rarity @ (2.2 * counts / (counts + 1.2 * (0.25 + 0.75 * lengths / lengths.mean()))).T
    yield asked @ (counts > 0).T / asked.sum(1, keepdims=True).clip(1)
    yield asked @ np.log1p(counts / (300 * counts.sum(0) / counts.sum())).T
    yield np.tile(lengths.T, (len(asked), 1))
    weighted = TfidfTransformer(sublinear_tf=True).fit(counts)
    documents, asked = weighted.transform(counts), weighted.transform(asked)
    yield (asked @ documents.T).toarray()
    topics = TruncatedSVD(100, random_state=0).fit(documents)
    yield normalize(topics.transform(asked)) @ normalize(topics.transform(documents)).T


def cranfield(data):
    """BM25's best hundred for each query, with the usual signals of the body and the title. It counts grades down."""
    documents, queries, judged = (
        pd.read_csv(data / f"search/cranfield_{name}") for name in ("documents.csv.gz", "queries.csv", "judgements.csv")
    )
    signals = np.stack(
        [each for part in ("body", "title") for each in _signals(queries.text, documents[part].fillna(""))]
    )
    owners, best = np.arange(len(queries)).repeat(CANDIDATES), np.argsort(-signals[0])[:, :CANDIDATES].ravel()
    known = {(query, document): 5 - grade for query, document, grade in judged.to_numpy().tolist() if 0 < grade < 5}
    grades = [known.get(pair, 0) for pair in zip(queries["query"][owners], documents.id[best], strict=True)]
    return signals[:, owners, best].T, np.array(grades), owners


def films(_):
    """Half of each MovieLens user's ratings are ranked, by signals from the other half. A grade is the stars less 1."""
    ratings = movielens().sample(frac=1, random_state=0)
    past, ranked = ratings[::2], ratings[1::2].sort_values("user_id", kind="stable")
    lead = past.rating - past.groupby("user_id").rating.transform("mean")
    by_film = lead.groupby(past.item_id).agg(["sum", "count", "std"]).reindex(ranked.item_id).fillna(0).to_numpy()
    genres = ratings.genres.astype(str).str.get_dummies()
    tastes = genres.loc[past.index].mul(lead, axis=0).groupby(past.user_id).mean().reindex(ranked.user_id).fillna(0)
    own = genres.loc[ranked.index].to_numpy()
    signals = by_film[:, 0] / (by_film[:, 1] + 5), by_film, (tastes.to_numpy() * own).sum(1), ranked.year.fillna(0), own
    return (
        np.column_stack(signals).astype(float),
        np.ceil(ranked.rating.to_numpy() - 1).astype(int),
        ranked.user_id.to_numpy(),
    )


def peers(rows, grades, queries):
    """At its defaults on all the queries, and stopped early by a tenth of them."""

    def dataset(own):
        return lightgbm.Dataset(rows[own], grades[own], group=np.unique(queries[own], return_counts=True)[1])

    options = {"objective": "lambdarank", "eval_at": [10], "verbose": -1, "num_threads": 1}
    held, stopping = np.isin(queries, np.unique(queries)[::10]), [lightgbm.early_stopping(50, verbose=False)]
    return {
        "LightGBM": lightgbm.train(options, dataset(held | True)),
        "LightGBM, stopped early": lightgbm.train(options, dataset(~held), 1000, [dataset(held)], callbacks=stopping),
    }


def mean_ndcg(grades, queries, scores):
    owned = (own for own in pd.Series(queries).groupby(queries).indices.values() if grades[own].any() and len(own) > 1)
    return np.mean([ndcg_score([2.0 ** grades[own] - 1], [scores[own]], k=10) for own in owned])


def compare(rows, grades, queries, models, seed, scratch, settings=None):
    """Every query is tested once, in one of the folds."""
    different, places = np.unique(queries, return_inverse=True)
    folds = np.random.default_rng(seed).permutation(len(different))[places] % FOLDS
    scores, files = {"the first signal alone": rows[:, 0]}, [scratch / "learned.txt", scratch / "test.txt"]
    for test in (folds == fold for fold in range(FOLDS)):
        for own, file in zip((~test, test), files, strict=True):
            dump_svmlight_file(rows[own], grades[own], str(file), query_id=queries[own])
        for name, peer in peers(rows[~test], grades[~test], queries[~test]).items():
            scores.setdefault(name, np.zeros(len(rows)))[test] = peer.predict(rows[test])
        for model in models:
            outcome = train(Job(model, files[0], scratch / "model", threads=1, settings=settings or {}))
            scores.setdefault(model, np.zeros(len(rows)))[test] = scores_of(scratch / "model", outcome, files[1])
    return {name: mean_ndcg(grades, queries, each) for name, each in scores.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=["gbdt", "lr", "deepfm"])
    parser.add_argument("--seed", type=int, default=1, help="the defaults were chosen on 0")
    options = parser.parse_args()
    for source in (cranfield, films):
        with TemporaryDirectory() as scratch:
            found = compare(*source(options.data), options.models, options.seed, Path(scratch))
        print(f"{source.__name__}, NDCG@10: " + "; ".join(f"{name} {value:.4f}" for name, value in found.items()))


if __name__ == "__main__":
    main()
