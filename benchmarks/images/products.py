"""Same-product search on products unseen in training, and training's speed beside a plain loop, in CPU time."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import faiss
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.images.duplicates import grocery
from tidewise.cli.images import BACKBONE
from tidewise.vision import Describer
from tidewise.vision.backbones import load_backbone
from tidewise.vision.local import FEATURES, backbone_graph, squared
from tidewise.vision.pictures import open_picture
from tidewise.vision.running import Graph
from tidewise.vision.search.training import BATCH, Head, SearchJob, Whitening, contrastive_loss, train_describer
from tidewise.vision.workers import Workers

SIDE, EPOCHS = 224, 10


def mean_average_precision(descriptors, products):
    """Each picture is a query among all the others."""
    descriptors = np.array(descriptors, np.float32)
    faiss.normalize_L2(descriptors)
    _, rows = faiss.knn(descriptors, descriptors, len(descriptors), faiss.METRIC_INNER_PRODUCT)
    others = rows[rows != np.arange(len(rows))[:, None]].reshape(len(rows), -1)
    hits = products[others] == products[:, None]
    return ((hits.cumsum(1) / np.arange(1, hits.shape[1] + 1) * hits).sum(1) / hits.sum(1)).mean()


def plain_rate(paths, name, epochs):
    """The same head, loss and batch. Its start is not counted, and all its epochs cost the same."""

    class Pictures(Dataset):
        def __getitem__(self, row):
            return np.array(Image.open(paths[row]).convert("RGB").resize((SIDE, SIDE))), folders.index(
                paths[row].parent
            )

        def __len__(self):
            return len(paths)

    folders, backbone = sorted({path.parent for path in paths}), load_backbone(name)
    loader = DataLoader(Pictures(), BATCH, shuffle=True)
    (sample,) = backbone(next(iter(loader))[0])
    whitening = Whitening(sample.numpy())
    head = Head("nextvlad", whitening(sample))
    optimizer, start_s = head.optimizer(), time.process_time()
    for _ in range(epochs):
        for pixels, products in loader:
            with torch.no_grad():
                features = whitening(backbone(pixels)[0])
            optimizer.zero_grad()
            contrastive_loss(head(features), products).backward()
            optimizer.step()
    return epochs * len(paths) / (time.process_time() - start_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--plain-epochs", type=int, default=EPOCHS, help="how many of the plain loop's to time")
    options = parser.parse_args()
    paths = grocery(options.data, None)
    torch.set_num_threads(1)
    unseen = sorted({path.parent for path in paths})[2::3]
    learned, held = ([path for path in paths if (path.parent in unseen) == wanted] for wanted in (False, True))
    pictures, products = list(map(open_picture, held)), np.array([path.parent.name for path in held])
    print(f"Learning from {len(learned)} pictures; searching {len(held)} of {len(unseen)} other products")
    backbone = Graph(backbone_graph(options.backbone), FEATURES)
    means = [backbone(squared(picture, SIDE))[0].mean((0, 1)) for picture in pictures]
    print(f"mean pooling, untrained: mAP {mean_average_precision(means, products):.3f}")
    for pooling in ("mean", "vlad", "netvlad", "nextvlad"):
        with TemporaryDirectory() as out:
            start_s = time.process_time()
            model = train_describer(SearchJob(Path(out), learned, pooling, options.backbone, EPOCHS, SIDE), Workers())
            rate, describer = EPOCHS * len(learned) / (time.process_time() - start_s), Describer(out)
        for side in (SIDE, 160, 128) if pooling == "nextvlad" else (SIDE,):
            start_s = time.process_time()
            found = np.array([describer.describe(picture, side) for picture in pictures])
            each_ms = (time.process_time() - start_s) / len(held) * 1000
            dims = (model.dim // divisor for divisor in (1, 2, 4, 8))
            figures = ", ".join(f"{mean_average_precision(found[:, :dim], products):.3f} at {dim}" for dim in dims)
            print(f"{pooling}, side {side}: mAP {figures}; {each_ms:.0f} CPU-ms a picture", flush=True)
    plain = plain_rate(learned, options.backbone, options.plain_epochs)
    print(f"NeXtVLAD training, start to export: {rate:.0f} images/s; plain loop {plain:.1f} ({rate / plain:.1f}x)")


if __name__ == "__main__":
    main()
