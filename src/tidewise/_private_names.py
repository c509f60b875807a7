"""All that Tidewise needs of Ray and PyTorch and that neither makes public. A test fails when one of them moves.

Numba's one such name is in `_compiled.py`.
"""


def keep_ray_on_loopback() -> None:
    """For a Ray that was imported before the variable that says so was set."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


def let_ray_join_as(own_address: str) -> None:
    """`ray start` otherwise refuses to join a cluster that is kept on loopback."""
    from ray._private import ray_constants, services

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda address=None: own_address


def forget_process_groups() -> None:
    """After a join that failed, this process would name its next group differently from the others'."""
    from torch.distributed.distributed_c10d import _world

    _world.group_count = 0
