"""The network: an embedding, a stack of blocks, and a head that scores the next token."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.attention import Attention
from model.config import ModelConfig
from model.kernels import Attend
from model.positions import Rope, rope_table, sinusoids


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
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config, layer)
        self.feed_forward_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.feed_forward = FeedForward(config)
        self.dropout_rate = config.dropout

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rope, attend))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))

    def dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout_rate) if self.training and self.dropout_rate else x


class GPT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # Given a weight, nn.Embedding skips its random initialisation, which slows loading.
        table = torch.zeros(config.vocab, config.width)
        self.embedding = nn.Embedding(config.vocab, config.width, _weight=table)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.head = nn.Linear(config.width, config.vocab, bias=False)
        if config.tied:
            self.head.weight = self.embedding.weight
        if not self.embedding.weight.is_meta:  # a checkpoint is loaded into meta tensors
            self.initialise()

    @torch.no_grad()
    def initialise(self) -> None:
        """Whatever writes to the residual stream or the logits starts at zero."""
        for name, weight in self.named_parameters():
            if name.endswith(("output.weight", "down.weight", "head.weight")):
                weight.zero_()
            elif name == "embedding.weight":
                weight.normal_()
            elif weight.ndim == 2:
                weight.normal_(std=weight.size(1) ** -0.5)
        if self.config.tied:  # or each token would give itself a logit as large as the width
            self.norm.weight.fill_(1 / self.config.width)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: Attend | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Token ids [batch, tokens] to logits [batch, tokens, vocab].

        Training, validation, decoding and inspection all come through here. To continue a text,
        pass the new tokens' `positions`, and `cache.open_step(positions)` as `attend`.
        """
        config = self.config
        rope = None
        if positions is None:
            positions = torch.arange(ids.size(1), device=ids.device)[None]
        x = self.embedding(ids)  # [batch, tokens, width]
        if config.positions == "sinusoidal":
            x = x + sinusoids(positions, config.width, config.rope_base).type_as(x)
        elif config.positions == "rope":
            rope = rope_table(positions, config.key_dim, config.rope_base)
        for block in self.blocks:
            x = block(x, rope, attend)
        if last_only:
            x = x[:, -1:]
        return self.head(self.norm(x))

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and afterwards restore each module's mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
