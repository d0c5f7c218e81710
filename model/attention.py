"""The multi-head attention layer: project, rotate, attend, project back."""

import torch
from torch import Tensor, nn

from model.config import ModelConfig
from model.formula import causal_mask, textbook
from model.kernels import Attend, causal_attention
from model.positions import Rope, rope_table, rotate


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.sizes = [
            config.heads * config.key_dim,
            config.kv_heads * config.key_dim,
            config.kv_heads * config.value_dim,
        ]
        # The Q, K and V projections, stacked so that they cost one matrix product.
        self.query_key_value = nn.Linear(config.width, sum(self.sizes), bias=False)
        self.output = nn.Linear(config.heads * config.value_dim, config.width, bias=False)
        if config.qk_norm:
            self.query_norm = nn.RMSNorm(config.key_dim, config.norm_eps)
            self.key_norm = nn.RMSNorm(config.key_dim, config.norm_eps)

    def forward(
        self,
        x: Tensor,
        rope: Rope | None = None,
        attend: Attend | None = None,
        *,
        causal: bool = True,
        mask: Tensor | None = None,
    ) -> Tensor:
        """[batch, tokens, width] to the same. `causal` and `mask` are for studying it alone."""
        config = self.config
        batch, length, _ = x.shape
        query, key, value = self.query_key_value(x).split_with_sizes(self.sizes, dim=-1)
        query = query.view(batch, length, config.heads, -1)
        key = key.view(batch, length, config.kv_heads, -1)
        value = value.view(batch, length, config.kv_heads, -1)
        if config.qk_norm:  # under autocast x is fp32, and the norms are computed in that
            query = self.query_norm(query.type_as(x)).type_as(value)
            key = self.key_norm(key.type_as(x)).type_as(value)
        if config.positions == "rope":
            if rope is None:  # the layer is used alone
                positions = torch.arange(length, device=x.device)[None]
                rope = rope_table(positions, config.key_dim, config.rope_base)
            query = rotate(query, rope)
            key = rotate(key, rope)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))

        if attend is not None:  # [batch, heads, tokens, size] from here
            heads = attend(self.layer, query, key, value)
        elif causal and mask is None:
            heads = causal_attention(config, query, key, value)
        else:
            seen = causal_mask(config, length, x.device)
            if not causal:
                seen = seen | seen.T
            if mask is not None:
                seen = seen.logical_and(mask)
            heads, _ = textbook(config, query, key, value, seen)
        return self.output(heads.transpose(1, 2).flatten(2))
