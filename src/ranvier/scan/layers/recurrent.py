"""Recurrent layers that are an element-wise scan between matrix products."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ranvier.runtime import checks
from ranvier.scan.linear.functional import linear_scan


def _check_input(x: Tensor, features: int) -> None:
    checks.tensor("x", x, ndim=3)
    if x.shape[2] != features:
        raise ValueError(f"x must have shape (batch, length, {features}), got {tuple(x.shape)}")


class MinGRU(nn.Module):
    """The minimal GRU of Feng et al. (2024): `h[t] = (1 - z) h[t - 1] + z c`, where z and c depend on `x[t]` alone.

    Args:
        input_size: Features in.
        hidden_size: Features out, and the size of the state.
        bias: Whether the two projections have one.
        positive: Pass c through `c + 1/2` above zero and a sigmoid below, as implementations in log space do.
    """

    def __init__(self, input_size: int, hidden_size: int, *, bias: bool = True, positive: bool = False) -> None:
        super().__init__()
        self.positive = positive
        self.to_hidden_and_gate = nn.Linear(input_size, 2 * hidden_size, bias)

    def forward(
        self, x: Tensor, state: Tensor | None = None, *, cu_seqlens: Tensor | None = None, reverse: bool = False
    ) -> tuple[Tensor, Tensor]:
        """From `x` (b, l, input_size) and a state (b, hidden_size): every hidden state, and the last one."""
        _check_input(x, self.to_hidden_and_gate.in_features)
        candidate, gate = self.to_hidden_and_gate(x).chunk(2, -1)
        if self.positive:
            candidate = torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid())
        # As a logarithm, a gate near 1 survives half precision.
        log_decay = F.logsigmoid(-gate)
        return linear_scan(
            gate.sigmoid() * candidate, log_decay, state, log_decay=True, cu_seqlens=cu_seqlens, reverse=reverse
        )


class LRU(nn.Module):
    """The linear recurrent unit of Orvieto et al. (2023): `s[t] = λ s[t - 1] + γ B x[t]`, `y = Re(C s) + D x`.

    The parameters are all real: `λ = exp(-exp(nu_log) + i exp(theta_log))`, and `B` and `C` keep the real and imaginary
    part of each state side by side.

    Args:
        d_model: Features in and out.
        d_state: The number of complex states.
        r_min: λ starts uniform on the ring between this radius and `r_max`, at angles up to `max_phase`.
    """

    def __init__(
        self, d_model: int, d_state: int, *, r_min: float = 0.0, r_max: float = 1.0, max_phase: float = 2 * math.pi
    ) -> None:
        super().__init__()
        if not 0 <= r_min <= r_max <= 1 or max_phase <= 0:
            raise ValueError(f"need 0 <= r_min <= r_max <= 1 and max_phase > 0, got {r_min}, {r_max} and {max_phase}")
        self.r_min, self.r_max, self.max_phase = r_min, r_max, max_phase
        self.nu_log, self.theta_log, self.gamma_log = (nn.Parameter(torch.empty(d_state)) for _ in range(3))
        self.B = nn.Parameter(torch.empty(d_state, 2, d_model))
        self.C = nn.Parameter(torch.empty(d_model, d_state, 2))
        self.D = nn.Parameter(torch.empty(d_model))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the parameters as the paper does."""
        d_state, _, d_model = self.B.shape
        draws = torch.rand(2, d_state, dtype=torch.float32, device=self.B.device)
        squares = (self.r_min**2 + draws[0] * (self.r_max**2 - self.r_min**2)).clamp(1e-12, 1 - 1e-7)
        self.nu_log.copy_((-0.5 * squares.log()).log())
        self.theta_log.copy_((self.max_phase * (1 - draws[1])).log())
        self.gamma_log.copy_(0.5 * (-squares).log1p())
        self.B.normal_(std=(2 * d_model) ** -0.5)
        self.C.normal_(std=d_state**-0.5)
        self.D.normal_()

    def forward(
        self, x: Tensor, state: Tensor | None = None, *, cu_seqlens: Tensor | None = None, reverse: bool = False
    ) -> tuple[Tensor, Tensor]:
        """From `x` (b, l, d_model) and a complex state (b, d_state): the output, shaped as `x`, and the last state."""
        _check_input(x, self.D.shape[0])
        dtype = checks.working_dtype(x, self.D)
        gates = torch.complex(-self.nu_log.to(dtype).exp(), self.theta_log.to(dtype).exp()).exp()
        drive = F.linear(x, (self.gamma_log.exp()[:, None, None] * self.B).flatten(0, 1))
        inputs = torch.view_as_complex(drive.to(dtype).unflatten(2, (self.B.shape[0], 2)))
        states, last = linear_scan(inputs, gates, state, cu_seqlens=cu_seqlens, reverse=reverse)
        readout = torch.stack([self.C[..., 0], -self.C[..., 1]], 2).flatten(1)
        y = F.linear(torch.view_as_real(states).flatten(2).to(drive.dtype), readout)
        return y + (self.D * x).to(y.dtype), last
