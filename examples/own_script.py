"""A PyTorch script of your own on two workers: embeddings on the parameter server, the rest by all-reduce."""

import torch
from torch import nn

from tidewise.train import Embedding, ParameterServer, launch

DIM = 8


def batches(rank):
    """Each worker has its own data, and some have more than others."""
    random = torch.Generator().manual_seed(rank)
    for _ in range(60 + 20 * rank):
        users = torch.randint(100, (64,), generator=random)
        yield users * 10**15, (users % 2).float()


def learn(group, server):
    with server.client(group.rank) as client:
        embedding, head = Embedding(client), nn.Linear(DIM, 1)
        group.copy_first(head)
        optimizer = torch.optim.Adam(head.parameters(), lr=0.05)
        for batch in group.in_step(batches(group.rank)):
            optimizer.zero_grad()
            if batch is not None:
                ids, labels = batch
                loss = nn.functional.binary_cross_entropy_with_logits(head(embedding(ids))[:, 0], labels)
                loss.backward()
            group.average(head)
            optimizer.step()
            embedding.step()
    return head.weight.tolist(), loss.item()


if __name__ == "__main__":
    with ParameterServer(DIM, shards=2, workers=2) as server:
        print("Last losses:", [loss for _, loss in launch(learn, server, workers=2)])
