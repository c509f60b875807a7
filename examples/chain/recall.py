"""Retrieval behind gRPC. Run it with `python -m examples.chain.recall`.

Messages are JSON, so that the example needs no generated code; the interceptor is the same with protobuf.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from tidewise import Agent

agent = Agent("recall", float(os.environ.get("TARGET_MS", 150)), trust=True)  # its callers are ours
depth = agent.knob("depth", tiers=[50, 100, 200, 400, 800], gains=[0.68, 0.79, 0.88, 0.95, 1.0])
ITEMS = np.random.default_rng(0).normal(size=(1000, 32))


def find(message, context):
    history, left_ms = ITEMS[: max(1, json.loads(message)["history"])], agent.left_ms
    with depth.choose(size=len(history)) as n:  # the request's value came in its baggage
        scores = np.tanh(ITEMS[:n] @ history.T).max(axis=1)
    return json.dumps({"items": np.argsort(-scores).tolist(), "left_ms": left_ms}).encode()


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(4), interceptors=[agent.grpc_server()])
    methods = {"Find": grpc.unary_unary_rpc_method_handler(find)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Recall", methods)])
    server.add_insecure_port(os.environ.get("RECALL", "127.0.0.1:8001"))
    server.start()
    server.wait_for_termination()
