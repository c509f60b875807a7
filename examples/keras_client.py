"""A Keras model whose embeddings live on the parameter server. Needs `pip install tensorflow`."""

import keras
import numpy as np
import tensorflow as tf

from tidewise.train import ParameterServer

DIM, FIELDS = 8, 2

model = keras.Sequential([keras.Input((FIELDS, DIM)), keras.layers.Flatten(), keras.layers.Dense(1)])
optimizer, cross_entropy = keras.optimizers.Adam(0.05), keras.losses.BinaryCrossentropy(from_logits=True)


@tf.function
def step(rows, labels):
    """Learn the dense layers. Returns the loss, and its gradient for the rows."""
    with tf.GradientTape() as tape:
        tape.watch(rows)
        loss = cross_entropy(labels, model(rows, training=True))
    for_rows, *for_layers = tape.gradient(loss, [rows, *model.trainable_variables])
    optimizer.apply(for_layers, model.trainable_variables)
    return loss, for_rows


if __name__ == "__main__":
    random = np.random.default_rng(0)
    with ParameterServer(DIM, shards=2, optimizer="adagrad", lr=0.1) as server, server.client(0) as client:
        for _ in range(100):
            codes = random.integers(100, size=(64, FIELDS))
            ids = codes * 10**15 + np.arange(FIELDS)
            loss, gradient = step(client.pull(ids), (codes[:, :1] % 2).astype(np.float32))
            client.push(ids, gradient.numpy())
    print("Last loss:", float(loss))
