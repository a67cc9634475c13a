"""The attention of SAM's and ViTDet's image encoders."""

from typing import Any

from torch import Tensor
from transformers.models.sam import modeling_sam as sam
from transformers.models.vitdet import modeling_vitdet as vitdet
from transformers.utils.output_capturing import _active_collector

from ranvier.attention import relative_attention, resize_table
from ranvier.integrations.fused import Fused

_NO_TABLES = "it has no relative positions"


def _attend(layer: Any, x: Tensor, heads: int, scale: float | None, dropout_p: float = 0.0) -> Tensor:
    grid = (x.shape[1], x.shape[2])
    q, k, v = (part.transpose(1, 2) for part in layer.qkv(x).flatten(1, 2).unflatten(2, (3, heads, -1)).unbind(2))
    tables = [resize_table(layer.rel_pos_h, 2 * grid[0] - 1), resize_table(layer.rel_pos_w, 2 * grid[1] - 1)]
    out = relative_attention(
        q, k, v, tables, q_grid=grid, index="ratio", scale=scale, rel_scale=1.0, dropout_p=dropout_p
    )
    return layer.proj(out.transpose(1, 2).reshape(*x.shape[:3], -1))


class _Sam(Fused):
    @staticmethod
    def obstacle(layer: Any) -> str | None:
        return None if layer.use_rel_pos else _NO_TABLES


class SamVisionAttention(_Sam, sam.SamVisionAttention):
    def forward(self, hidden_states: Tensor, output_attentions: bool | None = None) -> Any:
        # A model asked for `output_attentions` collects them with hooks, and does not tell its layers.
        collected = _active_collector.get() or ()
        if output_attentions or any("attentions" in key for key in collected) or self.obstacle(self):
            return super().forward(hidden_states, output_attentions)
        dropout_p = self.dropout if self.training else 0.0
        return _attend(self, hidden_states, self.num_attention_heads, self.scale, dropout_p), None


class SamVisionSdpaAttention(_Sam, sam.SamVisionSdpaAttention):
    def forward(self, hidden_states: Tensor, output_attentions: bool = False) -> Any:
        if output_attentions or self.obstacle(self):
            return super().forward(hidden_states, output_attentions)
        # The host's SDPA path ignores its `scale` and `dropout`.
        return _attend(self, hidden_states, self.num_attention_heads, None), None


class VitDetAttention(Fused, vitdet.VitDetAttention):
    @staticmethod
    def obstacle(layer: Any) -> str | None:
        return None if layer.use_relative_position_embeddings else _NO_TABLES

    def forward(self, hidden_state: Tensor, output_attentions: bool = False) -> Any:
        if output_attentions or self.obstacle(self):
            return super().forward(hidden_state, output_attentions)
        return (_attend(self, hidden_state, self.num_heads, self.scale),)
