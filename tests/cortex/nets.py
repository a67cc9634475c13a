"""Small networks that the tests share."""

import torch

from ranvier import cortex


def small(
    sheet=None, *, inhibitory=None, lateral=True, size=0.5, density=7, device=None, dtype=torch.float32, **options
):
    """The network of golden/settling.npz. `options` go to its sheet, and `inhibitory` to that projection."""
    options = {"output": cortex.Ramp(0.1, 0.65)} | ({} if sheet else {"tsettle": 4}) | options
    sheets = {
        "input": cortex.InputSheet(size + 0.25, 8),
        "v1": (sheet or cortex.SettlingSheet)(size, density, **options),
    }
    projections = {"aff": cortex.Projection("input", "v1", radius=0.26, rate=0.5)}
    if lateral:
        inhibitory = {"radius": 0.3, "strength": -0.9, "rate": 0.4} | (inhibitory or {})
        projections["exc"] = cortex.Projection("v1", "v1", radius=0.15, strength=0.9, rate=0.2)
        projections["inh"] = cortex.Projection("v1", "v1", **inhibitory)
    return cortex.Network(sheets, projections, seed=0, dtype=dtype, pattern=cortex.Blobs(size=0.3, extent=0.5)).to(
        device
    )


def largest_error(actual, expected):
    assert actual.shape == expected.shape
    return (actual.cpu().double() - expected.cpu().double()).abs().max().item()


def same_bits(first, second):
    first, second = (net if isinstance(net, dict) else net.state_dict() for net in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def snapshot(net):
    return {key: tensor.clone() for key, tensor in net.state_dict().items()}
