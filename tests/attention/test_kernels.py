"""Each way in which the kernels tile a problem, against the reference."""

import pytest

from ranvier.attention import slabs
from tests.attention.problems import attend, check, problem, score

kernels = pytest.mark.backends("numba", "interpreter", "cuda")

# On a GPU, tiles are runs of keys on small grids and patches on large ones; a long axis goes by bands or slabs.
ATTENTION = {
    "runs": {"q_grid": (3, 4), "k_grid": (9, 9), "batch": 2, "index": "ratio", "rel_scale": 0.5},
    "runs, 3 axes, class tokens": {"q_grid": (2, 3, 2), "k_grid": (3, 5, 9), "prefix": 2, "index": "ratio", "d": 24},
    "runs, all options": {
        **{"q_grid": (7, 10), "k_grid": (17, 5), "d": 80, "dv": 8, "heads": 1},
        **{"biases": True, "per_head": True, "mask": "float", "dropout_p": 0.25},
    },
    "runs, repeated rows": {"q_grid": (3, 5), "k_grid": (6, 4), "rows": 4, "mask": "bool", "biases": True},
    "runs, causal": {"q_grid": (12, 12), "k_grid": (10, 13), "is_causal": True, "heads": 1, "biases": True},
    "patches": {"q_grid": (3, 4), "k_grid": (16, 24), "per_head": True, "mask": "padding"},
    "patches, aligned mask": {"q_grid": (2, 3), "k_grid": (20, 48), "prefix": 8, "heads": 1, "mask": "float"},
    "runs, aligned mask": {"q_grid": (3, 5), "k_grid": (8, 14), "heads": 1, "mask": "bool"},
    "patches, ragged, class token": {"q_grid": (2, 3), "k_grid": (3, 70), "prefix": 1, "heads": 1, "mask": "bool"},
    "patches, 3 axes": {"q_grid": (2, 1, 3), "k_grid": (9, 2, 41), "heads": 1, "dropout_p": 0.1, "index": "ratio"},
    "long axis, memory": {"q_grid": (70,), "k_grid": (140,), "is_causal": True, "biases": True, "per_head": True},
    "long axis, class token": {"q_grid": (75,), "prefix": 1, "index": "ratio", "mask": "bool", "dropout_p": 0.2},
    "long axis, given rows": {"q_grid": (140,), "k_grid": (70,), "rows": 9, "heads": 1, "is_causal": True},
    "negative scale": {"q_grid": (3, 3), "scale": -0.3, "rel_scale": 0.4},
}
LOGITS = {
    "2 axes": {"q_grid": (7, 10), "k_grid": (9, 8), "biases": True, "per_head": True, "mask": "hidden", "batch": 2},
    "3 axes, class token": {"q_grid": (2, 3, 2), "k_grid": (3, 5, 9), "prefix": 1, "index": "ratio", "d": 24},
    "over 1024 keys": {"q_grid": (1, 3), "k_grid": (70, 17), "heads": 1},
    "long axis": {"q_grid": (70,), "k_grid": (90,), "biases": True, "mask": "hidden", "prefix": 1},
}


@kernels
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(backend, name, dtype, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_SCORES", 1)
    check(attend, *problem(**ATTENTION[name]), backend.device, dtype)


@kernels
@pytest.mark.parametrize("name", LOGITS)
def test_logits(backend, name, dtype):
    check(score, *problem(**LOGITS[name]), backend.device, dtype)
