"""Send each question to a small or a large language model: `python examples/routing.py QUESTIONS`.

It learns from recorded answers which questions need the large one, and is judged on others. See docs/routing.md.
"""

import csv
import gzip
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

from tidewise import Agent, Curves

HELD_OUT, BUDGET, KEEP = 0.3, 0.25, 0.95


def read_questions(path):
    """A CSV file of subject, prompt, small_right and large_right; or RouteLLM's folder of one for each subject."""
    questions = []
    for file in sorted(path.glob("*.csv")) if path.is_dir() else [path]:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig", newline="") as lines:
            for row in csv.DictReader(lines):
                right = [cell.strip().lower() in ("1", "true") for cell in list(row.values())[-2:]]
                features = {"subject": row.get("subject", file.stem.removeprefix("mmlu_")), "prompt": row["prompt"]}
                questions.append({"features": features, "right": right, "tokens": len(row["prompt"]) / 4})
    return questions


def split(questions, seed=0):
    shuffled, held = random.Random(seed).sample(questions, len(questions)), round(HELD_OUT * len(questions))
    return shuffled[held:], shuffled[:held]


def fit(questions, folder):
    """A right answer is worth 1, and only the large model's tokens cost anything."""
    folder.mkdir(exist_ok=True)
    with (folder / "scores.csv").open("w", encoding="utf-8", newline="") as file:
        scores = csv.writer(file)
        scores.writerow(["request", "tier", "value", "cost", "subject", "prompt"])
        for number, each in enumerate(questions):
            scores.writerow([number, "small", int(each["right"][0]), 0, *each["features"].values()])
            scores.writerow([number, "large", int(each["right"][1]), each["tokens"], *each["features"].values()])
    command = ["curves", folder / "scores.csv", "--features", "subject,prompt", "--out", folder / "curves.json"]
    subprocess.run([sys.executable, "-m", "tidewise", *command], check=True, stdout=sys.stderr)
    return folder / "curves.json"


def lifts(questions):
    return np.array([each["right"][1] - each["right"][0] for each in questions])


def gap_closed(questions, priorities, budget=BUDGET):
    """Of the gap in accuracy between the models, if the first in priority get the large one until `budget` is spent."""
    order = np.argsort(-np.asarray(priorities), kind="stable")
    spent = np.cumsum([questions[at]["tokens"] for at in order])
    return lifts(questions)[order[spent <= budget * spent[-1]]].sum() / lifts(questions).sum()


def priorities(learned, held, curves):
    """For each way of routing, what it expects a token to earn on each held-out question."""
    tokens, subjects = np.array([each["tokens"] for each in held]), {}
    for each, lift in zip(learned, lifts(learned), strict=True):
        subjects.setdefault(each["features"]["subject"], []).append(lift)
    by_subject = [np.mean(subjects.get(each["features"]["subject"], 0)) for each in held]
    return {
        "Tidewise's curves": np.diff([curves.values(each["features"]) for each in held])[:, 0] / tokens,
        "By subject and length": by_subject / tokens,
        "Shortest first": 1 / tokens,
        "At random": np.random.default_rng(0).random(len(held)),
    }


def route(questions, curves):
    """As a service would, one question at a time. Returns the accuracy, and the share of the large model's tokens."""
    agent = Agent("router", target_ms=10_000, keep=KEEP)
    model = agent.knob("model", ["small", "large"], curves=curves, costs=[0, 1], remote=True)
    right = spent = 0
    for each in questions:
        with model.choose(features=each["features"], size=each["tokens"]) as name:
            right += each["right"][name == "large"]  # a service would call that model here
            spent += each["tokens"] * (name == "large")
    return right / len(questions), spent / sum(each["tokens"] for each in questions)


def main(path, folder=Path("tidewise-routing")):
    learned, held = split(read_questions(path))
    curves = fit(learned, folder)
    small, large = np.mean([each["right"] for each in held], axis=0)
    print(f"On {len(held):,} held-out questions, the small model gets {small:.1%} right and the large {large:.1%}.")
    print(f"With {BUDGET:.0%} of the large model's tokens, this much of that gap is closed:")
    for name, own in priorities(learned, held, Curves(curves)).items():
        print(f"  {name:24}{gap_closed(held, own):.2f}")
    accuracy, spent = route(held, curves)
    print(f"An agent with keep={KEEP} gets {accuracy:.1%} right, with {spent:.0%} of the large model's tokens.")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).exists():
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
