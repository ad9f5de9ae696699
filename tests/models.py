"""A small language model whose FLOPs are known."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, WORDS = 32, 4, 50


class Block(nn.Module):
    def __init__(self, is_fused, dropout):
        super().__init__()
        self.is_fused = is_fused
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.mT).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """`checkpoints` is "", "plain" or "reentrant"."""

    def __init__(self, layers=3, is_fused=True, dropout=0.0, checkpoints=""):
        super().__init__()
        self.checkpoints = checkpoints
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(is_fused, dropout) for _ in range(layers))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            is_reentrant = self.checkpoints == "reentrant"
            x = checkpoint(block, x, use_reentrant=is_reentrant) if self.checkpoints else block(x)
        return self.head(x)

    def flops(self, batch, length):
        """The formula of the PaLM paper, for a forward and a backward pass."""
        layers = len(self.blocks)
        weights = 12 * layers * WIDTH**2 + WIDTH * WORDS
        return batch * length * (6 * weights + 12 * layers * WIDTH * length)


def gradients(model):
    grads = [getattr(p.grad, "to_local", lambda p=p: p.grad)() for p in model.parameters()]
    return torch.cat([each.flatten() for each in grads]).tolist()
