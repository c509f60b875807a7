import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from safetensors.torch import save_file

from tests.vision.drawings import page, product, seen
from tidewise.vision import Describer
from tidewise.vision.backbones import load_backbone
from tidewise.vision.local import backbone_graph
from tidewise.vision.running import Graph
from tidewise.vision.search.training import epoch_of
from tidewise.vision.search.vlad import CLUSTERS, GROUPS, SHARPNESS, NetVlad, NextVlad, Vlad

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", [Vlad, NetVlad, NextVlad])
@torch.no_grad()
def test_each_pooling_is_its_papers_sum(kind):
    torch.manual_seed(0)
    pool, features = kind(torch.randn(300, 8) / 3), torch.randn(20, 8) / 3
    sums = torch.zeros_like(pool.centres)
    for feature in features:
        if kind is Vlad:
            parts = [(feature, torch.eye(CLUSTERS)[(feature - pool.centres).norm(dim=1).argmin()])]
        elif kind is NetVlad:
            parts = [(feature, (-SHARPNESS / 2 * (feature - pool.centres).square().sum(1)).softmax(0))]
        else:
            wide = pool.expand(feature)
            shares = (SHARPNESS * pool.assign(wide)).view(GROUPS, -1).softmax(1) * pool.attend(wide).sigmoid()[:, None]
            parts = zip(wide.view(GROUPS, -1), shares, strict=True)
        for part, share in parts:
            sums += share[:, None] * (part - pool.centres)
    wanted = sums / (CLUSTERS * (sums.square().sum(1, keepdim=True) + 0.01)).sqrt()
    assert torch.allclose(pool(features[None])[0], wanted.flatten(), atol=1e-5)


def test_an_epoch_holds_every_picture_once_among_others_of_its_product():
    products = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 4))
    batches = list(epoch_of(products, np.random.default_rng(0)))
    assert sorted(np.concatenate(batches)) == list(range(400))
    assert all(len(set(products[rows])) <= len(rows) / 4 + 2 for rows in batches)


@pytest.mark.parametrize("kind", ["vlad", "netvlad", "nextvlad"])
def test_training_learns_and_search_finds_the_product(tidewise, products, backbone, kind):
    status, _, error = tidewise(
        "images", "train", kind, products, "--out", "model", "--backbone", backbone, "--side", 96, "--epochs", 40
    )
    losses = [float(line.split()[-1]) for line in error.splitlines() if line.startswith("Epoch")]
    assert status == 0 and losses[-1] < 0.85 * losses[0]
    for number in range(12):
        seen(product(number), 5000 + number).save(f"{number}.png")
    _, out, _ = tidewise("images", "search", products, *(f"{k}.png" for k in range(12)), "--model", "model", "--json")
    assert sum(Path(found[0]["path"]).parent.name == f"p{k}" for k, found in enumerate(json.loads(out))) >= 8


def test_a_smaller_descriptor_is_the_leading_part_of_the_whole(search_model):
    describer = Describer(search_model)
    whole, part = describer.describe(product(0)), describer.describe(product(0), dim=32)
    assert whole.shape == (256,) and part == pytest.approx(whole[:32] / np.linalg.norm(whole[:32]), abs=1e-6)
    assert describer.describe(product(0), side=96) @ whole > describer.describe(product(1), side=96) @ whole
    with pytest.raises(ValueError, match="1 to 256"):
        describer.describe(product(0), dim=257)


def test_the_example_takes_its_sizes_from_knobs(text_model, search_model, products, monkeypatch):
    for name, value in {"TEXT_MODEL": text_model, "SEARCH_MODEL": search_model, "CATALOGUE": products}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("TARGET_MS", "20000")
    with TestClient(runpy.run_path(ROOT / "examples" / "creatives.py")["app"]) as client:
        body = (products / "p3" / "0.jpg").read_bytes()
        calm, hurried = (client.post("/check", content=body, headers=h).json() for h in ({}, {"grpc-timeout": "1n"}))
        assert client.post("/check", content=b"no").status_code == 422
    assert [(each["side"], each["dim"], each["product"]) for each in (calm, hurried)] == [
        (608, 256, "p3"),
        (416, 32, "p3"),
    ]


@pytest.mark.parametrize("kind", ["Dinov2", "ViT", "ResNet"])
def test_a_transformers_backbone_runs_from_onnx_at_any_size(tmp_path, kind):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
    sizes = sizes if kind != "ResNet" else {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes)).save_pretrained(tmp_path)
    pixels = np.array(page(0)[0])
    features = Graph(backbone_graph(str(tmp_path)), "features")(pixels)[0]
    assert features.shape == (5, 6, 16)
    assert features == pytest.approx(
        load_backbone(str(tmp_path))(torch.from_numpy(pixels)[None])[0][0].numpy(), abs=1e-3
    )


@pytest.mark.parametrize("block", ["basic", "bottleneck"])
def test_timms_resnet_weights_give_what_transformers_own_resnet_does(tmp_path, block):
    from transformers import ResNetConfig, ResNetModel

    model = ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 16], depths=[2] * 4, layer_type=block))
    model(torch.randn(2, 3, 64, 64))  # moves the running statistics
    model.save_pretrained(tmp_path / "theirs")
    names = {
        r"embedder.embedder.convolution": "conv1",
        r"embedder.embedder.normalization": "bn1",
        r"encoder.stages.(\d).layers": lambda found: f"layer{int(found[1]) + 1}",
        r"layer\.(\d).convolution": lambda found: f"conv{int(found[1]) + 1}",
        r"layer\.(\d).normalization": lambda found: f"bn{int(found[1]) + 1}",
        r"shortcut.convolution": "downsample.0",
        r"shortcut.normalization": "downsample.1",
    }
    weights = model.state_dict()
    for old, new in names.items():
        weights = {re.sub(old, new, key): tensor for key, tensor in weights.items()}
    save_file(weights, tmp_path / "model.safetensors")
    pixels = torch.from_numpy(np.array(product(0)))[None]
    ours, theirs = (load_backbone(str(folder))(pixels)[0] for folder in (tmp_path, tmp_path / "theirs"))
    assert ours.std() > 0.01 and torch.allclose(ours, theirs, atol=1e-5)


def test_bad_input_is_refused(tidewise, products, pages, tmp_path):
    for arguments, message in [
        ((pages,), "a folder of its own"),
        ((), "needs DATA"),
        ((products, "--steps", 5), "takes no --steps"),
        ((products, "--backbone", pages), "cannot load the backbone"),
    ]:
        status, _, error = tidewise("images", "train", "nextvlad", *arguments, "--out", tmp_path / "model")
        assert status == 2 and message in error


def test_the_stored_example_opens():
    described = Describer(ROOT / "tests" / "stored" / "search").describe(Image.new("RGB", (9, 9), (30, 40, 0)))
    assert described == pytest.approx([0.6, 0.8, 0])
