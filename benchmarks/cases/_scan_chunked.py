"""Mamba-2, gated linear attention, and the blocks around them."""

import functools
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import ranvier
from benchmarks.case import DTYPE_NAMES, Call, Case, Recorded, Window, compiled, direct, draw_size
from ranvier import scan

FP32, BF16 = torch.float32, torch.bfloat16


def chunked_form(q, k, v, g, size):
    """The textbook matrix form in PyTorch, in at least float32. `g` is (b, l, h, 1) or (b, l, h, n); `q` and `k` may
    have one head. Under a gate for each key it divides by the decay so far, so it is only right for mild gates."""
    length, dtype = v.shape[1], torch.promote_types(v.dtype, FP32)
    q, k, v, g = (
        F.pad(x.to(dtype), (0, 0, 0, 0, 0, -length % size)).transpose(1, 2).unflatten(2, (-1, size))
        for x in (q, k, v, g)
    )
    so_far = g.cumsum(3)
    whole, later = so_far[..., -1:, :], torch.ones(size, size, dtype=torch.bool, device=v.device).tril()
    if g.shape[-1] == 1:
        pairs = (q @ k.mT) * (so_far - so_far.mT).masked_fill(~later, -torch.inf).exp()
        added = k.mT @ (v * (whole - so_far).exp())
    else:
        q = q * so_far.exp()
        pairs, added = (q @ (k * (-so_far).exp()).mT) * later, (k * (whole - so_far).exp()).mT @ v
    states = [torch.zeros_like(added[:, :, 0])]
    for decay, own in zip(whole.exp().mT.unbind(2)[:-1], added.unbind(2), strict=False):
        states.append(torch.addcmul(own, decay, states[-1]))
    read = q @ torch.stack(states, 2)
    return (pairs @ v + (read * so_far.exp() if g.shape[-1] == 1 else read)).flatten(2, 3).transpose(1, 2)[:, :length]


@dataclass(frozen=True)
class Sizes:
    device: str
    batch: int
    length: int
    heads: int
    channels: int
    keys: int
    dtype: torch.dtype

    def random(self, *shape):
        return torch.randn(self.batch, self.length, *shape, device=self.device).to(self.dtype).requires_grad_()

    @property
    def label(self):
        return (
            f"({self.batch}, {self.length}, h {self.heads}, d {self.channels}, n {self.keys}) {DTYPE_NAMES[self.dtype]}"
        )

    def scaling(self):
        return {"startup": True, "grown": lambda factor: replace(self, length=factor * self.length).case()}


@dataclass(frozen=True)
class Ssd(Sizes):
    groups: int = 1
    gated: bool = False

    def inputs(self):
        steps = torch.empty(self.heads, device=self.device).uniform_(-6.9, -2.3).exp()
        return {
            "x": self.random(self.heads, self.channels),
            "dt": self.random(self.heads),
            "A": torch.empty_like(steps).uniform_(-16, -1).requires_grad_(),
            "B": self.random(self.groups, self.keys),
            "C": self.random(self.groups, self.keys),
            "D": torch.randn_like(steps).requires_grad_(),
            "dt_bias": steps.expm1().log().requires_grad_(),
            **({"z": self.random(self.heads, self.channels)} if self.gated else {}),
        }

    def function(self, **inputs):
        return scan.ssd(**inputs, dt_softplus=True)

    def in_pytorch(self, x, dt, A, B, C, D, dt_bias, z=None):
        steps = F.softplus(dt + dt_bias)[..., None]
        if self.groups > 1:
            B, C = (M.repeat_interleave(self.heads // self.groups, 2) for M in (B, C))
        y = chunked_form(C, B, x * steps, steps * A[:, None], 64) + D[:, None] * x
        return y if z is None else y * F.silu(z)

    def mamba_ssm(self, **inputs):
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        return functools.partial(mamba_chunk_scan_combined, **inputs, chunk_size=256, dt_softplus=True)

    def transformers(self, x, dt, A, B, C, z=None, **rest):
        from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

        def run():
            y = mamba2_chunk_scan(x, dt, A, B, C, 64, **rest, dt_softplus=True)
            return y if z is None else y * F.silu(z)

        return run

    def case(self, **extras):
        peers = {"transformers": self.transformers, "chunked PyTorch": direct(self.in_pytorch)}
        return Case(
            f"Mamba-2 {self.label}" + f", {self.groups} groups" * (self.groups > 1) + ", gated" * self.gated,
            self.inputs,
            {"function": direct(self.function), "compiled": compiled(self.function)},
            peers if self.device == "cpu" else {"mamba-ssm": self.mamba_ssm},
            reference=self.in_pytorch,
            check_on=Window(1, dict.fromkeys(("x", "dt", "B", "C", "z"), 0)),
            **extras,
        )


@dataclass(frozen=True)
class Gla(Sizes):
    keyed: bool = True
    #: The log gates are logsigmoid(noise) over this, as in GLA's own layer.
    mildness: int = 16

    def inputs(self):
        g = F.logsigmoid(self.random(*(self.heads, self.keys)[: 1 + self.keyed]).detach()) / self.mildness
        q, k, v = (self.random(self.heads, width) for width in (self.keys, self.keys, self.channels))
        return {"q": q, "k": k, "v": v, "g": (g if self.mildness > 1 else g - 1).requires_grad_()}

    def function(self, **inputs):
        return scan.gated_linear_attention(**inputs, output_final_state=False)[0]

    def in_pytorch(self, q, k, v, g):
        return chunked_form(q * self.keys**-0.5, k, v, g if self.keyed else g[..., None], 64)

    def fla(self, **inputs):
        from fla.ops.gla import chunk_gla
        from fla.ops.simple_gla import chunk_simple_gla

        return lambda: (chunk_gla if self.keyed else chunk_simple_gla)(**inputs)[0]

    def case(self, **extras):
        return Case(
            f"{'GLA' if self.keyed else 'simple GLA'} {self.label}" + ", steep gates" * (self.mildness == 1),
            self.inputs,
            {"function": direct(self.function), "compiled": compiled(self.function)},
            {"chunked PyTorch": direct(self.in_pytorch)} if self.device == "cpu" else {"fla": self.fla},
            reference=self.in_pytorch,
            check_on=Window(1, dict.fromkeys("qkvg", 0)),
            **extras,
        )


def _convolution(device, batch, length, channels, dtype):
    def inputs():
        shapes = {"x": (batch, length, channels), "weight": (channels, 4), "bias": (channels,)}
        return {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}

    def in_pytorch(x, weight, bias):
        return F.silu(F.conv1d(x.mT, weight[:, None], bias, padding=3, groups=channels)[..., :length])

    return Case(
        f"causal convolution ({batch}, {length}, {channels}) {DTYPE_NAMES[dtype]}",
        inputs,
        {"function": direct(lambda x, **rest: scan.causal_conv1d(x.mT, **rest, activation="silu"))},
        {"PyTorch": direct(in_pytorch)},
        reference=in_pytorch,
        check_on=Window(1, {"x": 0}),
    )


def _norm(device, batch, length, channels, dtype):
    def inputs():
        shapes = {"x": (batch, length, channels), "z": (batch, length, channels), "weight": (channels,)}
        return {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}

    def in_pytorch(x, z, weight):
        return F.rms_norm(x * F.silu(z), (channels,), weight, 1e-5)

    return Case(
        f"gated RMS norm ({batch}, {length}, {channels}) {DTYPE_NAMES[dtype]}",
        inputs,
        {"function": direct(scan.gated_rms_norm)},
        {"PyTorch": direct(in_pytorch)},
        reference=in_pytorch,
        check_on=Window(1, {"x": 0, "z": 0}),
    )


def _block(device, kind, batch, length, width, dtype):
    def build(dtype):
        torch.manual_seed(1)
        return kind(width).to(device, dtype)

    def ours(hidden):
        block = build(dtype)
        return Call(functools.partial(block, hidden), wrt=[hidden, *block.parameters()])

    def transformers(hidden):
        from transformers.models.mamba import modeling_mamba as first
        from transformers.models.mamba2 import modeling_mamba2 as second

        if kind is scan.Mamba:
            mixer = first.MambaMixer(first.MambaConfig(hidden_size=width), 0)
        else:
            config = second.Mamba2Config(hidden_size=width, num_heads=width // 32, n_groups=1, chunk_size=64)
            mixer = second.Mamba2Mixer(config, 0)
        mixer.to(device, dtype).load_state_dict(build(dtype).state_dict())
        return Call(functools.partial(mixer, hidden), wrt=[hidden, *mixer.parameters()])

    def reference(hidden):
        with ranvier.backend("reference"):
            return build(dtype).double()(hidden)

    return Case(
        f"{kind.__name__} block ({batch}, {length}, {width}) {DTYPE_NAMES[dtype]}",
        lambda: {"hidden": torch.randn(batch, length, width, device=device).to(dtype).requires_grad_()},
        {"layer": ours},
        {"transformers": transformers} if device == "cpu" else {},
        reference=reference,
        check_on=lambda inputs: {"hidden": inputs["hidden"][:1, :80]},
    )


def _gpu_cases():
    ssd, gla = Ssd("cuda", 8, 2048, 24, 64, 128, BF16), Gla("cuda", 8, 2048, 4, 256, 128, BF16)
    recorded = {"mamba-ssm": Recorded(gpu=(0.240, 1.20)), "fla": Recorded((0.294, 1.32))}
    yield ssd.case(target=(0.12, 0.60), recorded=recorded, headline="Mamba-2", **ssd.scaling())
    yield gla.case(target=(0.19, 0.80), recorded={"fla": Recorded((0.387, 2.03), (0.271, 1.19))}, headline="GLA")
    for problem in (
        replace(ssd, batch=1, length=16384),
        replace(ssd, batch=7, length=2003),
        replace(ssd, dtype=torch.float16),
        replace(ssd, gated=True),
        replace(ssd, groups=8),
        replace(ssd, batch=4, heads=80, keys=64),
        replace(gla, batch=1, length=16384),
        replace(gla, batch=7, length=2003, dtype=torch.float16),
        replace(gla, heads=16, channels=64, keys=64),
        replace(gla, mildness=1),
        replace(gla, keyed=False),
        replace(ssd, dtype=FP32),
    ):
        yield problem.case()
    yield _convolution("cuda", 8, 2048, 1792, BF16)
    yield _norm("cuda", 8, 2048, 1536, BF16)
    yield from (_block("cuda", kind, 8, 2048, 768, BF16) for kind in (scan.Mamba, scan.Mamba2))


def _cpu_cases():
    ssd, gla = Ssd("cpu", 2, 1024, 24, 64, 128, FP32), Gla("cpu", 2, 1024, 4, 256, 128, FP32)
    yield ssd.case(target_ratio=2, headline="Mamba-2", **ssd.scaling())
    for problem in (
        gla,
        replace(ssd, batch=1, length=1501, dtype=BF16),
        replace(ssd, batch=8, length=256, heads=8, keys=16),
        replace(gla, heads=8, channels=64, keys=64),
        replace(gla, keyed=False),
    ):
        yield problem.case(target_ratio=2)
    yield _convolution("cpu", 2, 1024, 1792, FP32)
    yield _norm("cpu", 2, 1024, 1536, FP32)
    yield from (_block("cpu", kind, 2, 256, 256, FP32) for kind in (scan.Mamba, scan.Mamba2))


def cases(device):
    return _gpu_cases() if device == "cuda" else _cpu_cases()


def draw(rng, device):
    tokens, batch = draw_size(rng, 2**8, 2**15 if device == "cuda" else 2**11), draw_size(rng, 1, 16)
    sizes = (device, batch, max(tokens // batch, 1))
    dtype = rng.choice([BF16, BF16, torch.float16] if device == "cuda" else [FP32, FP32, BF16])
    channels, keys = rng.choice([32, 64, 64, 80, 128]), rng.choice([16, 64, 128, 128])
    if rng.random() < 0.5:
        return Gla(*sizes, draw_size(rng, 2, 16), channels, keys, dtype, keyed=rng.random() < 0.7).case()
    groups = rng.choice([1, 1, 2, 8])
    return Ssd(
        *sizes, groups * draw_size(rng, 2, 48 // groups), channels, keys, dtype, groups, rng.random() < 0.3
    ).case()
