"""timm's MViTv2 and bottleneck attention."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from timm.layers import bottleneck_attn
from timm.models import mvitv2
from torch import Tensor

from ranvier.attention import relative_attention
from ranvier.integrations.fused import Fused, is_plain


class MultiScaleAttention(Fused, mvitv2.MultiScaleAttention):
    @staticmethod
    def obstacle(layer: Any) -> str | None:
        return None if layer.rel_pos_type == "spatial" else "it has no relative positions"

    def forward(self, x: Tensor, feat_size: list[int]) -> tuple[Tensor, list[int]]:
        if self.obstacle(self):
            return super().forward(x, feat_size)
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, self.num_heads, -1)).unbind(2))
        q, q_grid = _pooled(self, q, self.pool_q, self.norm_q, feat_size)
        k, k_grid = _pooled(self, k, self.pool_k, self.norm_k, feat_size)
        v, _ = _pooled(self, v, self.pool_v, self.norm_v, feat_size)
        tables, index = _ratio_tables((self.rel_pos_h, self.rel_pos_w), q_grid, k_grid)
        out = relative_attention(
            *(q, k, v, tables),
            q_grid=tuple(q_grid),
            k_grid=tuple(k_grid),
            index=index,
            scale=self.scale,
            rel_scale=1.0,
            prefix=int(self.has_cls_token),
        )
        if self.residual_pooling:
            out = out + q
        return self.proj(out.transpose(1, 2).flatten(2)), q_grid


def _pooled(layer: Any, x: Tensor, pool: Any, norm: Any, grid: list[int]) -> tuple[Tensor, list[int]]:
    if pool is not None:
        x, token = mvitv2.reshape_pre_pool(x, grid, layer.has_cls_token)
        x, grid = mvitv2.reshape_post_pool(pool(x), layer.num_heads, token)
    return x if norm is None else norm(x), grid


def _ratio_tables(tables: Sequence[Tensor], q_grid: list[int], k_grid: list[int]) -> tuple[list[Tensor], Any]:
    axes = list(zip(tables, q_grid, k_grid, strict=True))
    if all(max(queries, keys) % min(queries, keys) == 0 for _, queries, keys in axes):
        return [table[: 2 * max(queries, keys) - 1] for table, queries, keys in axes], "ratio"
    return list(tables), [_rounded_index(queries, keys, table.device) for table, queries, keys in axes]


# Kept, since checking a new index tensor waits for the GPU; and made so that a later training step can save it.
@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _rounded_index(queries: int, keys: int, device: torch.device) -> Tensor:
    """The ratio map in float32, step for step as timm forms it. It can differ from the exact one by a row."""
    q_step, k_step = max(keys / queries, 1.0), max(queries / keys, 1.0)
    offsets = torch.arange(queries, device=device)[:, None] * q_step - torch.arange(keys, device=device) * k_step
    return (offsets + (keys - 1) * k_step).long()


class BottleneckAttn(Fused, bottleneck_attn.BottleneckAttn):
    @staticmethod
    def obstacle(layer: Any) -> str | None:
        return None if is_plain(layer.pos_embed, bottleneck_attn.PosEmbedRel) else "its pos_embed is not timm's own"

    def forward(self, x: Tensor) -> Tensor:
        positions, grid = self.pos_embed, (x.shape[2], x.shape[3])
        if self.obstacle(self) or grid != (positions.height, positions.width):
            return super().forward(x)
        tokens = self.qkv(x).flatten(2).transpose(1, 2).contiguous()
        parts = tokens.split([self.dim_out_qk, self.dim_out_qk, self.dim_out_v], dim=2)
        q, k, v = (part.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for part in parts)
        out = relative_attention(
            *(q, k, v, (positions.height_rel, positions.width_rel)),
            q_grid=grid,
            scale=self.scale,
            rel_scale=self.scale if self.scale_pos_embed else 1.0,
        )
        return self.pool(out.transpose(2, 3).reshape(len(x), self.dim_out_v, *grid).contiguous())
