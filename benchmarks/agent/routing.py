"""The routing example on several splits, beside scikit-learn. Then the time that reading a curve takes."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import OneHotEncoder

from examples import routing
from tidewise import Agent, Curves, profile

SPLITS = 5


def ridge(learned, held):
    """Each held-out question's lift for a token, by its subject and the TF-IDF of its words."""
    subjects, words = OneHotEncoder(handle_unknown="ignore"), TfidfVectorizer(min_df=2, sublinear_tf=True)
    names, prompts = zip(*(each["features"].values() for each in (*learned, *held)), strict=True)
    names, count = np.array(names)[:, None], len(learned)
    rows = hstack([subjects.fit(names[:count]).transform(names), words.fit(prompts[:count]).transform(prompts)]).tocsr()
    model = GridSearchCV(Ridge(), {"alpha": [1, 3, 10, 30, 100]}, cv=4).fit(rows[:count], routing.lifts(learned))
    return model.predict(rows[count:]) / [each["tokens"] for each in held]


def microseconds(curves, requests):
    """The medians of `Curves.values`, and of a whole choice."""
    read = Curves(curves)
    knob = Agent("timed", 1000).knob("tier", read.tiers, curves=curves)

    def choose(features):
        with knob.choose(features=features):
            pass

    def timed(function):
        began_s = time.thread_time()
        for each in requests:
            function(each)
        return 1e6 * (time.thread_time() - began_s) / len(requests)

    return np.median([(timed(read.values), timed(choose)) for _ in range(15)], axis=0)


def twenty_features(curves):
    """Synthetic: ten numbers and ten categories, and four tiers."""
    random = np.random.default_rng(0)
    requests = [
        {f"n{at}": random.random() for at in range(10)} | {f"c{at}": f"v{random.integers(20)}" for at in range(10)}
        for _ in range(500)
    ]

    def work(request, depth):
        time.sleep(depth / 5000)
        return depth ** request["n0"]

    profile(work, requests, {"depth": [1, 2, 4, 8]}, score=lambda _, result: result, features=dict).save(curves)
    assert Curves(curves).values(requests[0]) != Curves(curves).values()
    return requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with routing/")
    questions, closed = routing.read_questions(parser.parse_args().data / "routing/mmlu_two_models.csv.gz"), {}
    with TemporaryDirectory() as folder:
        for seed in range(SPLITS):
            learned, held = routing.split(questions, seed)
            curves = routing.fit(learned, Path(folder))
            ways = routing.priorities(learned, held, Curves(curves)) | {"scikit-learn's ridge": ridge(learned, held)}
            for name, own in ways.items():
                closed.setdefault(name, []).append(routing.gap_closed(held, own))
        for name, shares in closed.items():
            print(f"{name:24}{np.mean(shares):.3f} of the gap, from {min(shares):.3f} to {max(shares):.3f}")
        long = [each["features"] for each in questions if len(each["features"]["prompt"]) >= 1000][:300]
        texts = [{**each, "prompt": each["prompt"][:1000]} for each in long]
        print("A 1,000-character text: values {:.0f} µs, a choice {:.0f} µs".format(*microseconds(curves, texts)))
        requests = twenty_features(curves)
        print("20 features: values {:.0f} µs, a choice {:.0f} µs".format(*microseconds(curves, requests)))


if __name__ == "__main__":
    main()
