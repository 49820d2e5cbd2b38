"""MeshMAE's pretraining step in PyTorch, to measure against. Its features are precomputed, which favours it."""

import re

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils import benchmark

REFERENCE_LENGTH = 256
# Substitutions that turn the name of a Flax parameter into the name in the PyTorch baseline.
TORCH_NAMES = {
    r"encoder\.patch\.": "patch.0.",
    r"encoder\.patch_norm": "patch.1",
    r"encoder\.position\.mlp": "position",
    r"decoder\.position\.mlp": "decoder_position",
    r"encoder\.transformer\.norm": "encoder.{depth}",
    r"\.transformer\.block_": ".",
    r"^decoder\.(transformer\.)?(?=\D)": "",
    r"fc1": "0",
    r"fc2": "2",
    r"(kernel|scale)$": "weight",
}


def get_torch_name(flax_name: str, depth: int) -> str:
    for pattern, replacement in TORCH_NAMES.items():
        flax_name = re.sub(pattern, replacement.format(depth=depth), flax_name)
    return flax_name


def make_mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.heads, self.fused = heads, fused
        self.norm1, self.qkv, self.proj = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.mlp = nn.LayerNorm(width), make_mlp(width, 4 * width, width)

    def forward(self, x: torch.Tensor, first_output: int = 0) -> torch.Tensor:
        """Only the tokens from `first_output` on are computed."""
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            attended = functional.scaled_dot_product_attention(query[:, :, first_output:], key, value)
        else:
            attended = (query[:, :, first_output:] @ key.mT * key.shape[-1] ** -0.5).softmax(-1) @ value
        x = x[:, first_output:] + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Chamfer(nn.Module):
    def forward(self, predicted: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        squares = sum((predicted[..., :, None, axis] - targets[..., None, :, axis]).square() for axis in range(3))
        return sum(squares.min(axis).values.clamp(min=1e-12).sqrt().mean() for axis in (-1, -2))


class MeshMae(nn.Module):
    def __init__(self, size, tuned: bool) -> None:
        super().__init__()
        width, decoder_width, self.tuned = size.width, size.decoder_width, tuned
        self.patch = nn.Sequential(nn.Linear(640, width), nn.LayerNorm(width))
        self.position, self.decoder_position = make_mlp(3, 128, width), make_mlp(3, 128, decoder_width)
        self.encoder = nn.Sequential(*(Block(width, size.heads, tuned) for _ in range(size.depth)), nn.LayerNorm(width))
        self.embed, self.mask_token = nn.Linear(width, decoder_width), nn.Parameter(torch.zeros(decoder_width))
        self.decoder = nn.ModuleList(Block(decoder_width, size.decoder_heads, tuned) for _ in range(size.decoder_depth))
        self.norm, self.features, self.offsets = (
            nn.LayerNorm(decoder_width),
            nn.Linear(decoder_width, 640),
            nn.Linear(decoder_width, 135),
        )
        self.chamfer = Chamfer()

    def forward(
        self, features: torch.Tensor, centres: torch.Tensor, offsets: torch.Tensor, patches: int
    ) -> torch.Tensor:
        """Half of the real patches are masked. Any padding stays visible, as in the reference."""
        noise = torch.rand(centres.shape[:2], device=centres.device)
        noise[:, patches:] = -1
        order = noise.argsort(1)[..., None]
        return self.compute_loss(*(values.take_along_dim(order, 1) for values in (features, centres, offsets)), patches)

    def compute_loss(
        self, features: torch.Tensor, centres: torch.Tensor, offsets: torch.Tensor, patches: int
    ) -> torch.Tensor:
        """The last `patches // 2` patches are the masked ones."""
        visible = centres.shape[1] - patches // 2
        x = self.embed(self.encoder(self.patch(features[:, :visible]) + self.position(centres[:, :visible])))
        mask_tokens = self.mask_token.to(x.dtype).expand(len(x), patches // 2, -1)
        x = torch.cat([x, mask_tokens], 1) + self.decoder_position(centres)
        for block in self.decoder[:-1]:
            x = block(x)
        x = self.norm(self.decoder[-1](x, visible) if self.tuned else self.decoder[-1](x)[:, visible:])

        predicted, targets = self.offsets(x).float().unflatten(-1, (45, 3)), offsets[:, visible:].unflatten(-1, (45, 3))
        chamfer = self.chamfer(predicted, targets)
        return functional.mse_loss(self.features(x).float(), features[:, visible:]) + 0.5 * chamfer


def compile_blocks(model: MeshMae, dynamic: bool) -> MeshMae:
    """For a CPU, which has no launches to save. Equal blocks share one compilation."""
    for module in model.modules():
        if isinstance(module, Block | Chamfer):
            module.compile(dynamic=dynamic)
    return model


def measure_matmul_rate(dtype: str) -> float:
    """Returns PyTorch's FLOP/s on large square products."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
    timer = benchmark.Timer("matrix @ matrix", globals={"matrix": matrix}, num_threads=torch.get_num_threads())
    return 2 * size**3 / timer.timeit(5).median


class TorchStep:
    """`form` is "padded", as the reference is; or unpadded and fused, either "eager" or "compiled"."""

    def __init__(self, size, features: np.ndarray, vertices: np.ndarray, form: str, dtype: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.set_float32_matmul_precision("high" if self.device == "cuda" else "highest")  # as JAX does
        tuned, self.patches, self.uses_bfloat16 = form != "padded", features.shape[1], dtype == "bfloat16"
        centres = vertices.mean(axis=2, keepdims=True)
        padding = (0, 0, 0, 0 if tuned else REFERENCE_LENGTH - self.patches)
        self.inputs = [
            functional.pad(torch.tensor(values).flatten(2), padding).to(self.device)
            for values in (features, centres, vertices - centres)
        ]
        self.model = MeshMae(size, tuned).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, weight_decay=0.05, fused=tuned or None)
        torch.compiler.reset()
        if form == "compiled" and self.device == "cuda":
            self.model.compile(dynamic=False, mode="reduce-overhead")
        elif form == "compiled":
            compile_blocks(self.model, dynamic=False)

    def __call__(self) -> "TorchStep":
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, self.uses_bfloat16):
            loss = self.model(*self.inputs, self.patches)
        loss.backward()
        self.optimizer.step()
        return self

    def block_until_ready(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
