"""The spiking family beyond plain LIF: adaptation, recurrence, spike responses and users' own step functions.

Inputs are (time, batch, neuron). Where no peer has an operation, its peer is the PyTorch that a user would write.
"""

import functools
import math

import torch
from torch import nn
from torch.nn import functional

import ranvier
from benchmarks.case import DTYPE_NAMES, Call, Case, Recorded, Window, compiled, direct, draw_size
from ranvier import spiking

DECAY, ADAPT_DECAY = 0.9, 0.97
TAU, TAU_ADAPT = (-1 / math.log(decay) for decay in (DECAY, ADAPT_DECAY))
ATAN = spiking.surrogates.atan(2.0)
MEGA = 2**20
# Our targets for plain LIF on an H100, and spikingjelly's FlexSN there (forward + backward).
LIF_TARGETS = {(4, 16, MEGA): (0.20, 0.50), (32, 1, MEGA): (0.105, 0.26)}
FLEXSN = {(4, 16, MEGA): 1.69, (32, 1, MEGA): 1.58}


def _case(label, device, shape, function, peers, layer=None, extra=dict, scale=1.0, dtype=torch.float32, **options):
    def inputs():
        x = torch.randn(shape, device=device).mul_(0.5).add_(0.2).mul_(scale).to(dtype)
        return {name: value.to(device).requires_grad_() for name, value in {"x": x, **extra()}.items()}

    def reference(**inputs):
        with ranvier.backend("reference"):
            return function(**inputs)

    ours = {"function": direct(function), **({"layer": layer} if layer else {}), "compiled": compiled(function)}
    options = {
        "check_on": Window(1 + 512 // shape[1], {"x": 2}, 2),
        "target_ratio": 3 if device == "cpu" else None,
    } | options
    name = f"{label} T {shape[0]}, {shape[1]} x {shape[2]} {DTYPE_NAMES[dtype]}"
    # A potential within rounding of the threshold fires a step apart in float64.
    return Case(name, inputs, ours, peers, reference=reference, tolerance=2e-2, **options)


def _within(factor, shape):
    return tuple(round(factor * time, 3) for time in LIF_TARGETS[shape]) if shape in LIF_TARGETS else None


def _sinabs(layer, x, *wrt):
    layer.to(x.device, x.dtype).requires_grad_(False)
    for weight in wrt:
        weight.requires_grad_()

    def run():
        spikes = layer(x.transpose(0, 1))
        layer.reset_states()
        return spikes

    return Call(run, wrt=[x, *wrt], graph=False)


def _jelly(node, x):
    def run():
        spikes = node(x)
        node.reset()
        return spikes

    return Call(run, wrt=[x, *node.to(x.device).parameters()])


def adaptive(device, shape, **options):
    def function(x):
        return spiking.neuron(x, decay=DECAY, adapt_decay=ADAPT_DECAY, adapt_gain=1.8, return_state=False).spikes

    def layer(x):
        options = {"norm_input": False, "train_taus": False, "surrogate": ATAN, "time_dim": 0}
        return functools.partial(spiking.ALIF(TAU, TAU_ADAPT, **options), x)

    def sinabs(x):
        from sinabs.layers import ALIF

        return _sinabs(ALIF(TAU, TAU_ADAPT, norm_input=False), x)

    return _case("ALIF", device, shape, function, {"sinabs": sinabs}, layer, target=_within(1.5, shape), **options)


def _fire(u):
    """Binary spikes with the atan surrogate, by the usual detach trick."""
    smooth = torch.atan(math.pi * (u - 1)) / math.pi
    return (u >= 1).to(u.dtype) + (smooth - smooth.detach())


def exponential_reset(device, shape, **options):
    def function(x):
        return spiking.spike_response(x, decay=DECAY, max_spikes=1, surrogate=ATAN)[0]

    def layer(x):
        return functools.partial(
            spiking.SpikeResponse(TAU, max_spikes=1, surrogate=ATAN, train_taus=False, time_dim=0), x
        )

    def loop(x):
        correction, spikes = 0.0, []
        for u in x.unbind():
            spikes.append(_fire(u + correction))
            correction = DECAY * (correction - spikes[-1])
        return torch.stack(spikes)

    peers = {"PyTorch loop": direct(loop)}
    return _case(
        "Spike response", device, shape, function, peers, layer, scale=2.5, target=_within(1.5, shape), **options
    )


def any_response(device, shape, taps):
    def function(x, response):
        return spiking.spike_response(x, refractory=response, max_spikes=1, surrogate=ATAN)[0]

    def loop(x, response):
        pending, spikes = x.new_zeros(taps - 1, *x.shape[1:]), []
        for u in x.unbind():
            spikes.append(_fire(u + pending[0]))
            pending = torch.addcmul(
                functional.pad(pending[1:], (0, 0, 0, 0, 0, 1)), response[1:, None, None], spikes[-1]
            )
        return torch.stack(spikes)

    def extra():
        return {"response": -(DECAY ** torch.arange(float(taps)))}

    return _case(
        f"Spike response of {taps} taps",
        device,
        shape,
        function,
        {"PyTorch loop": direct(loop)},
        extra=extra,
        scale=2.5,
    )


def filtering(device, shape, taps):
    def convolution(x, kernel):
        """Time is the image's height, so that nothing is transposed."""
        image = functional.pad(x.flatten(1), (0, 0, taps - 1, 0))[None, None]
        return functional.conv2d(image, kernel.flip(0).view(1, 1, -1, 1)).view_as(x)

    def toeplitz(x, kernel):
        lags = (steps := torch.arange(len(x), device=x.device))[:, None] - steps
        return ((kernel[lags.clamp(0, taps - 1)] * ((lags >= 0) & (lags < taps))) @ x.flatten(1)).view_as(x)

    def function(x, kernel):
        return spiking.psp(x, kernel)

    peers = {"conv2d": direct(convolution), "Toeplitz product": direct(toeplitz)}
    return _case(f"PSP of {taps} taps", device, shape, function, peers, extra=lambda: {"kernel": torch.rand(taps)})


def integrator(device, shape, **options):
    def layer(x):
        return functools.partial(spiking.ExpLeak(TAU, train_taus=False, time_dim=0), x)

    def sinabs(x):
        from sinabs.layers import ExpLeak

        return _sinabs(ExpLeak(TAU), x)

    return _case("Leaky", device, shape, lambda x: spiking.leaky(x, DECAY), {"sinabs": sinabs}, layer, **options)


@spiking.fuse
def _lif_step(x, v):
    h = DECAY * v + x
    s = spiking.spike(h)
    return s, h - s


def own_step(device, shape, **options):
    def flexsn(x):
        from spikingjelly.activation_based import neuron, surrogate

        def core(x, v):
            h = DECAY * v + x
            s = surrogate.atan.apply(h - 1.0, 2.0)
            return s, h - s

        return _jelly(neuron.FlexSN(core, 1), x)

    def lif_node(x):
        from spikingjelly.activation_based import neuron, surrogate

        return _jelly(neuron.LIFNode(1 / (1 - DECAY), False, 1.0, None, surrogate.ATan(2.0), step_mode="m"), x)

    def layer(x):
        return functools.partial(spiking.StepLayer(_lif_step, time_dim=0), x)

    def function(x):
        return _lif_step(x, return_state=False)[0]

    recorded = {"spikingjelly FlexSN": Recorded((None, FLEXSN[shape]))} if shape in FLEXSN else {}
    # On a GPU FlexSN unrolls every step, so only a short sequence compiles in a useful time.
    peers = {"spikingjelly FlexSN": flexsn} if device == "cpu" or shape[0] <= 4 else {}
    if not peers and not recorded:
        peers = {"spikingjelly LIFNode": lif_node}
    return _case(
        "LIF as a step function",
        device,
        shape,
        function,
        peers,
        layer,
        recorded=recorded,
        target=_within(1.3, shape),
        **options,
    )


def izhikevich(device, shape, **options):
    def spikingjelly(x):
        from spikingjelly.activation_based import neuron

        return _jelly(neuron.IzhikevichNode(step_mode="m"), x)

    def function(x):
        return spiking.izhikevich(x, return_state=False)[0]

    return _case("Izhikevich", device, shape, function, {"spikingjelly": spikingjelly}, scale=60.0, **options)


def parallel(device, shape):
    def with_weights(module, weight):
        module.weight = weight
        return module.to(weight.device)

    def inputs():
        x = torch.randn(shape, device=device).add_(0.5).requires_grad_()
        return {"x": x, "weight": nn.Parameter(torch.rand(shape[0], shape[0], device=device) / shape[0])}

    def function(x, weight):
        return functools.partial(spiking.psn, x, weight, x.new_full((len(x),), -1.0))

    def layer(x, weight):
        psn = with_weights(spiking.PSN(shape[0], time_dim=0), weight)
        return Call(functools.partial(psn, x), wrt=[x, *psn.parameters()])

    def spikingjelly(x, weight):
        from spikingjelly.activation_based import neuron

        psn = with_weights(neuron.PSN(shape[0]), weight)
        return Call(functools.partial(psn, x), wrt=[x, *psn.parameters()])

    return Case(
        f"PSN T {shape[0]}, {shape[1]} x {shape[2]} fp32",
        inputs,
        {"function": function, "layer": layer},
        {"spikingjelly": spikingjelly},
        reference=lambda x, weight: _fire(torch.tensordot(weight, x, 1)),
        check_on=Window(1 + 512 // shape[1], {"x": 2}, 2),
        tolerance=2e-2,
    )


def recurrent(device, shape, dtype=torch.float32, **options):
    neurons = shape[2]

    def extra():
        # Multiples of 2^-12 add up exactly, so that no order of summation moves a spike and all that follow it.
        return {"weight": (torch.randn(neurons, neurons) * 1024 / math.sqrt(neurons)).round() / 4096}

    def linear(weight):
        module = nn.Linear(neurons, neurons, bias=False)
        module.weight = nn.Parameter(weight.detach().to(dtype))
        return module

    def function(x, weight):
        return spiking.neuron(x, decay=DECAY, recurrent=weight, return_state=False).spikes

    def layer(x, weight):
        settings = {"max_spikes": 1, "norm_input": False, "train_taus": False, "surrogate": ATAN, "time_dim": 0}
        lif = spiking.RecurrentLIF(TAU, weight, **settings)
        return Call(functools.partial(lif, x), wrt=[x, *lif.parameters()])

    def sinabs(x, weight):
        from sinabs import activation, layers

        lif = layers.LIFRecurrent(TAU, linear(weight), spike_fn=activation.SingleSpike, norm_input=False)
        return _sinabs(lif, x, lif.rec_connect.weight)

    def snntorch(x, weight):
        import snntorch

        lif = snntorch.RLeaky(DECAY, linear_features=neurons).to(x.device, dtype)
        lif.recurrent = linear(weight)

        def run():
            (spike, potential), spikes = lif.reset_mem(), []
            for current in x.unbind():
                spike, potential = lif(current, spike, potential)
                spikes.append(spike)
            return torch.stack(spikes)

        return Call(run, wrt=[x, lif.recurrent.weight], graph=False)

    # sinabs' backward is quadratic in the steps: on a CPU, a long sequence takes it many seconds.
    peers = {"snntorch": snntorch} | ({"sinabs": sinabs} if device == "cuda" or shape[0] <= 100 else {})
    options = {"check_on": Window(2, {"x": 1}, 1), "target_ratio": 10 if device == "cuda" else 3} | options
    return _case("Recurrent LIF", device, shape, function, peers, layer, extra, dtype=dtype, **options)


def cases(device):
    long, wide = ((500, 32, 1024), (32, 1, MEGA)) if device == "cuda" else ((500, 16, 256), (32, 64, 1024))
    yield recurrent(device, (500, 128, 256), headline="Recurrent LIF")
    yield recurrent(device, (100, 64, 1001), target_ratio=None)
    yield from (make(device, wide) for make in (adaptive, exponential_reset, own_step, izhikevich))
    yield from (make(device, long, 32) for make in (any_response, filtering))
    yield integrator(device, long)
    if device == "cuda":
        yield own_step(device, (4, 16, MEGA))
    yield parallel(device, (4, 16, MEGA) if device == "cuda" else wide)


def draw(rng, device, shape, dtype):
    """One of the operations above, near `shape`."""
    steps, batch, neurons = shape
    make = rng.choice([adaptive, exponential_reset, own_step, izhikevich, integrator, recurrent, parallel, "taps"])
    if make is parallel:
        few = draw_size(rng, 2, 64)
        return parallel(device, (few, batch, max(1, steps * neurons // few)))
    if make is recurrent:
        return recurrent(device, (min(steps, 256), batch, draw_size(rng, 16, 1024)), dtype, target_ratio=None)
    if make is izhikevich:  # over long runs its gradient magnifies float32 rounding past the tolerance
        shape = (min(steps, 64), batch, neurons)
    if make == "taps":
        return rng.choice([any_response, filtering])(device, shape, draw_size(rng, 2, 64))
    return make(device, shape, dtype=dtype)
