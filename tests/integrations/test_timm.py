import importlib
import importlib.util
import sys
from unittest.mock import MagicMock

import pytest
import torch

import ranvier
from tests.integrations.twins import assert_train_alike, twins

TOLERANCE = 5e-5
_TORCHVISION = "datasets models models.feature_extraction ops ops.misc transforms transforms.functional".split()


@pytest.fixture(scope="module")
def timm():
    """The real timm. torchvision, which must match torch's build, is stood in for during the import if it is absent.

    timm uses it for data loading and frozen batch norm, neither of which these models touch.
    """
    if not importlib.util.find_spec("timm"):
        pytest.skip("needs timm")
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("torchvision", *(f"torchvision.{part}" for part in _TORCHVISION)):
            patch.setitem(sys.modules, name, MagicMock(FrozenBatchNorm2d=type("Absent", (torch.nn.Module,), {})))
        return importlib.import_module("timm")


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def mvit(timm, size, **settings):
    mvitv2 = timm.models.mvitv2
    config = mvitv2.MultiScaleVitCfg(depths=(1, 2), embed_dim=16, num_heads=1, **settings)
    model = mvitv2.MultiScaleVit(config, img_size=(size, size), num_classes=5)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.2)
        # A bias that is added to every key cannot change the softmax, so its gradient is rounding noise.
        parameter.requires_grad_("norm_k.bias" not in name)
    return model


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("class_token", [False, True])
def test_mvitv2_trains_alike(backend, timm, class_token):
    images = torch.randn(2, 3, 32, 32, device=backend.device)
    plain, fused = twins(mvit(timm, 32, use_cls_token=class_token).to(backend.device), 3)
    assert_train_alike(plain, fused, lambda model: model.forward_features(images), TOLERANCE)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("grid", [(8, 8), (8, 16), (12, 12)])
def test_grids_that_do_not_divide_follow_timms_rounding(backend, timm, grid):
    layer = timm.models.mvitv2.MultiScaleAttention(
        16, 16, (16, 16), 2, mode="max", kernel_kv=(3, 3), stride_kv=(3, 3), has_cls_token=False
    )
    x = torch.randn(2, grid[0] * grid[1], 16)
    assert_train_alike(*twins(layer, 1), lambda model: model(x, list(grid))[0], TOLERANCE)


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("settings", [{"stride": 2}, {"dim_head": 8, "scale_pos_embed": True}], ids=str)
def test_bottleneck_attention_trains_alike(backend, timm, settings):
    layer = timm.layers.bottleneck_attn.BottleneckAttn(12, 32, (4, 6), num_heads=2, **settings).to(backend.device)
    x = torch.randn(2, 12, 4, 6, device=backend.device)
    assert_train_alike(*twins(layer, 1), lambda model: model(x), TOLERANCE)


def test_pool_first_attention_is_left_because_timm_cannot_run_it(timm):
    model = mvit(timm, 32, pool_first=True)
    report = ranvier.accelerate(model)
    assert not report.swapped and len(report.left) == 3
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 3, 32, 32))
