"""The transformer ranker. Every field is a token, and so is every member of a history."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise.contracts.spec import Spec
from tidewise.train.settings import TransformerSettings

EXPANSION = 4
INPUT_GAIN = 4.0  # embeddings are small, and must stand out from the places'
PLACE_SCALE = 0.1


class Transformer(nn.Module):
    """One of `stages` stages of it. A layer starts alike, and has the same name, in whichever stage it is."""

    def __init__(self, spec: Spec, settings: TransformerSettings, stage: int = 0, stages: int = 1) -> None:
        super().__init__()
        own = range(stage * settings.layers // stages, (stage + 1) * settings.layers // stages)

        def seeded(number: int, make: Callable[[Spec, TransformerSettings], nn.Module]) -> nn.Module:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(settings.seed * 1024 + number)
                return make(spec, settings)

        self.entry = seeded(0, Entry) if stage == 0 else nn.Identity()
        self.blocks = nn.ModuleDict({str(layer): seeded(2 + layer, Block) for layer in own})
        self.head = seeded(1, Head) if stage == stages - 1 else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.entry(tokens)
        for block in self.blocks.values():
            tokens = block(tokens)
        logits: Tensor = self.head(tokens)
        return logits


class Entry(nn.Module):
    """A token also gets its product with the candidate's embedding, so that likeness shows from the first layer."""

    def __init__(self, spec: Spec, settings: TransformerSettings) -> None:
        super().__init__()
        names = [feature.name for feature in spec.features for _ in range(feature.fields)]
        liked = next((each.like for each in spec.features if each.kind == "history" and each.like), None)
        self._candidate = names.index(liked) if liked else None
        self.project = nn.Linear(settings.dim * (2 if liked else 1), settings.width, bias=False)
        self.places = nn.Parameter(torch.randn(spec.fields, settings.width) * PLACE_SCALE)

    def forward(self, fields: Tensor) -> Tensor:
        fields = INPUT_GAIN * fields
        if self._candidate is not None:
            fields = torch.cat([fields, fields * fields[:, self._candidate, None]], 2)
        tokens: Tensor = self.places + self.project(fields)
        return tokens


class Block(nn.Module):
    """Attention and a perceptron, each after a norm. Tensor parallelism splits `qkv` and `up` by their outputs."""

    def __init__(self, spec: Spec, settings: TransformerSettings) -> None:
        super().__init__()
        width, self._head_width = settings.width, settings.width // settings.heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, EXPANSION * width, bias=False)
        self.down = nn.Linear(EXPANSION * width, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        mixed, length = self.qkv(self.first_norm(tokens)), int(tokens.shape[1])
        heads = mixed.reshape(-1, length, int(mixed.shape[2]) // (3 * self._head_width), 3, self._head_width)
        attended = functional.scaled_dot_product_attention(*heads.permute(3, 0, 2, 1, 4).unbind())
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(tokens, self.down(functional.relu(self.up(self.second_norm(tokens)))))


class Head(nn.Module):
    """Each label's output, from the mean of the histories' tokens and the mean of the others'."""

    shares: Tensor

    def __init__(self, spec: Spec, settings: TransformerSettings) -> None:
        super().__init__()
        past = torch.tensor([feature.kind == "history" for feature in spec.features for _ in range(feature.fields)])
        groups = torch.stack([past, ~past]).float()
        self.register_buffer("shares", groups / groups.sum(1, keepdim=True).clamp(min=1), persistent=False)
        self.norm, self.logit = nn.LayerNorm(settings.width), nn.Linear(2 * settings.width, len(spec.labels) or 1)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.logit((self.shares @ self.norm(tokens)).flatten(1)).float()
        return logits if self.logit.out_features > 1 else logits[:, 0]
