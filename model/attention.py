"""The multi-head attention layer: project, rotate, attend, project back."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from configs.settings import ModelConfig
from model.formula import textbook
from model.kernels import causal_attention
from model.norm import RMSNorm
from model.positions import Rotation, rotate, rotation
from model.visibility import causal_mask

# (layer, query, key, value) -> output. The cache and the inspector step in through this.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.sizes = [
            config.heads * config.key_dim,
            config.kv_heads * config.key_dim,
            config.kv_heads * config.value_dim,
        ]
        # The Q, K and V projections, stacked so that they cost one matrix product.
        self.query_key_value = nn.Linear(config.width, sum(self.sizes), bias=False)
        self.output = nn.Linear(config.heads * config.value_dim, config.width, bias=False)
        if config.qk_norm:
            self.query_norm = RMSNorm(config.key_dim, config.norm_eps)
            self.key_norm = RMSNorm(config.key_dim, config.norm_eps)

    def forward(
        self,
        x: Tensor,
        turn: Rotation | None = None,
        attend: Attend | None = None,
        *,
        causal: bool = True,
        mask: Tensor | None = None,
    ) -> Tensor:
        """[batch, tokens, width] to the same. `causal` and `mask` are for studying it alone."""
        config, (batch, length, _) = self.config, x.shape
        query, key, value = self.query_key_value(x).split_with_sizes(self.sizes, dim=-1)
        query = query.view(batch, length, config.heads, -1)
        key = key.view(batch, length, config.kv_heads, -1)
        value = value.view(batch, length, config.kv_heads, -1)
        if config.qk_norm:
            query, key = self.query_norm(query).type_as(value), self.key_norm(key).type_as(value)
        if config.positions == "rope":
            if turn is None:
                positions = torch.arange(length, device=x.device)[None]
                turn = rotation(positions, config.key_dim, config.rope_base)
            query, key = rotate(query, turn), rotate(key, turn)
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

        if attend is not None:
            heads = attend(self.layer, query, key, value)
        elif causal and mask is None:
            heads = causal_attention(config, query, key, value)
        else:
            seen = causal_mask(config, length, x.device)
            seen = seen if causal else seen | seen.T
            heads, _ = textbook(config, query, key, value, seen if mask is None else seen & mask)
        return self.output(heads.transpose(1, 2).reshape(batch, length, -1))
