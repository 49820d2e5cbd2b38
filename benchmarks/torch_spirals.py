"""The spiral autoencoder in plain PyTorch: gather each spiral, and pool by a cumulative sum along it."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from meshmae_jax.spec import SpiralSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _make_index_tensor(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.long, device=DEVICE)


def _gather(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return x.index_select(1, table.reshape(-1)).reshape(len(x), *table.shape, -1)


class Static(nn.Module):
    def __init__(self, inputs: int, outputs: int, spirals: np.ndarray, size: int) -> None:
        super().__init__()
        self.local, self.linear = _make_index_tensor(spirals[:, :size]), nn.Linear(size * inputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(_gather(x, self.local).flatten(2))


class Adaptive(Static):
    def __init__(self, inputs: int, outputs: int, spirals: np.ndarray, size: int, pooled: int) -> None:
        super().__init__(inputs, outputs, spirals, size)
        self.long, self.norm = _make_index_tensor(spirals[:, :pooled]), nn.GroupNorm(4, inputs)
        self.first, self.last = nn.Linear(inputs // 4, inputs // 4), nn.Linear(inputs // 4, inputs // 4)
        self.gate, self.length = nn.Linear(inputs, inputs), nn.Linear(inputs, 1)
        self.weights = nn.Parameter(0.1 * torch.randn(len(spirals), size, 1))
        self.scales = nn.Parameter(torch.full((4, inputs), 0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.scales[0] * self.first(x.unflatten(2, (4, -1))).flatten(2)
        x = x + self.scales[1] * self.gate(x) * (self.weights * _gather(x, self.local)).sum(2)
        along, longest = _gather(x, self.long), self.long.shape[1]
        lengths = (longest * self.length(along.mean(2)).abs()).clamp(max=longest - 1)
        ends = torch.stack([lengths.floor(), lengths.ceil()], 2).long().expand(-1, -1, -1, x.shape[2])
        pooled = torch.lerp(*along.cumsum(2).gather(2, ends).unbind(2), lengths.frac())
        x = x + self.scales[2] * self.norm(pooled.mT).mT
        return super().forward(x + self.scales[3] * self.last(x.unflatten(2, (4, -1))).flatten(2))


class Autoencoder(nn.Module):
    def __init__(self, spec: SpiralSpec) -> None:
        super().__init__()
        model, template, widths = spec.model, spec.template, spec.model.widths

        def make_layer(level: int, inputs: int) -> nn.Module:
            shape = inputs, widths[level], template.spirals[level], model.kernel_size
            return (
                Adaptive(*shape, model.compute_pooled_length(level, template))
                if model.is_adaptive(level)
                else Static(*shape)
            )

        self.encoder = nn.ModuleList(map(make_layer, range(4), [3, *widths]))
        self.decoder = nn.ModuleList(map(make_layer, range(4), [*widths[1:], widths[-1]]))
        flat = template.level_sizes[-1] * widths[-1]
        self.bottleneck = nn.Sequential(nn.Linear(flat, model.latent), nn.Linear(model.latent, flat))
        self.last = Static(widths[0], 3, template.spirals[0], model.kernel_size)
        self.poolings = [
            (_make_index_tensor(kept), _make_index_tensor(corners), torch.tensor(weights[..., None], device=DEVICE))
            for kept, corners, weights in template.poolings
        ]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer, (kept, _, _) in zip(self.encoder, self.poolings, strict=True):
            x = functional.elu(layer(x)).index_select(1, kept)
        x = self.bottleneck(x.flatten(1)).reshape(x.shape)
        for layer, (_, corners, weights) in zip(self.decoder[::-1], self.poolings[::-1], strict=True):
            x = functional.elu(layer((weights * _gather(x, corners)).sum(2)))
        return self.last(x)


class TorchStep:
    def __init__(self, spec: SpiralSpec, positions: np.ndarray) -> None:
        self.model = Autoencoder(spec).to(DEVICE)
        self.x = torch.tensor(
            (positions - spec.position_mean) / spec.position_scale, dtype=torch.float32, device=DEVICE
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)

    def __call__(self) -> float:
        self.optimizer.zero_grad()
        loss = functional.l1_loss(self.model(self.x), self.x)
        loss.backward()
        self.optimizer.step()
        return loss.item()
