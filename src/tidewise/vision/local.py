"""A backbone's local features, on ONNX Runtime. Its graph is exported once, and kept in the cache."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from tidewise.contracts.arrays import Array
from tidewise.contracts.durable import cache_folder, digest, replacing

FEATURES = "features"
GRAPH_VERSION = 1
WIDTH, WHITENED_PICTURES = 64, 200


def backbone_graph(name: str) -> Path:
    """A folder is known by its files, and a name on the hub by the name alone, so that it works offline later."""
    files = sorted(file for kind in ("*.json", "*.safetensors") for file in Path(name).glob(kind))
    key = hashlib.sha256(repr((GRAPH_VERSION, list(map(digest, files)) or name)).encode()).hexdigest()
    path = cache_folder() / f"backbone-{key[:16]}.onnx"
    if not path.is_file():
        from tidewise.vision.backbones import load_backbone
        from tidewise.vision.export import graph_of

        graph = graph_of(load_backbone(name), FEATURES)
        with replacing(path) as draft:
            draft.write_bytes(graph)
    return path


def squared(picture: Image.Image, side: int) -> Array:
    """Stretched and not cropped: all of a creative counts."""
    return np.asarray(picture.resize((side, side), Image.Resampling.BICUBIC))


def whitening_of(sample: Array) -> tuple[Array, Array]:
    """The mean, and the (channels, WIDTH) axes that give features like those in `sample` unit variance."""
    sample = sample.reshape(-1, sample.shape[-1])
    centred = sample - (mean := sample.mean(0))
    variances, axes = np.linalg.eigh(centred.T @ centred / len(sample))
    return mean, np.ascontiguousarray((axes / np.sqrt(variances.clip(1e-4 * variances[-1] + 1e-9)))[:, -WIDTH:])
