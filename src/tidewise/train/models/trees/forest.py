"""LightGBM's trees as an ONNX graph that takes the same branch for every float32.

LightGBM's thresholds are float64. The usual converter rounds them to the nearest float32, which sends a value that
lies just above one down the wrong side. Here they are rounded down.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT
from tidewise.train.export.graphs import Graph

LARGEST = np.finfo(np.float32).max


def forest_sum(graph: Graph, trees: Sequence[Mapping[str, Any]], used: Array) -> str:
    """`trees` are as `Booster.dump_model` gives them, and split on the `used` numbers of a row's input."""
    lists: dict[str, Any] = defaultdict(list)
    places = used.tolist()
    for number, tree in enumerate(trees):
        nodes = [tree["tree_structure"]]
        for place, node in enumerate(nodes):
            entry: dict[str, Any] = {"nodes_treeids": number, "nodes_nodeids": place}
            if "leaf_value" in node:
                entry |= {"target_treeids": number, "target_nodeids": place, "target_ids": 0}
                entry |= {"target_weights": float(node["leaf_value"]), **_branch("LEAF", 0, 0.0, 0, False)}
            else:
                # Where training saw no missing value, LightGBM reads one as zero.
                left = node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0
                entry |= _branch("BRANCH_LEQ", places[node["split_feature"]], node["threshold"], len(nodes), left)
                nodes += node["left_child"], node["right_child"]
            for name, value in entry.items():
                lists[name].append(value)
    exact = np.clip(np.array(lists["nodes_values"], np.float64), -LARGEST, LARGEST)
    nearest = exact.astype(np.float32)
    lists["nodes_values"] = np.where(nearest > exact, np.nextafter(nearest, -LARGEST), nearest).tolist()
    return graph("TreeEnsembleRegressor", graph("Flatten", INPUT), n_targets=1, **lists)


def _branch(mode: str, feature: int, threshold: float, child: int, missing_left: bool) -> dict[str, Any]:
    return {
        "nodes_modes": mode,
        "nodes_featureids": feature,
        "nodes_values": threshold,
        "nodes_truenodeids": child,
        "nodes_falsenodeids": child and child + 1,
        "nodes_missing_value_tracks_true": int(missing_left),
    }
