"""The Mamba and Mamba-2 mixers, with channels last throughout and the host's own cache."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mamba2 import modeling_mamba2 as mamba2

from ranvier import scan
from ranvier.integrations.fused import Fused, is_plain
from ranvier.runtime.ops import wants_gradient
from ranvier.scan.convolution.functional import WIDEST

# Its name changed in transformers 5.25.
_GATED_NORM = getattr(mamba2, "Mamba2RMSNormGated", None) or vars(mamba2)["MambaRMSNormGated"]
_HAS_ONEDNN_BESIDE_MKL = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_FEWEST_ROWS_FOR_ONEDNN = 64


class _Mixer(Fused):
    @staticmethod
    def obstacle(layer: Any) -> str | None:
        return f"its convolution is wider than {WIDEST}" if layer.conv_kernel_size > WIDEST else None

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        cache = kwargs.pop("cache_params", cache)  # its name before transformers 5.24
        stored = None if cache is None else cache.layers[self.layer_idx]
        # Speculative decoding keeps the states of single steps, and what further tensors such as seq_idx mean
        # depends on which kernels the host has found.
        if (stored is not None and stored.record_past) or any(isinstance(own, Tensor) for own in kwargs.values()):
            return super().forward(hidden_states, cache, attention_mask, **kwargs)  # type: ignore[misc]
        state = stored.recurrent_states[0] if stored is not None and stored.has_previous_state[0] else None
        projected = _project(self.in_proj, mamba.apply_mask_to_padding_states(hidden_states, attention_mask))
        y = self.mix(projected, state, cache, attention_mask)
        return _project(self.out_proj, y.to(hidden_states.dtype))

    def convolve(self: Any, x: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
        length = x.shape[1]
        if cache is not None:
            x = cache.update_conv_state(x.mT, self.layer_idx, conv_kernel_size=self.conv_kernel_size).mT
        silu = self.activation in ("silu", "swish")
        x = scan.causal_conv1d(
            x.mT, self.conv1d.weight.squeeze(1), self.conv1d.bias, activation="silu" if silu else None
        )
        x = x.mT if silu else self.act(x.mT)
        return mamba.apply_mask_to_padding_states(x if x.shape[1] == length else x[:, -length:], mask)


def _project(linear: Any, x: Tensor) -> Tensor:
    """`linear(x)`. These products are most of a CPU prefill, and on AMD cores MKL takes 2 to 3x as long as oneDNN."""
    if (
        x.is_cpu
        and _HAS_ONEDNN_BESIDE_MKL
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
        and x.shape[0] * x.shape[1] >= _FEWEST_ROWS_FOR_ONEDNN
        and torch.backends.mkldnn.enabled
        and is_plain(linear, nn.Linear)
        and type(linear.weight) is nn.Parameter
        and x.dtype == linear.weight.dtype == torch.float32
    ):
        return torch.ops.mkldnn._linear_pointwise(x, linear.weight, linear.bias, "none", [], "")
    return linear(x)


def _start(state: Tensor | None) -> Tensor | None:
    # The cache overwrites its state, which a backward pass would still need.
    return state.clone() if state is not None and torch.is_grad_enabled() else state


class MambaMixer(_Mixer, mamba.MambaMixer):
    """Unlike the host's, it goes on from the cached state when given several new tokens, instead of dropping it."""

    @force_accelerate_hooks(["conv1d", "dt_proj"])
    def mix(self, projected: Tensor, state: Tensor | None, cache: Any, mask: Tensor | None) -> Tensor:
        x, z = projected.chunk(2, dim=2)
        x = self.convolve(x, cache, mask)
        dt, B, C = self.x_proj(x).split([self.time_step_rank, self.ssm_state_size, self.ssm_state_size], dim=2)
        dt, A, bias = F.linear(dt, self.dt_proj.weight), -self.A_log.float().exp(), self.dt_proj.bias
        if state is not None and x.shape[1] == 1 and not wants_gradient(state, x, dt, A, self.D, bias):
            x, dt, B, C, z = (part[:, 0] for part in (x, dt, B, C, z))
            return scan.selective_state_update(state, x, dt, A, B, C, self.D, z, bias, True)[:, None]
        result: Any = scan.selective_scan(
            x.mT, dt.mT, A, B.mT, C.mT, self.D, z.mT, bias, True, cache is not None, initial_state=_start(state)
        )
        if cache is None:
            return result.mT
        cache.update_recurrent_state(result[1], self.layer_idx)
        return result[0].mT


class Mamba2Mixer(_Mixer, mamba2.Mamba2Mixer):
    @force_accelerate_hooks("conv1d")
    def mix(self, projected: Tensor, state: Tensor | None, cache: Any, mask: Tensor | None) -> Tensor:
        z, x, dt = projected.split([self.intermediate_size, self.conv_dim, self.num_heads], dim=2)
        grouped = self.n_groups * self.ssm_state_size
        x, B, C = self.convolve(x, cache, mask).split([self.intermediate_size, grouped, grouped], dim=2)
        x, A = x.unflatten(2, (self.num_heads, self.head_dim)), -self.A_log.float().exp()
        B, C = (part.unflatten(2, (self.n_groups, self.ssm_state_size)) for part in (B, C))
        decoding = state is not None and x.shape[1] == 1
        if decoding and not wants_gradient(state, x, dt, A, self.D, self.dt_bias):
            return self.gate(self.decode(state, x[:, 0], dt[:, 0], A, B[:, 0], C[:, 0]).flatten(1)[:, None], z)
        result: Any = scan.ssd(
            *(x, dt, A, B, C),
            D=self.D,
            dt_bias=self.dt_bias,
            initial_states=_start(state),
            dt_softplus=True,
            # The host does not limit the step size when it decodes.
            dt_limit=(0.0, math.inf) if decoding else tuple(self.time_step_limit),
            return_final_states=cache is not None,
        )
        if cache is not None:
            cache.update_recurrent_state(result[1], self.layer_idx)
        return self.gate((result if cache is None else result[0]).flatten(2), z)

    def gate(self: Any, y: Tensor, z: Tensor) -> Tensor:
        norm = self.norm
        if not is_plain(norm, _GATED_NORM):
            return norm(y, z)
        group_size = getattr(norm, "group_size", None)  # it has groups from transformers 5.23 on
        return scan.gated_rms_norm(y, z, norm.weight, eps=norm.variance_epsilon, group_size=group_size)

    def decode(self, state: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        dt, D, bias = (part[..., None].expand(*part.shape, self.head_dim) for part in (dt, self.D, self.dt_bias))
        A = A[:, None, None].expand(state.shape[1:])
        return scan.selective_state_update(state, x, dt, A, B, C, D, None, bias, True)
