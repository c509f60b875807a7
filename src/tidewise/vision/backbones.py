"""Pretrained networks that give local features, by Hugging Face name or from a folder. Only safetensors are read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from tidewise._errors import InputError

CONFIG, WEIGHTS, PREPROCESSING = "config.json", "model.safetensors", "preprocessor_config.json"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STAGES = 3  # of a ResNet's four: the last has a quarter of the places, and knows kinds better than instances


class Backbone(nn.Module):
    """From uint8 (batch, height, width, 3) to `features` (batch, rows, columns, channels)."""

    def __init__(self, body: nn.Module, mean: Any, std: Any) -> None:
        super().__init__()
        self.body = body.eval().requires_grad_(False)
        self.mean, self.std = (nn.Buffer(255 * torch.tensor(each).view(-1, 1, 1)) for each in (mean, std))

    def forward(self, pictures: Tensor) -> tuple[Tensor]:
        return (self.body((pictures.permute(0, 3, 1, 2).float() - self.mean) / self.std),)


def load_backbone(name: str) -> Backbone:
    try:
        folder = _folder_of(name)
        config = json.loads((folder / CONFIG).read_bytes()) if (folder / CONFIG).is_file() else {}
        if "model_type" not in config:
            stated = config.get("pretrained_cfg", {})
            body = _ResNet(load_file(folder / WEIGHTS))
            return Backbone(body, stated.get("mean", IMAGENET[0]), stated.get("std", IMAGENET[1]))
        stated = json.loads((folder / PREPROCESSING).read_bytes()) if (folder / PREPROCESSING).is_file() else {}
        return Backbone(
            _Transformers(folder), stated.get("image_mean", IMAGENET[0]), stated.get("image_std", IMAGENET[1])
        )
    except ModuleNotFoundError:
        raise
    except Exception as error:  # the hub and the libraries raise many kinds
        raise InputError(
            f"cannot load the backbone {name}: {(str(error).strip() or repr(error)).splitlines()[0]}. Expected a timm "
            f"ResNet, or a transformers ResNet, ViT or DINOv2: by Hugging Face name, or as a folder with {WEIGHTS}"
        ) from error


def _folder_of(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(name, CONFIG)).parent
    hf_hub_download(name, WEIGHTS)
    if "model_type" in json.loads((folder / CONFIG).read_bytes()):
        hf_hub_download(name, PREPROCESSING)
    return folder


class _ResNet(nn.Module):
    """He et al. (2016), with the depth and the kind of block that the weights show."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        if "layer1.0.conv1.weight" not in weights or "conv1.weight" not in weights:
            raise ValueError("its weights are not a plain ResNet's")
        layers = [_conv(weights, "conv1", "bn1", 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        for stage in range(1, STAGES + 1):
            count = len({key.split(".")[1] for key in weights if key.startswith(f"layer{stage}.")})
            layers += (_Block(weights, f"layer{stage}.{k}", 2 if stage > 1 and not k else 1) for k in range(count))
        self.layers = nn.Sequential(*layers)

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.layers(pixels)
        return features.permute(0, 2, 3, 1)


class _Block(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], name: str, stride: int) -> None:
        super().__init__()
        parts = {key.removeprefix(f"{name}.").split(".")[0] for key in weights if key.startswith(f"{name}.")}
        if others := parts - {"conv1", "conv2", "conv3", "bn1", "bn2", "bn3", "downsample"}:
            raise ValueError(f"a plain ResNet's blocks have no {min(others)!r}")
        strides = (1, stride, 1) if "conv3" in parts else (stride, 1)
        convs = [_conv(weights, f"{name}.conv{k}", f"{name}.bn{k}", each) for k, each in enumerate(strides, 1)]
        self.body = nn.Sequential(*[layer for conv in convs for layer in (conv, nn.ReLU())][:-1])
        shortcut = f"{name}.downsample.0", f"{name}.downsample.1"
        self.shortcut = _conv(weights, *shortcut, stride) if "downsample" in parts else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(self.body(features) + self.shortcut(features))


def _conv(weights: Mapping[str, Tensor], conv: str, norm: str, stride: int) -> nn.Module:
    outputs, inputs, kernel, _ = weights[f"{conv}.weight"].shape
    layers = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    for layer, name in zip(layers, (conv, norm), strict=True):
        keys = layer.state_dict().keys() - {"num_batches_tracked"}
        layer.load_state_dict({key: weights[f"{name}.{key}"] for key in keys}, strict=False)
    return nn.Sequential(*layers)


class _Transformers(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        import transformers

        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        options: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False, "attn_implementation": "eager"}
        self.model = transformers.AutoModel.from_pretrained(folder, **options).float()
        if self.model.config.model_type not in ("resnet", "vit", "dinov2", "dinov2_with_registers"):
            raise ValueError(f"it is a {self.model.config.model_type}")

    def forward(self, pixels: Tensor) -> Tensor:
        config = self.model.config
        if config.model_type == "resnet":
            features: Tensor = self.model(pixels, output_hidden_states=True).hidden_states[STAGES]
            return features.permute(0, 2, 3, 1)
        options = {"interpolate_pos_encoding": True} if config.model_type == "vit" else {}
        tokens: Tensor = self.model(pixels, **options).last_hidden_state
        places = tokens[:, 1 + getattr(config, "num_register_tokens", 0) :]
        rows, columns = pixels.shape[2] // config.patch_size, pixels.shape[3] // config.patch_size
        return places.reshape(-1, rows, columns, config.hidden_size)
