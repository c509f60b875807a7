"""Federated averaging by Flower's FedAvg and SecAgg+, with its messages carried over our links."""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.train.federation.link import Link

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")  # it reads these as it is imported

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.compat.common import recorddict_compat as records
from flwr.proto.message_pb2 import Message as Packed
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.compat.legacy_context import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore import telemetry
from flwr.supercore.task_identity import TaskIdentity

telemetry.FLWR_TELEMETRY_ENABLED = "0"  # in case it was imported before
logging.getLogger("flwr").setLevel(logging.CRITICAL)

CLIPPED_AT = 8.0  # each number of an update; it is then rounded to one of 2**22 steps
ATTEMPTS = 3


class Averager:
    """The coordinator's side. To Flower it is the grid. `parties` has each link with its number of rows."""

    def __init__(self, parties: Iterable[tuple[Link, int]], say: Callable[[str], None]) -> None:
        self.parties, self._say, self._unmasked = dict(enumerate(parties, 1)), say, set[int]()
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 0

    def mean(self, given: list[Array]) -> tuple[list[Array], int]:
        """The mean, by rows, of what the parties make of `given`; and those rows. No one party's can be seen.

        A party that drops out once keys are shared is left out of the round. Before that, the round starts again.
        """
        for _ in range(ATTEMPTS):
            if len(self.parties) < 2:
                break
            context = LegacyContext(Context(0, 0, {}, RecordDict(), {}), strategy=FedAvg())
            for node in self.parties:
                context.client_manager.register(GridClientProxy(node, self, 0))  # type: ignore[arg-type, unused-ignore]
            sent = records.parameters_to_arrayrecord(ndarrays_to_parameters(given), True)
            context.state[MAIN_PARAMS_RECORD], context.state[MAIN_CONFIGS_RECORD] = (
                sent,
                ConfigRecord({Key.CURRENT_ROUND: 1}),
            )
            rows = {node: count for node, (_, count) in self.parties.items()}
            workflow = SecAggPlusWorkflow(
                1.0, len(rows) // 2 + 1, max_weight=max(rows.values()), clipping_range=CLIPPED_AT
            )
            workflow(self, context)  # type: ignore[arg-type, unused-ignore]
            if (record := context.state.array_records[MAIN_PARAMS_RECORD]) is not sent:
                means = parameters_to_ndarrays(records.arrayrecord_to_parameters(record, True))
                return means, sum(rows[node] for node in self._unmasked)
        raise ConnectionError("too few parties are left for secure aggregation, which needs two")

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None = None) -> list[Message]:
        asked, replies = [], []
        for message in messages:
            asked.append(node := message.metadata.dst_node_id)
            self._with(node, lambda link: link.send({"do": "average"}, message=_packed(message)))  # noqa: B023
        for node in asked:
            if (reply := self._with(node, Link.receive)) and "message" in reply[1]:
                replies.append(_unpacked(reply[1]["message"]))
        self._unmasked = set(asked)  # the last stage asks those whose updates are in the sum
        return replies

    def tell(self, note: dict[str, Any], **arrays: Array) -> None:
        for node in list(self.parties):
            self._with(node, lambda link: link.send(note, **arrays))

    def _with(self, node: int, call: Callable[[Link], Any]) -> Any:
        try:
            return call(self.parties[node][0]) if node in self.parties else None
        except ConnectionError as error:
            self.parties.pop(node)[0].close()
            self._say(f"Going on without party {node}: {error}")
            return None


class Contributor:
    """A party's side. What `update` returns leaves this process only under its masks."""

    def __init__(self, update: Callable[[list[Array]], list[Array]], rows: int) -> None:
        self._update, self._rows, self._context = update, rows, Context(0, 0, {}, RecordDict(), {})

    def answer(self, packed: Array) -> dict[str, Array]:
        message = _unpacked(packed)
        if message.metadata.message_type != "train":  # Flower would let any other kind past the masks
            raise ConnectionError("the host asked for an update without secure aggregation")
        try:
            return {"message": _packed(secaggplus_mod(message, self._context, self._fit))}
        except KeyError:  # Flower asks for the share of a party that left before it gave any
            return {}

    def _fit(self, message: Message, _: Context) -> Message:
        given = parameters_to_ndarrays(records.recorddict_to_fitins(message.content, True).parameters)
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(self._update(given)), self._rows, {})
        return Message(records.fitres_to_recorddict(result, False), reply_to=message)


def _packed(message: Message) -> Array:
    return np.frombuffer(message_to_proto(message).SerializeToString(), np.uint8)


def _unpacked(packed: Array) -> Message:
    return message_from_proto(Packed.FromString(packed.tobytes()))
