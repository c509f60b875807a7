"""A model of your own: tidewise train examples/own_model.py:Gated clicks.csv --out model"""

from torch import nn


class Gated(nn.Module):
    """Weighs each field by what all of them say, before a perceptron."""

    def __init__(self, fields, dim):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(fields * dim, fields), nn.Sigmoid())
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(fields * dim, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, embeddings):
        """(rows, fields, dim) to a logit for each row."""
        return self.head(embeddings * self.gate(embeddings.flatten(1))[:, :, None])
