"""Leaky integrate-and-fire neurons: decay 0.9, subtractive reset, atan surrogate, about 14% firing."""

import functools
import math
from dataclasses import dataclass, replace

import torch

import ranvier
from benchmarks.case import DTYPE_NAMES, Call, Case, Recorded, Window, compiled, direct, draw_size
from benchmarks.cases import _spiking_models
from ranvier import spiking

DECAY = 0.9
MEGA = 2**20
FP32, BF16 = torch.float32, torch.bfloat16
LAYOUTS = {0: "", 1: " batch first", 2: " time last"}
TRAINING_COST = 1.3

# (steps, neurons, dtype): our target, spikingjelly's best back end and EXODUS, each on an H100
H100_ROWS = {
    (32, MEGA, FP32): ((0.105, 0.26), (0.152, 0.516), (3.34, 6.89)),
    (4, 16 * MEGA, FP32): ((0.20, 0.50), (0.329, 0.853), (0.89, 14.0)),
    (500, 32768, FP32): ((0.065, 0.25), (0.238, 0.532), (0.86, 3.22)),
    (4096, 2048, FP32): ((0.16, 0.40), (1.66, 3.50), (2.61, 3.98)),
    (4, 16 * MEGA, BF16): ((0.11, 0.28), (0.237, 0.808), None),
    (32, MEGA, BF16): ((0.06, 0.25), (0.126, 0.498), None),
}


@dataclass(frozen=True)
class Lif:
    """One problem. The input is (batch, channels) with the time axis put at `time_dim`."""

    device: str
    steps: int
    batch: int
    channels: int
    dtype: torch.dtype = FP32
    time_dim: int = 0
    trainable: bool = False
    reset: str = "subtract"

    @property
    def shape(self):
        sizes = [self.batch, self.channels]
        return (*sizes[: self.time_dim], self.steps, *sizes[self.time_dim :])

    def inputs(self):
        x = torch.randn(self.shape, device=self.device).mul_(0.5).add_(0.2).to(self.dtype).requires_grad_()
        if not self.trainable:
            return {"x": x}
        spread = 0.05 * torch.rand(2, self.channels, device=self.device)
        return {"x": x, "decay": (DECAY - spread[0]).requires_grad_(), "threshold": (1 + spread[1]).requires_grad_()}

    def function(self, x, decay=DECAY, threshold=1.0, return_state=False):
        options = {"reset": self.reset, "time_dim": self.time_dim, "return_state": return_state}
        return spiking.neuron(x, decay=decay, threshold=threshold, **options).spikes

    def reference(self, **inputs):
        with ranvier.backend("reference"):
            return self.function(**inputs)

    def layer(self, x):
        lif = spiking.LIF(
            tau_mem=-1 / math.log(DECAY),
            norm_input=False,
            train_taus=False,
            max_spikes=1,
            reset=self.reset,
            surrogate=spiking.surrogates.atan(2.0),
            time_dim=self.time_dim,
        )
        return functools.partial(lif, x)

    def spikingjelly(self, x, storage=None, **_parameters):
        """Its fused neuron takes only fixed scalars, so it does less work than we do in the trainable cases."""
        from spikingjelly.activation_based import neuron, precision, surrogate

        v_reset = None if self.reset == "subtract" else 0.0
        node = neuron.LIFNode(1 / (1 - DECAY), False, 1.0, v_reset, surrogate.ATan(2.0), step_mode="m")
        if storage:
            precision.prepare_model_for_precision(node, x.device, precision.PrecisionConfig(neuron_storage=storage))

        def run():
            spikes = node(x.movedim(self.time_dim, 0))
            node.reset()
            return spikes.movedim(0, self.time_dim)

        return Call(run, wrt=[x])

    def sinabs(self, x, decay=None, threshold=1.0):
        from sinabs import activation, layers

        lif = layers.LIF(
            tau_mem=-1 / math.log(DECAY) if decay is None else -1 / decay.detach().log(),
            spike_threshold=torch.as_tensor(threshold).detach(),
            spike_fn=activation.SingleSpike,
            reset_fn=activation.MembraneSubtract() if self.reset == "subtract" else activation.MembraneReset(),
            norm_input=False,
        )
        lif.to(x.device).tau_mem.requires_grad_(self.trainable)
        lif.spike_threshold.requires_grad_(False)

        def run():
            spikes = lif(x.movedim(self.time_dim, 1))
            lif.reset_states()
            return spikes

        return Call(run, wrt=[x, lif.tau_mem])

    def snntorch(self, x, decay=DECAY, threshold=1.0):
        import snntorch

        lif = snntorch.Leaky(
            torch.as_tensor(decay).detach(),
            torch.as_tensor(threshold).detach(),
            learn_beta=self.trainable,
            learn_threshold=self.trainable,
            reset_mechanism="subtract" if self.reset == "subtract" else "zero",
        ).to(x.device)

        def run():
            potential, spikes = lif.reset_mem(), []
            for current in x.unbind(self.time_dim):
                spike, potential = lif(current, potential)
                spikes.append(spike)
            return torch.stack(spikes, self.time_dim)

        return Call(run, wrt=[x, *lif.parameters()])

    def case(self, **extras):
        ours = {
            "function": direct(self.function),
            "function, state returned": direct(functools.partial(self.function, return_state=True)),
            **({} if self.trainable else {"layer": self.layer}),
            "compiled": compiled(self.function),
        }
        peers = {"spikingjelly": self.spikingjelly}
        if self.device == "cpu":
            peers |= {"sinabs": self.sinabs, "snntorch": self.snntorch}
        elif self.dtype == BF16:
            peers["spikingjelly, bf16 state"] = functools.partial(self.spikingjelly, storage="bf16")
        channel_axis = 1 if self.time_dim == 2 else 2
        notes = LAYOUTS[self.time_dim] + ", trainable" * self.trainable + ", hard reset" * (self.reset == "value")
        return Case(
            f"LIF T {self.steps}, {self.batch} x {self.channels} {DTYPE_NAMES[self.dtype]}{notes}",
            self.inputs,
            ours,
            peers,
            reference=self.reference,
            check_on=Window(1 + 2048 // self.batch, {"x": channel_axis, "decay": 0, "threshold": 0}, channel_axis),
            # A potential within rounding of the threshold fires a step apart in float64.
            tolerance=2e-2,
            **extras,
        )


def _scaling(problem):
    """The hooks of a case that is also timed at start-up and with more steps."""
    return {"startup": True, "grown": lambda factor: replace(problem, steps=factor * problem.steps).case()}


def _gpu_cases():
    for (steps, neurons, dtype), (target, spikingjelly, exodus) in H100_ROWS.items():
        problem = Lif("cuda", steps, 1, neurons, dtype)
        recorded = {"spikingjelly, best back end": Recorded(spikingjelly)}
        recorded |= {"EXODUS": Recorded(exodus)} if exodus else {}
        headline = f"LIF, {steps} steps" if steps in (32, 4096) and dtype == FP32 else None
        yield problem.case(
            target=target, recorded=recorded, headline=headline, **(_scaling(problem) if headline else {})
        )
    for (steps, neurons, dtype), (target, *_) in H100_ROWS.items():
        problem = Lif("cuda", steps, 1, neurons, dtype, trainable=True)
        yield problem.case(target=tuple(round(TRAINING_COST * time, 3) for time in target))
    for problem in (
        Lif("cuda", 31, 101, 10007),
        Lif("cuda", 4001, 7, 293, torch.float16),
        Lif("cuda", 500, 64, 512, time_dim=1),
        Lif("cuda", 500, 64, 512, time_dim=2),
    ):
        yield problem.case()


def _cpu_cases():
    first = Lif("cpu", 32, 64, 1024)
    yield first.case(target_ratio=5, headline="LIF, 32 steps", **_scaling(first))
    for problem in (
        Lif("cpu", 4, 64, 16384),
        Lif("cpu", 500, 16, 256),
        Lif("cpu", 4096, 4, 64),
        replace(first, trainable=True),
        replace(first, dtype=BF16),
        replace(first, time_dim=1),
        replace(first, time_dim=2),
        Lif("cpu", 31, 61, 1009),
    ):
        yield problem.case(target_ratio=5)


def cases(device):
    yield from _gpu_cases() if device == "cuda" else _cpu_cases()
    yield from _spiking_models.cases(device)


def draw(rng, device):
    steps, batch = draw_size(rng, 1, 1024), draw_size(rng, 1, 128)
    elements = draw_size(rng, 2**14, 2**26 if device == "cuda" else 2**22)
    channels, dtype = max(1, elements // (steps * batch)), rng.choice([FP32, FP32, BF16, torch.float16])
    if rng.random() < 0.5:
        return _spiking_models.draw(rng, device, (steps, batch, channels), dtype)
    return Lif(
        device,
        steps,
        batch,
        channels,
        dtype,
        time_dim=rng.choice([0, 0, 1, 2]),
        trainable=rng.random() < 0.3,
        reset=rng.choice(["subtract", "value"]),
    ).case()
