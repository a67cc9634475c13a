"""Whole models of other libraries, with random weights, before and after `ranvier.accelerate`."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import ranvier
from benchmarks.case import Call, Case, draw_size
from benchmarks.check import relative_error

FP32, BF16 = torch.float32, torch.bfloat16
LAYERS_CHECKED = 3


@dataclass(frozen=True)
class Model:
    """`build(layers)` makes the model, at its full depth for None, `sample()` its input, and `run` its output."""

    host: str
    device: str
    build: Callable
    sample: Callable
    run: Callable
    backward: bool = True

    def inputs(self, layers=None):
        with torch.device(self.device):
            return {"model": self.build(layers).train(self.backward), "x": self.sample()}

    def before(self, model, x):
        return Call(functools.partial(self.run, model, x), wrt=list(model.parameters()), graph=False)

    def after(self, model, x):
        model = copy.deepcopy(model)
        report = ranvier.accelerate(model)
        if report.left or not report.swapped:
            raise RuntimeError(str(report))
        return self.before(model, x)

    def results(self, call):
        """The output, and all the gradients as one vector."""
        with torch.set_grad_enabled(self.backward):
            output = call.run()
        if not self.backward:
            return [output]
        torch.manual_seed(0)
        trained = [parameter for parameter in call.wrt if parameter.requires_grad]
        gradients = torch.autograd.grad(output, trained, torch.randn(output.shape).to(output))
        return [output.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

    def check(self, model, x):
        """How much further from the untouched float32 model we are than the untouched model in its own dtype is.

        In bfloat16 the untouched Mamba's gradients are themselves 8% off, so the two cannot be compared directly.
        """
        wide = self.before(copy.deepcopy(model).float(), x.float() if x.is_floating_point() else x)
        exact, ours, theirs = map(self.results, (wide, self.after(model, x), self.before(model, x)))
        excess = (relative_error(a, c) - relative_error(b, c) for a, b, c in zip(ours, theirs, exact, strict=True))
        return max(0.0, *excess)

    def case(self, name, tolerance, target=None):
        return Case(
            name,
            self.inputs,
            {"accelerated": self.after},
            {self.host: self.before},
            check=self.check,
            check_on=lambda _: self.inputs(LAYERS_CHECKED),
            tolerance=tolerance,
            backward=self.backward,
            target_ratio=target,
            traffic=(None, None),  # a whole model has no single ceiling
        )


def sam_encoder(device, batch, dtype):
    def build(layers):
        from transformers import SamVisionConfig, SamVisionModel

        model = SamVisionModel(SamVisionConfig(num_hidden_layers=layers or 12, initializer_range=0.02))
        for name, parameter in model.named_parameters():
            if "rel_pos" in name:
                nn.init.normal_(parameter, std=0.02)
        return model.to(dtype)

    def run(model, images):
        return model(images).last_hidden_state

    return Model("transformers", device, build, lambda: torch.randn(batch, 3, 1024, 1024, dtype=dtype), run)


def import_mamba_without_kernels():
    """transformers binds mamba-ssm's kernels on import if it finds them, but the peer here is its own PyTorch path."""
    found = {name: sys.modules.get(name) for name in ("mamba_ssm", "causal_conv1d")}
    sys.modules.update(dict.fromkeys(found))
    try:
        for model in ("mamba", "mamba2"):
            importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    finally:
        for name, module in found.items():
            del sys.modules[name]
            if module is not None:
                sys.modules[name] = module


def mamba(device, batch, length, dtype, version=1, backward=True):
    """The sizes of the 130M models. Training gives every position's logits; prefill fills the cache for the last."""

    def build(layers):
        import transformers

        import_mamba_without_kernels()
        sizes = {"hidden_size": 768, "num_hidden_layers": layers or 24, "vocab_size": 50280}
        if version == 1:
            return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)).to(dtype)
        return transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**sizes, num_heads=24, n_groups=1)).to(dtype)

    def run(model, tokens):
        return model(tokens, use_cache=not backward, logits_to_keep=0 if backward else 1).logits

    return Model("transformers", device, build, lambda: torch.randint(50280, (batch, length)), run, backward)


def sinabs_network(device, shape, layers):
    def build(_):
        import sinabs.layers

        return nn.Sequential(*layers(sinabs.layers))

    def run(model, events):
        import sinabs

        sinabs.reset_states(model)
        return model(events)

    return Model("sinabs", device, build, lambda: (torch.rand(shape) < 0.1).float(), run)


def sinabs_dense(device, batch, steps, width=256):
    """700 input channels and 20 classes, as in the Spiking Heidelberg Digits."""

    def layers(sl):
        hidden = [(nn.Linear(inputs, width), sl.LIF(10.0, norm_input=False)) for inputs in (700, width)]
        return *hidden[0], *hidden[1], nn.Linear(width, 20), sl.ExpLeak(10.0)

    return sinabs_network(device, (batch, steps, 700), layers)


def sinabs_convolutional(device, batch, steps):
    """Frames of 2 x 34 x 34 and 10 classes, as in N-MNIST."""

    def layers(sl):
        yield sl.FlattenTime()
        for inputs, outputs in ((2, 8), (8, 16), (16, 32)):
            yield nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
            yield sl.IAFSqueeze(batch_size=batch, min_v_mem=-1.0)
        yield from (nn.Flatten(), nn.Linear(32 * 5 * 5, 10), sl.UnflattenTime(batch))

    return sinabs_network(device, (batch, steps, 2, 34, 34), layers)


# A potential within rounding of the threshold fires in one model and not in the other, and that spreads.
SPIKING_TOLERANCE = 2e-2
BF16_TOLERANCE = 1e-2


def cases(device):
    gpu = device == "cuda"
    if gpu:
        yield sam_encoder(device, 2, BF16).case("SAM ViT-B encoder, 2 images, bf16", BF16_TOLERANCE, 1.5)
        yield mamba(device, 2, 256, BF16).case("Mamba 130M, 2 x 256 tokens, bf16", BF16_TOLERANCE, 10)
    else:
        yield mamba(device, 1, 512, FP32, backward=False).case("Mamba 130M prefill, 512 tokens", 1e-4, 2)
    target = 5 if gpu else 2
    yield sinabs_dense(device, 32, 250).case("sinabs dense, 32 x 250 steps", SPIKING_TOLERANCE, target)
    yield sinabs_convolutional(device, 16, 100).case("sinabs convolutional, 16 x 100 steps", SPIKING_TOLERANCE, target)
    if gpu:
        yield mamba(device, 1, 512, BF16, version=2).case("Mamba-2 130M, 512 tokens, bf16", BF16_TOLERANCE)
    else:
        yield mamba(device, 1, 256, FP32, 2, backward=False).case("Mamba-2 130M prefill, 256 tokens", 1e-4)


def draw(rng, device):
    batch, steps, width = draw_size(rng, 1, 64), draw_size(rng, 10, 300), draw_size(rng, 32, 512)
    name = f"sinabs dense, {batch} x {steps} steps, {width} wide"
    return sinabs_dense(device, batch, steps, width).case(name, SPIKING_TOLERANCE)
