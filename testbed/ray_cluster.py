"""A Ray cluster on this machine, whose nodes can be added and killed."""

from contextlib import contextmanager
from itertools import count

from tidewise.contracts.assignment import NODE_LABEL
from tidewise.train.distributed.cluster import OBJECT_STORE_BYTES, private_environment

LEAN = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}


class Nodes:
    """Ray nodes on this machine, known by their labels."""

    def __init__(self, cluster):
        self._cluster, self._nodes, self._names = cluster, {}, (f"n{number}" for number in count())

    def add(self):
        name = next(self._names)
        self._nodes[name] = self._cluster.add_node(
            num_cpus=4, labels={NODE_LABEL: name}, object_store_memory=OBJECT_STORE_BYTES, **LEAN
        )
        return name

    def kill(self, name):
        self._cluster.remove_node(self._nodes.pop(name), allow_graceful=False)


@contextmanager
def local_cluster(**options):
    with private_environment():
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            nodes = Nodes(cluster)
            nodes.add()
            ray.init(cluster.address, logging_level="ERROR", log_to_driver=False, **options)
            yield cluster.address, nodes
        finally:
            ray.shutdown()
            cluster.shutdown()
