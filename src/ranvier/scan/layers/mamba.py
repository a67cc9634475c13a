"""The Mamba and Mamba-2 blocks, with the parameter names and shapes of mamba-ssm."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ranvier.runtime import checks
from ranvier.scan.chunked.functional import ssd
from ranvier.scan.convolution.functional import causal_conv1d
from ranvier.scan.norm.functional import gated_rms_norm
from ranvier.scan.selective.functional import selective_scan
from ranvier.scan.step.functional import selective_state_update


class MambaCache(NamedTuple):
    """What a block remembers of its sequences. Calls update it in place, and no gradient passes through it.

    Attributes:
        conv: The convolution's last inputs, (sequences, channels, d_conv - 1).
        state: The scan's state, in at least float32.
    """

    conv: Tensor
    state: Tensor


def _initial_step_biases(size: int, smallest: float, largest: float, floor: float, **factory: Any) -> Tensor:
    """Biases whose softplus is log-uniform."""
    steps = torch.empty(size, device=factory["device"]).uniform_(math.log(smallest), math.log(largest)).exp()
    return steps.clamp(min=floor).expm1().log().to(factory["dtype"])


def _undecayed(values: Tensor) -> nn.Parameter:
    """A parameter with the mark that training scripts look for to spare it weight decay."""
    parameter = nn.Parameter(values)
    parameter._no_weight_decay = True  # type: ignore[attr-defined]
    return parameter


class _Block(nn.Module):
    """What the two blocks share: the convolution, the rates and the cache."""

    in_proj: nn.Linear
    conv1d: nn.Conv1d
    A_log: nn.Parameter
    state_shape: tuple[int, ...]

    def new_cache(self, sequences: int) -> MambaCache:
        """An empty cache for a batch of this size, or for this many packed sequences."""
        weight = self.conv1d.weight
        conv = weight.new_zeros(sequences, weight.shape[2] - 1, weight.shape[0]).mT
        return MambaCache(conv, weight.new_zeros(sequences, *self.state_shape, dtype=checks.working_dtype(weight)))

    def _project(self, hidden: Tensor) -> Tensor:
        checks.tensor("hidden", hidden, ndim=3)
        if hidden.shape[2] != self.in_proj.in_features:
            raise ValueError(f"hidden must have shape (batch, length, {self.in_proj.in_features}), got {hidden.shape}")
        return self.in_proj(hidden)

    def _rates(self) -> Tensor:
        return -self.A_log.to(checks.working_dtype(self.A_log)).exp()

    def _convolve(self, x: Tensor, cache: MambaCache | None, seq_idx: Any, cu_seqlens: Tensor | None) -> Tensor:
        arguments = (x.mT, self.conv1d.weight.squeeze(1), self.conv1d.bias, seq_idx)
        if cache is None:
            return causal_conv1d(*arguments, activation="silu", cu_seqlens=cu_seqlens).mT
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        if cache.state.shape != (sequences, *self.state_shape):
            raise ValueError(
                f"cache must come from this block's new_cache({sequences}), got a state of {cache.state.shape}"
            )
        y, last = causal_conv1d(*arguments, cache.conv, True, activation="silu", cu_seqlens=cu_seqlens)
        cache.conv.copy_(last.detach())
        return y.mT

    def _is_step(self, x: Tensor, cu_seqlens: Tensor | None) -> bool:
        return x.shape[1] == 1 and cu_seqlens is None and not torch.is_grad_enabled()


class Mamba(_Block):
    """A Mamba-1 block, (batch, length, d_model) to the same. It loads the state dict of mamba-ssm's `Mamba`.

    Args:
        d_model: The width of the input and output.
        d_state: The size of each channel's state.
        d_conv: The width of the causal convolution.
        expand: The block has `expand * d_model` channels inside.
        dt_rank: The rank of the projection to step sizes; "auto" is `d_model / 16`.
        dt_min: With `dt_max`, the range of the first step sizes, which are at least `dt_init_floor`.
        dt_init: "random" or "constant": how that projection starts, at a size of `dt_scale / sqrt(dt_rank)`.
        conv_bias: Whether the convolution has a bias.
        bias: Whether the projections in and out have one.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        *,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.one_of("dt_init", dt_init, ("random", "constant"))
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        channels, rank = int(expand * d_model), math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.state_shape, self.parts = (channels, d_state), [rank, d_state, d_state]
        self.in_proj = nn.Linear(d_model, 2 * channels, bias, **factory)
        self.conv1d = nn.Conv1d(channels, channels, d_conv, groups=channels, bias=conv_bias, **factory)
        self.x_proj = nn.Linear(channels, sum(self.parts), bias=False, **factory)
        self.dt_proj = nn.Linear(rank, channels, **factory)
        self.out_proj = nn.Linear(channels, d_model, bias, **factory)
        size = dt_scale * rank**-0.5
        nn.init.uniform_(self.dt_proj.weight, -size if dt_init == "random" else size, size)
        self.dt_proj.bias = nn.Parameter(_initial_step_biases(channels, dt_min, dt_max, dt_init_floor, **factory))
        self.dt_proj.bias._no_reinit = True  # type: ignore[attr-defined]
        self.A_log = _undecayed(torch.arange(1.0, d_state + 1, device=device).log().repeat(channels, 1))
        self.D = _undecayed(torch.ones(channels, device=device))

    def forward(self, hidden: Tensor, cache: MambaCache | None = None, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """With a `cache`, any number of steps carry on from the last call. `cu_seqlens` packs a batch of 1."""
        x, z = self._project(hidden).chunk(2, -1)
        x = self._convolve(x, cache, None, cu_seqlens)
        low_rank, B, C = self.x_proj(x).split(self.parts, -1)
        dt, A, bias = F.linear(low_rank, self.dt_proj.weight), self._rates(), self.dt_proj.bias
        if cache is not None and self._is_step(x, cu_seqlens):
            y = selective_state_update(cache.state, x[:, 0], dt[:, 0], A, B[:, 0], C[:, 0], self.D, z[:, 0], bias, True)
            return self.out_proj(y[:, None])
        arguments = (x.mT, dt.mT, A, B.mT, C.mT, self.D, z.mT, bias, True)
        if cache is None:
            y = selective_scan(*arguments, cu_seqlens=cu_seqlens)  # type: ignore[assignment]
        else:
            y, state = selective_scan(*arguments, True, initial_state=cache.state.clone(), cu_seqlens=cu_seqlens)
            cache.state.copy_(state.detach())
        return self.out_proj(y.mT)


class GatedRMSNorm(nn.Module):
    """Holds the weight of `gated_rms_norm`, and calls it with `(x, z)`."""

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels, device=device, dtype=dtype))
        self.options: dict[str, Any] = {"eps": eps, "group_size": group_size, "norm_before_gate": norm_before_gate}

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return gated_rms_norm(x, z, self.weight, **self.options)


class Mamba2(_Block):
    """A Mamba-2 block, (batch, length, d_model) to the same. It loads the state dict of mamba-ssm's `Mamba2`.

    Args:
        d_model: The width of the input and output.
        d_state: The size of each channel's state.
        d_conv: The width of the causal convolution.
        expand: The block has `expand * d_model` channels inside.
        headdim: The channels of a head.
        d_ssm: How many of the channels are scanned; the rest are a gated MLP. By default, all.
        ngroups: How many groups of heads have their own B and C, and their own norm.
        A_init_range: The range of the first decay rates.
        D_has_hdim: Whether the skip has a weight for each channel, and not just for each head.
        rmsnorm: Whether the output is normalised: after the gate, unless `norm_before_gate`.
        dt_min: With `dt_max`, the range of the first step sizes, which are at least `dt_init_floor`.
        dt_limit: The least and the greatest step size.
        conv_bias: Whether the convolution has a bias.
        bias: Whether the projections in and out have one.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        *,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        conv_bias: bool = True,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        inner = int(expand * d_model)
        channels = inner if d_ssm is None else d_ssm
        if channels % (headdim * ngroups) or not 0 < channels <= inner:
            raise ValueError(
                f"the scanned channels must be at most expand * d_model = {inner} and a multiple of "
                f"headdim * ngroups = {headdim * ngroups}, got {channels}"
            )
        heads = channels // headdim
        self.state_shape, self.groups, self.dt_limit = (heads, headdim, d_state), ngroups, tuple(dt_limit)
        self.conv_parts = [channels, ngroups * d_state, ngroups * d_state]
        mixed = sum(self.conv_parts)
        self.parts = [channels, mixed, heads] if channels == inner else [2 * (inner - channels), channels, mixed, heads]
        self.in_proj = nn.Linear(d_model, sum(self.parts), bias, **factory)
        self.conv1d = nn.Conv1d(mixed, mixed, d_conv, groups=mixed, bias=conv_bias, **factory)
        self.dt_bias = _undecayed(_initial_step_biases(heads, dt_min, dt_max, dt_init_floor, **factory))
        self.A_log = _undecayed(torch.empty(heads, device=device).uniform_(*A_init_range).log())
        self.D = _undecayed(torch.ones(channels if D_has_hdim else heads, device=device))
        self.norm = GatedRMSNorm(channels, 1e-5, channels // ngroups, norm_before_gate, **factory) if rmsnorm else None
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def forward(
        self,
        hidden: Tensor,
        cache: MambaCache | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> Tensor:
        """With a `cache`, any number of steps carry on from the last call. `cu_seqlens` packs a batch of 1; `seq_idx`
        (batch, length) instead starts a new sequence wherever it changes."""
        *unscanned, z, mixed, dt = self._project(hidden).split(self.parts, -1)
        heads, headdim, states = self.state_shape
        x, B, C = self._convolve(mixed, cache, seq_idx, cu_seqlens).split(self.conv_parts, -1)
        x, B, C = x.unflatten(2, (heads, headdim)), *(M.unflatten(2, (self.groups, states)) for M in (B, C))
        gate = z.unflatten(2, (heads, headdim)) if self.norm is None else None
        D = self.D if self.D.shape[0] == heads else self.D.view(heads, headdim)
        if cache is not None and self._is_step(x, cu_seqlens):
            y = self._step(cache.state, x[:, 0], dt[:, 0], B[:, 0], C[:, 0], D, gate)[:, None]
        else:
            initial = None if cache is None else cache.state.clone()
            y = ssd(
                *(x, dt, self._rates(), B, C, None, D, gate, self.dt_bias, initial, seq_idx, cu_seqlens),
                *(True, self.dt_limit, cache is not None),
            )
            if cache is not None:
                cache.state.copy_(y[1].detach())
                y = y[0]
        y = y.flatten(2) if self.norm is None else self.norm(y.flatten(2), z)
        for part in unscanned:
            opener, value = part.chunk(2, -1)
            y = torch.cat([F.silu(opener) * value, y], -1)
        return self.out_proj(y)

    def _step(self, state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, D: Tensor, gate: Any) -> Tensor:
        A, by_channel = self._rates()[:, None, None].expand(self.state_shape), x.shape[1:]
        bias: Any = self.dt_bias[:, None].expand(by_channel)
        if self.dt_limit != (0.0, math.inf):
            dt, bias = F.softplus(dt.to(state.dtype) + self.dt_bias).clamp(*self.dt_limit), None
        dt, D = dt[..., None].expand(x.shape), D.view(by_channel[0], -1).expand(by_channel)
        z = None if gate is None else gate[:, 0]
        return selective_state_update(state, x, dt, A, B, C, D, z, bias, bias is not None)
