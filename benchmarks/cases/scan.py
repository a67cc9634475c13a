"""The element-wise scan, the five-axis scan, Mamba-1 and its decoding step; then the chunked scans."""

import functools
import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import ranvier
from benchmarks.case import DTYPE_NAMES, Case, Recorded, Window, compiled, direct, draw_size
from benchmarks.cases import _scan_chunked
from ranvier import scan

FP32, BF16 = torch.float32, torch.bfloat16
CPU_RATIOS = {"mambapy": 5, "PyTorch loop": 5, "transformers": 10}


def by_doubling(gates, inputs):
    """Every state along axis 1, in a logarithmic number of steps: a reference that is quick at any length."""
    gates, shift = gates.expand(-1, inputs.shape[1], *gates.shape[2:]), 1
    while shift < inputs.shape[1]:
        inputs = torch.cat([inputs[:, :shift], inputs[:, shift:] + gates[:, shift:] * inputs[:, :-shift]], 1)
        gates = torch.cat([gates[:, :shift], gates[:, shift:] * gates[:, :-shift]], 1)
        shift *= 2
    return inputs


def by_loop(step, *sequences):
    """Stacks the outputs of `output, state = step(state, ...)` over axis 1."""
    state, outputs = 0.0, []
    for values in zip(*[sequence.unbind(1) for sequence in sequences], strict=True):
        output, state = step(state, *values)
        outputs.append(output)
    return torch.stack(outputs, 1)


def by_mambapy(gates, inputs):
    from mambapy.pscan import pscan

    return pscan(gates.expand_as(inputs), inputs)


@dataclass(frozen=True)
class Sequences:
    device: str
    batch: int
    length: int
    channels: int
    dtype: torch.dtype = FP32
    time_last: bool = False

    def random(self, channels, draw=torch.randn):
        """(batch, length, channels), in this problem's layout."""
        shape = (self.batch, channels, self.length) if self.time_last else (self.batch, self.length, channels)
        tensor = draw(shape, device=self.device).to(self.dtype)
        return tensor.mT if self.time_last else tensor

    @property
    def layout(self):
        return f"{DTYPE_NAMES.get(self.dtype, 'complex64')}, {'time' if self.time_last else 'channels'} last"

    def scaling(self):
        return {"startup": True, "grown": lambda factor: replace(self, length=factor * self.length).case()}


@dataclass(frozen=True)
class ElementWise(Sequences):
    def inputs(self):
        x, a = self.random(self.channels), self.random(self.channels, torch.rand).mul_(0.2).add_(0.79)
        return {"x": x.requires_grad_(), "a": a.requires_grad_()}

    def function(self, x, a):
        return scan.linear_scan(x, a)[0]

    def accelerated_scan(self, x, a):
        from accelerated_scan.scalar import scan as theirs

        return lambda: theirs(a.mT.contiguous(), x.mT.contiguous()).mT

    def loop(self, x, a):
        return by_loop(lambda state, x, a: (a * state + x,) * 2, x, a)

    def case(self, **extras):
        mambapy = direct(lambda x, a: by_mambapy(a[..., None], x[..., None])[..., 0])
        peers = {"accelerated-scan": self.accelerated_scan}
        return Case(
            f"element-wise ({self.batch}, {self.length}, {self.channels}) {self.layout}",
            self.inputs,
            {"function": direct(self.function), "compiled": compiled(self.function)},
            {"mambapy": mambapy, "PyTorch loop": direct(self.loop)} if self.device == "cpu" else peers,
            reference=lambda x, a: by_doubling(a, x),
            check_on=Window(min(self.channels, 8), {"x": 2, "a": 2}, 2),
            **extras,
        )


@dataclass(frozen=True)
class General:
    device: str
    shape: tuple[int, ...]
    #: Whether A and B have all five axes. If not, A is (b, l, h, 1, 1) and B is shaped as C, (b, l, 1, 1, n).
    full: bool
    dtype: torch.dtype = FP32
    log_decay: bool = False

    def inputs(self):
        batch, length, heads, _, states = self.shape
        shared = (batch, length, 1, 1, states)
        gates = torch.rand(self.shape if self.full else (batch, length, heads, 1, 1), device=self.device)
        shapes = {"x": self.shape[:4], "B": self.shape if self.full else shared, "C": shared}
        inputs = {name: torch.randn(shape, device=self.device) for name, shape in shapes.items()}
        inputs["A"] = gates.mul_(-0.2) if self.log_decay else gates.mul_(0.2).add_(0.79)
        return {name: tensor.to(self.dtype).requires_grad_() for name, tensor in inputs.items()}

    def function(self, x, A, B, C):
        return scan.causal_scan(x, None, A, B, C, log_decay=self.log_decay)[0]

    def through(self, states, x, A, B, C):
        gates = (A.exp() if self.log_decay else A).expand(*x.shape, B.shape[4])
        return (states(gates.flatten(2, 3), (B * x[..., None]).flatten(2, 3)).view(gates.shape) * C).sum(4)

    def loop(self, x, A, B, C):
        def step(state, x, A, B, C):
            state = A * state + B * x[..., None]
            return (C * state).sum(-1), state

        return by_loop(step, x, A.exp() if self.log_decay else A, B, C)

    def case(self, **extras):
        peers = {"mambapy": direct(functools.partial(self.through, by_mambapy)), "PyTorch loop": direct(self.loop)}
        pattern = "full A and B" if self.full else f"a {'log ' * self.log_decay}gate a head"
        return Case(
            f"general {self.shape} {DTYPE_NAMES[self.dtype]}, {pattern}",
            self.inputs,
            {"function": direct(self.function), "compiled": compiled(self.function)},
            peers if self.device == "cpu" else {},
            reference=functools.partial(self.through, by_doubling),
            check_on=lambda inputs: {name: tensor[:1, :40].contiguous() for name, tensor in inputs.items()},
            **extras,
        )


@dataclass(frozen=True)
class Selective(Sequences):
    states: int = 16

    def inputs(self):
        steps = torch.empty(self.channels, device=self.device).uniform_(-6.9, -2.3).exp()
        inputs = {
            **{name: self.random(self.channels).mT for name in ("u", "delta", "z")},
            **{name: self.random(self.states).mT for name in "BC"},
            "A": -torch.arange(1.0, self.states + 1, device=self.device).repeat(self.channels, 1),
            "D": torch.randn_like(steps),
            "delta_bias": steps.expm1().log(),
        }
        return {name: tensor.requires_grad_() for name, tensor in inputs.items()}

    def function(self, **inputs):
        return scan.selective_scan(**inputs, delta_softplus=True)

    def through(self, states, u, delta, A, B, C, D, z, delta_bias):
        dt = F.softplus(delta.mT + delta_bias)[..., None]
        y = states((dt * A).exp(), dt * u.mT[..., None] * B.mT[:, :, None]) @ C.mT[..., None].to(A.dtype)
        return (y[..., 0] + D * u.mT).mT * F.silu(z)

    def loop(self, **inputs):
        with ranvier.backend("reference"):
            return self.function(**inputs)

    def mamba_ssm(self, **inputs):
        import selective_scan_cuda  # noqa: F401
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        return functools.partial(selective_scan_fn, **inputs, delta_softplus=True)

    def transformers(self, u, delta, A, B, C, D, z, delta_bias):
        from transformers.models.mamba.modeling_mamba import mamba_selective_scan

        return functools.partial(mamba_selective_scan, u, delta, A, B, C, D, z, delta_bias, delta_softplus=True)

    def case(self, **extras):
        peers = {"mambapy": direct(functools.partial(self.through, by_mambapy)), "PyTorch loop": direct(self.loop)}
        if self.length <= 128:  # its backward takes time in the square of the length
            peers["transformers"] = self.transformers
        return Case(
            f"Mamba-1 ({self.batch}, {self.length}, d {self.channels}, n {self.states}) {self.layout}",
            self.inputs,
            {"function": direct(self.function), "compiled": compiled(self.function)},
            peers if self.device == "cpu" else {"mamba-ssm": self.mamba_ssm},
            reference=functools.partial(self.through, by_doubling),
            check_on=Window(4, {"u": 1, "delta": 1, "z": 1, "A": 0, "D": 0, "delta_bias": 0}, 1),
            **extras,
        )


def _step(device, batch, channels, states, dtype, **extras):
    def inputs():
        made = Selective(device, batch, 1, channels, dtype, states=states).inputs()
        return {name: (tensor[..., 0] if tensor.ndim == 3 else tensor).detach() for name, tensor in made.items()}

    def setup(update, u, delta, A, B, C, D, z, delta_bias):
        state = torch.zeros(batch, channels, states, device=u.device, dtype=A.dtype)
        return functools.partial(update, state, u, delta, A, B, C, D=D, z=z, dt_bias=delta_bias, dt_softplus=True)

    def peer(**inputs):
        if device == "cpu":
            from transformers.models.mamba.modeling_mamba import mamba_selective_state_update as update
        else:
            from mamba_ssm.ops.triton.selective_state_update import selective_state_update as update
        return setup(update, **inputs)

    def reference(**inputs):
        with ranvier.backend("reference"):
            return setup(scan.selective_state_update, **inputs)()

    return Case(
        f"decoding step ({batch}, {channels}, {states}) {DTYPE_NAMES[dtype]}",
        inputs,
        {"function": functools.partial(setup, scan.selective_state_update)},
        {"transformers" if device == "cpu" else "mamba-ssm": peer},
        reference=reference,
        backward=False,
        traffic=(8 * batch * channels * states, None),
        **extras,
    )


def _gpu_cases():
    wide, mamba = ElementWise("cuda", 8, 4096, 1536), Selective("cuda", 8, 2048, 1536, BF16, time_last=True)
    general = General("cuda", (8, 2048, 24, 64, 16), True)
    for problem, target, times in (
        (mamba, (0.25, 1.15), (0.450, 2.31)),
        (replace(mamba, batch=1, length=16384), (0.29, 1.32), (0.580, 2.65)),
    ):
        extras = {"headline": "Mamba-1", **mamba.scaling()} if problem is mamba else {}
        yield problem.case(target=target, recorded={"mamba-ssm": Recorded(times)}, **extras)
        yield replace(problem, time_last=False).case(target=target, recorded={"mamba-ssm, time last": Recorded(times)})
    recorded = {"compiled associative_scan": Recorded((0.323, None)), "fla": Recorded((None, 1.37))}
    yield wide.case(target=(0.225, 0.60), recorded=recorded, **wide.scaling())
    yield replace(wide, time_last=True).case(target=(0.21, 0.56))
    yield replace(wide, batch=1, length=65536, channels=256).case(target=(0.12, 0.32))
    yield general.case(target=(1.4, 4.8), recorded={"CausalScan5d": Recorded((4.40, 17.2))})
    yield replace(general, full=False).case(target=(0.48, 2.0), recorded={"CausalScan5d": Recorded((4.85, 22.6))})
    yield _step("cuda", 64, 1536, 16, BF16, target=(0.031, None))
    for problem in (
        replace(mamba, batch=7, length=2003),
        replace(mamba, dtype=FP32),
        replace(mamba, batch=128, length=197, channels=768, time_last=False),
        replace(wide, dtype=BF16),
        replace(wide, batch=7, length=4001, channels=1000),
        General("cuda", (8, 2048, 24, 64, 128), False, BF16, log_decay=True),
    ):
        yield problem.case()


def _cpu_cases():
    wide, mamba = ElementWise("cpu", 4, 1024, 1536), Selective("cpu", 2, 128, 768, time_last=True)
    general = General("cpu", (2, 256, 12, 64, 16), True)
    yield mamba.case(target_ratio=CPU_RATIOS, headline="Mamba-1", **mamba.scaling())
    yield replace(mamba, time_last=False).case(target_ratio=CPU_RATIOS)
    yield replace(mamba, batch=1, length=1001, channels=500, dtype=BF16).case(target_ratio=CPU_RATIOS)
    yield wide.case(target_ratio=5, **wide.scaling())
    for problem in (
        replace(wide, time_last=True),
        replace(wide, batch=1, length=16384, channels=256),
        general,
        replace(general, full=False),
    ):
        yield problem.case(target_ratio=5)
    yield _step("cpu", 8, 1536, 16, FP32)


def cases(device):
    yield from _gpu_cases() if device == "cuda" else _cpu_cases()
    yield from _scan_chunked.cases(device)


def draw(rng, device):
    kind = rng.choice(["element-wise", "general", "Mamba-1", "chunked", "chunked"])
    if kind == "chunked":
        return _scan_chunked.draw(rng, device)
    dtype = rng.choice([FP32, BF16, torch.float16] if device == "cuda" else [FP32, FP32, BF16])
    batch, channels, states = draw_size(rng, 1, 32), draw_size(rng, 32, 2048), rng.choice([4, 8, 16, 16, 32, 64])
    elements = draw_size(rng, 2**16, 2**27 if device == "cuda" else 2**22)
    if kind == "element-wise":
        return ElementWise(
            device, batch, max(elements // 4 // (batch * channels), 1), channels, dtype, rng.random() < 0.4
        ).case()
    length = max(elements // (batch * channels * states), 1)
    if kind == "Mamba-1":
        return Selective(device, batch, length, channels, dtype, rng.random() < 0.5, states).case()
    heads = math.isqrt(channels) // 4
    return General(device, (batch, length, heads, channels // heads, states), rng.random() < 0.5, dtype).case()
