import torch

from ranvier import cortex
from tests.contract.entry import Entry


def learn_then_respond(images, inhibition):
    """Every kind of drive and both kernels, on a sheet as wide as the images."""
    width = inhibition.shape[1]
    bounds = (0, 0, width / 8, 5 / 8)
    sheets = {
        "input": cortex.InputSheet(density=8, bounds=bounds),
        "v1": cortex.SettlingSheet(density=8, bounds=bounds, tsettle=2, output=cortex.Homeostatic(0.3)),
    }
    projections = {
        "afferent": cortex.Projection("input", "v1", reach=1, weights=cortex.Gaussian(0.2), rate=0.5),
        "inhibitory": cortex.Projection("v1", "v1", reach=2, strength=-0.8, rate=0.4),
    }
    net = cortex.Network(sheets, projections, dtype=inhibition.dtype, device=inhibition.device)
    net.projections["inhibitory"].set_fields(inhibition)
    for image in images[:1]:
        net.present(image)
    return net.present(images, learn=False), net.projections["inhibitory"].fields()


def inputs(batch, width):
    return {"images": torch.rand(batch, 5, width), "inhibition": torch.rand(5, width, 5, 5) / 10}


STATEFUL = "the call builds a network; tests/cortex covers presenting to one that is built"
NO_GRADIENT = "a network learns by its own rule"

ENTRIES = [
    Entry(
        name="cortex.present",
        call=learn_then_respond,
        inputs=inputs,
        activations=["images"],
        constants=["images", "inhibition"],
        size=(2, 7),
        similar_sizes=((3, 9), (4, 16)),
        edge_sizes=((1, 1), (0, 5)),
        large_size=(9, 1500),
        refused=[
            ("image must have shape", lambda good: {"images": good["images"][:, 1:]}),
            ("image must have one of the dtypes", lambda good: {"images": good["images"].long()}),
            ("fields must have shape", lambda good: {"inhibition": good["inhibition"][..., 1:]}),
        ],
        exempt={
            **dict.fromkeys(("torch_compile", "torch_compile_with_dynamic_sizes", "cuda_graph"), STATEFUL),
            **dict.fromkeys(("no_host_synchronisation", "broadcasts_are_not_materialised"), STATEFUL),
            **dict.fromkeys(
                ("only_the_main_gradient", "each_gradient_alone", "transform_is_right_or_raises"), NO_GRADIENT
            ),
            **dict.fromkeys(("backward_keeps_the_forward_backend", "backward_twice_over_one_graph"), NO_GRADIENT),
            "other_devices_take_the_reference": "building a network reads its weights, which meta tensors lack",
            "float16": "a network is float32 or float64, or its learning would be lost; images may be 16-bit",
            "many_tiles_in_half_precision": "as for float16",
            "nan": "a NaN is refused before it can spoil the weights; tests/cortex covers it",
        },
    )
]
