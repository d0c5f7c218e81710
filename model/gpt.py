"""The network: an embedding, a stack of blocks, and a head that scores the next token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from configs.settings import ModelConfig
from model.attention import Attend, Attention
from model.norm import RMSNorm
from model.positions import Rotation, rotation, sinusoids


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.feed_forward, bias=False)
        self.up = nn.Linear(config.width, config.feed_forward, bias=False)
        self.down = nn.Linear(config.feed_forward, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config, layer)
        self.feed_forward_norm = RMSNorm(config.width, config.norm_eps)
        self.feed_forward = FeedForward(config)
        self.dropout_rate = config.dropout

    def forward(self, x: Tensor, turn: Rotation | None, attend: Attend | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), turn, attend))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))

    def dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout_rate) if self.training and self.dropout_rate else x


class GPT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # Handed a weight, nn.Embedding skips its own random start, which is slow to load over.
        table = torch.zeros(config.vocab, config.width)
        self.embedding = nn.Embedding(config.vocab, config.width, _weight=table)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.head = nn.Linear(config.width, config.vocab, bias=False)
        self.tie()
        if not table.is_meta:
            self.initialise()

    def tie(self) -> None:
        if self.config.tied:
            self.head.weight = self.embedding.weight

    @torch.no_grad()
    def initialise(self) -> None:
        """Whatever writes to the residual stream or the logits starts at zero."""
        for name, weight in self.named_parameters():
            if name.endswith(("output.weight", "down.weight", "head.weight")):
                weight.zero_()
            elif weight.ndim == 2:
                weight.normal_(std=1 if name == "embedding.weight" else weight.size(1) ** -0.5)
        if self.config.tied:  # unit-sized embeddings would give huge logits
            self.norm.weight.fill_(1 / self.config.width**0.5)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: Attend | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Token ids [batch, tokens] to logits [batch, tokens, vocab].

        To continue a text, pass the new tokens' `positions`, and `cache.open(positions)`.
        """
        x = self.features(ids, positions, attend)
        return self.head(x[:, -1:] if last_only else x)

    def features(
        self, ids: Tensor, positions: Tensor | None = None, attend: Attend | None = None
    ) -> Tensor:
        config, turn = self.config, None
        if positions is None:
            positions = torch.arange(ids.size(1), device=ids.device)[None]
        x = self.embedding(ids)
        if config.positions == "sinusoidal":
            x = x + sinusoids(positions, config.width, config.rope_base).type_as(x)
        elif config.positions == "rope":
            turn = rotation(positions, config.key_dim, config.rope_base)
        for block in self.blocks:
            x = block(x, turn, attend)
        return self.norm(x)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device
