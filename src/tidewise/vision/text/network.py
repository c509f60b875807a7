"""YOLOv3 (Redmon and Farhadi, 2018) for one class, narrow enough to train on a CPU."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise.contracts.arrays import Array
from tidewise.vision.text.boxes import ANCHORS, CELLS

REACH = (1.0, 0.6)
"""How far outside its cell a box's centre may lie, in cells across and down. A line's middle is hard to tell."""
MAX_LOG_SIZE = 4.0
PRIOR = 0.005  # the first guess that an anchor holds text


def _conv(inputs: int, outputs: int, kernel: int, stride: tuple[int, int] = (1, 1), spread: int = 1) -> nn.Module:
    padding = (kernel - 1) // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, (padding, padding * spread), (1, spread), bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.1, inplace=True),
    )


class _Residual(nn.Module):
    """`spread` dilates it sideways, so that the middle of a long line sees both ends."""

    def __init__(self, width: int, spread: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv(width, width // 2, 1), _conv(width // 2, width, 3, spread=spread))

    def forward(self, features: Tensor) -> Tensor:
        changed: Tensor = self.body(features)
        return features + changed


class Yolo(nn.Module):
    """Takes uint8 (batch, height, width, 3), with sides that are multiples of 32. Gives for each scale
    (batch, rows, columns, ANCHORS, 5): the logits of x, y, width, height and text."""

    anchors: Tensor

    def __init__(self, anchors: Array) -> None:
        super().__init__()
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32))
        self.stages = nn.ModuleList(
            [
                nn.Sequential(_conv(3, 24, 6, (4, 4)), _conv(24, 32, 3, (1, 2)), _Residual(32)),
                nn.Sequential(_conv(32, 64, 3, (2, 2)), _Residual(64), _Residual(64, 2)),
                nn.Sequential(_conv(64, 128, 3, (2, 2)), _Residual(128), _Residual(128, 2), _Residual(128, 3)),
            ]
        )
        self.merges = nn.ModuleList([_conv(32 + 16, 32, 1), _conv(64 + 48, 64, 1), _conv(128, 64, 1)])
        self.lifts = nn.ModuleList([_conv(64, 16, 1), _conv(64, 48, 1)])
        self.heads = nn.ModuleList([_conv(32, 32, 3), _conv(64, 64, 3), _conv(64, 128, 3)])
        self.outputs = nn.ModuleList([_output(width) for width in (32, 64, 128)])

    def forward(self, pictures: Tensor) -> list[Tensor]:
        features, levels = (pictures.permute(0, 3, 1, 2).float() - 128) / 64, []
        for stage in self.stages:
            levels.append(features := stage(features))
        logits: list[Tensor] = []
        for scale in reversed(range(len(CELLS))):
            if logits:
                lifted = functional.interpolate(self.lifts[scale](features), scale_factor=2.0)
                features = torch.cat([levels[scale], lifted], 1)
            features = self.merges[scale](features)
            grid = self.outputs[scale](self.heads[scale](features)).permute(0, 2, 3, 1)
            logits.insert(0, grid.reshape(grid.shape[0], grid.shape[1], grid.shape[2], ANCHORS, 5))
        return logits


def _output(width: int) -> nn.Module:
    layer = nn.Conv2d(width, ANCHORS * 5, 1)
    nn.init.normal_(layer.weight, std=0.01)
    layer.bias = nn.Parameter(torch.tensor([0, 0, 0, 0, math.log(PRIOR)] * ANCHORS))
    return layer


def decode(logits: Tensor, places: Tensor, cells: Tensor, anchors: Tensor) -> Tensor:
    """Boxes in pixels. `places` is (column, row), and `cells` and `anchors` are (width, height); all broadcast."""
    reach = logits.new_tensor(REACH)
    centres = (places + logits[..., :2].sigmoid() * (1 + 2 * reach) - reach) * cells
    halves = anchors * logits[..., 2:4].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp() / 2
    return torch.cat([centres - halves, centres + halves], -1)


def decode_all(logits: list[Tensor], anchors: Tensor) -> Tensor:
    """(batch, predictions, 4), in the order of the flattened scales."""
    boxes = []
    for scale, grid in enumerate(logits):
        rows, columns = (torch.arange(grid.shape[axis], device=grid.device) for axis in (1, 2))
        places = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1)[:, :, None].to(grid.dtype)
        boxes.append(decode(grid, places, grid.new_tensor(CELLS[scale]), anchors[scale]).flatten(1, 3))
    return torch.cat(boxes, 1)


class Served(nn.Module):
    """What is exported: every prediction's box and score."""

    def __init__(self, network: Yolo) -> None:
        super().__init__()
        self.network = network

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(pictures)
        scores = torch.cat([grid[..., 4].flatten(1) for grid in logits], 1).sigmoid()
        return decode_all(logits, self.network.anchors), scores
