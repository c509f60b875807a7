"""`dssm` beside `implicit`'s ALS, on Complete Journey: learn the earlier weeks, and retrieve for the later ones."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from implicit.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

from tidewise.demo import journey
from tidewise.train.recommender.dssm import Dssm
from tidewise.train.recommender.ranking import CATCH_UP_EPOCHS, EPOCHS

AT = 50


def later_purchases(catalogue):
    """(users, items): whether the user bought the item in the later weeks."""
    users, items = (
        {id_: at for at, id_ in enumerate(ids.tolist())} for ids in (catalogue.user_ids, catalogue.item_ids)
    )
    bought = np.zeros((len(users), len(items)), bool)
    for basket in journey.later_baskets(journey.data_folder()):
        if basket.household in users:
            bought[users[basket.household], [items[item] for item in basket.spend if item in items]] = True
    return bought


def recall(users, items, bought):
    """The mean, over users who bought anything, of the share of their items that is in their top 50."""
    top = np.argpartition(-users[: len(bought)] @ items.T, AT, axis=1)[:, :AT]
    counts = bought.sum(1)
    return (np.take_along_axis(bought, top, 1).sum(1)[counts > 0] / counts[counts > 0]).mean()


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    threadpool_limits(1, "blas")  # as implicit asks
    purchases, catalogue = journey.earlier_weeks(journey.data_folder())
    bought = later_purchases(catalogue)
    counts = sparse.csr_matrix((np.ones(len(purchases.users), np.float32), (purchases.users, purchases.items)))
    print(f"most bought: Recall@{AT} {recall(np.ones((len(bought), 1)), np.asarray(counts.sum(0)).T, bought):.4f}")
    for factors, alpha, regularization in ((100, 1, 0.01), (64, 1, 30), (100, 10, 10)):
        start = time.perf_counter()
        als = AlternatingLeastSquares(factors, regularization, alpha, random_state=0)
        als.fit(counts, show_progress=False)
        found = recall(als.user_factors, als.item_factors, bought)
        print(f"ALS, {factors=}, {alpha=}, {regularization=}: {found:.4f} in {time.perf_counter() - start:.0f} s")
    with TemporaryDirectory() as scratch:
        start, passes = time.perf_counter(), EPOCHS + CATCH_UP_EPOCHS
        found = recall(*Dssm(catalogue, Path(scratch)).learn(purchases, passes, lambda _: None), bought)
        print(f"dssm, {passes} passes: {found:.4f} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
