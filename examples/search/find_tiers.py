"""Find the settings worth their cost, by relevance judgements: `python -m examples.search.find_tiers FOLDER`."""

import sys

from examples.search.engine import Engine, judged_queries, ndcg
from tidewise import profile

GRID = {"depth": [0, 5, 10, 20], "tokens": [48, 96]}


def find_tiers(engine, queries):
    return profile(lambda query, **setting: engine.search(query["text"], **setting), queries, GRID, score=ndcg)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    found = find_tiers(Engine(sys.argv[1]), judged_queries(sys.argv[1])[::2])  # the others are for judging the result
    print(found)
    print("Plot:", found.save("search-curves.json"))
