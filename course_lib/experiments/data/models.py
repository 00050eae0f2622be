"""The models that the lessons and demos train."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def mlp_parameters(
    inputs: int = 64,
    hidden: int = 32,
    outputs: int = 10,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    """Starting values [w1, b1, w2, b2] for `course_lib.zero.mlp`, on `nn.Linear`'s scale."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(fan_in: int, *shape: int) -> Tensor:
        return (2 * torch.rand(shape, generator=generator, dtype=dtype) - 1) / fan_in**0.5

    return [
        uniform(inputs, hidden, inputs),
        uniform(inputs, hidden),
        uniform(hidden, outputs, hidden),
        uniform(hidden, outputs),
    ]


def mlp_net(hidden: int = 64, dropout: float = 0.0) -> nn.Module:
    """For the digits: 64 pixels in, two hidden layers, and 10 scores out."""
    middle = [nn.Linear(hidden, hidden), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), *middle, nn.Linear(hidden, 10))


def conv_net(channels: int = 8) -> nn.Module:
    """For the digits: two 3 × 3 convolutions, the first with batch normalization."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Conv2d(channels, 2 * channels, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(2 * channels * 16, 10),
    )


def deep_linear(layers: int = 12, width: int = 512) -> nn.Module:
    """For measuring: equal layers, and nearly all of its memory in parameters."""
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


class CharTransformer(nn.Module):
    """A small GPT over characters. Its output layer is tied to its embedding.

    With `recompute`, forward keeps only each block's input, and backward runs the block again.
    """

    recompute = False  # for a model that was pickled without this setting

    def __init__(
        self,
        vocabulary: int,
        context: int = 32,
        width: int = 64,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
        *,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(
                f"width must be a multiple of heads, but they are {width} and {heads}."
            )
        self.context, self.recompute = context, recompute
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        for table in (self.embedding, self.position):
            nn.init.normal_(table.weight, std=width**-0.5)  # smaller, and the blocks drown them out

    def forward(self, characters: Tensor) -> Tensor:
        """batch × length characters in, and batch × length × vocabulary scores for the next out."""
        places = torch.arange(characters.shape[1], device=characters.device)
        x = self.embedding(characters) + self.position(places)
        if self.recompute and torch.is_grad_enabled():
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
        else:
            x = self.blocks(x)
        return self.head(self.norm(x))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        # A bias on the keys would have a gradient of pure rounding error, which Adam magnifies.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))
