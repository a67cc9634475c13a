import torch

from ranvier import attention
from tests.contract.entry import Entry

HEADS, SIZE, WIDTH = 2, 16, 3
K_GRID, KEYS = (3, 5), 15


def grids(q):
    """Here a length is the height of the queries' grid."""
    return {"q_grid": (q.shape[-2] // WIDTH, WIDTH), "k_grid": K_GRID}


def score_inputs(batch, length):
    return {
        "q": torch.randn(batch, HEADS, length * WIDTH, SIZE),
        "k": torch.randn(batch, HEADS, KEYS, SIZE),
        "table_h": torch.randn(length + K_GRID[0] - 1, SIZE) * 0.5,
        "table_w": torch.randn(HEADS, WIDTH + K_GRID[1] - 1, SIZE) * 0.5,
        "content_bias": torch.randn(HEADS, SIZE) * 0.5,
        "bias_w": torch.randn(HEADS, SIZE) * 0.5,
    }


def attention_inputs(batch, length):
    return score_inputs(batch, length) | {"v": torch.randn(batch, HEADS, KEYS, SIZE)}


def attend(q, k, v, table_h, table_w, bias_w, **options):
    options = grids(q) | {"position_biases": (None, bias_w)} | options
    return attention.relative_attention(q, k, v, (table_h, table_w), **options)


def score(q, k, table_h, table_w, bias_w, **options):
    options = grids(q) | {"position_biases": (None, bias_w)} | options
    return attention.relative_logits(q, k, (table_h, table_w), **options)


def indexed_inputs(batch, length):
    """A grid that the GPU tiles in patches, with a class token, a given index map and a trained mask."""
    queries, keys = 1 + 2 * length, 1 + 3 * 60
    return {
        "q": torch.randn(batch, 1, queries, SIZE),
        "k": torch.randn(batch, 1, keys, SIZE),
        "v": torch.randn(batch, 1, keys, SIZE),
        "table_h": torch.randn(4, SIZE) * 0.5,
        "table_w": torch.randn(9, SIZE) * 0.5,
        "index_h": torch.randint(4, (length, 3)),
        "index_w": torch.randint(9, (2, 60), dtype=torch.int32),
        "attn_mask": torch.randn(keys),
    }


def attend_indexed(q, k, v, table_h, table_w, index_h, index_w, attn_mask):
    options = {"q_grid": (q.shape[2] // 2, 2), "k_grid": (3, 60), "prefix": 1, "attn_mask": attn_mask}
    return attention.relative_attention(q, k, v, (table_h, table_w), index=(index_h, index_w), **options)


def sequence_inputs(batch, length):
    """Transformer-XL, with a memory of 3."""
    q, k, v = (torch.randn(batch, 1, length + extra, SIZE) for extra in (0, 3, 3))
    return {"q": q, "k": k, "v": v, "table": torch.randn(1, length + 3, SIZE) * 0.5, "bias": torch.randn(1, SIZE)}


def attend_sequence(q, k, v, table, bias):
    options = {"q_grid": q.shape[2], "k_grid": k.shape[2], "position_biases": bias, "is_causal": True}
    return attention.relative_attention(q, k, v, table, **options)


def add_inputs(batch, length):
    return {
        "logits": torch.randn(batch, length * WIDTH, KEYS),
        "terms_h": torch.randn(batch, length * WIDTH, length + K_GRID[0] - 1 if length else 0),
        "terms_w": torch.randn(batch, length * WIDTH, WIDTH + K_GRID[1] - 1),
    }


def add(logits, terms_h, terms_w, **options):
    return attention.add_relative_logits(logits, (terms_h, terms_w), **grids(logits) | options)


REFUSED = [
    ("q_grid", lambda inputs: {"q_grid": (4, 4)}),
    ("k_grid", lambda inputs: {"k": inputs["k"][:, :, 1:]} | ({"v": inputs["v"][:, :, 1:]} if "v" in inputs else {})),
    ("too short", lambda inputs: {"table_h": inputs["table_h"][1:]}),
    (r"tables\[1\]", lambda inputs: {"table_w": inputs["table_w"][..., 1:]}),
    ("content_bias", lambda inputs: {"content_bias": inputs["content_bias"][0]}),
    ("index", lambda inputs: {"index": "nearest"}),
]
# Kernels are compiled for a class of grids: by which sizes are multiples of 16, and by how wide the last tile is.
SIZES = {"size": (2, 3), "similar_sizes": ((3, 5), (1, 4)), "large_size": (9, 41)}

ENTRIES = [
    Entry(
        name="attention.relative_attention",
        call=attend,
        inputs=attention_inputs,
        activations=["q", "k", "v"],
        huge_size=(64, 5),
        products=True,
        inductor=True,
        refused=[
            *REFUSED,
            ("v must", lambda inputs: {"v": inputs["v"][:1]}),
            ("attn_mask", lambda inputs: {"attn_mask": inputs["q"] > 0}),
            ("dropout_p", lambda inputs: {"dropout_p": 1.5}),
        ],
        **SIZES,
    ),
    Entry(
        name="attention.relative_attention-indexed",
        call=attend_indexed,
        inputs=indexed_inputs,
        activations=["q", "k", "v"],
        size=(1, 5),
        similar_sizes=((2, 6),),
        large_size=(3, 70),
        products=True,
        thorough=False,
        refused=[
            (r"index\[0\] must stay", lambda inputs: {"index_h": inputs["index_h"] + 4}),
            (r"index\[1\] must stay", lambda inputs: {"index_w": -1 - inputs["index_w"]}),
            (r"index\[1\]", lambda inputs: {"index_w": inputs["index_w"].float()}),
        ],
    ),
    Entry(
        name="attention.relative_attention-sequence",
        call=attend_sequence,
        inputs=sequence_inputs,
        activations=["q", "k", "v"],
        size=(1, 11),
        similar_sizes=((2, 64), (3, 77)),
        large_size=(3, 300),
        products=True,
        thorough=False,
        refused=[("too short", lambda inputs: {"table": inputs["table"][:, 1:]})],
    ),
    Entry(
        name="attention.relative_logits",
        call=score,
        inputs=score_inputs,
        activations=["q", "k"],
        huge_size=(16, 5),
        products=True,
        thorough=False,
        refused=[*REFUSED, ("hidden", lambda inputs: {"hidden": inputs["q"]})],
        **SIZES,
    ),
    Entry(
        name="attention.add_relative_logits",
        call=add,
        inputs=add_inputs,
        activations=["logits", "terms_h", "terms_w"],
        huge_size=(16, 5),
        thorough=False,
        refused=[
            ("q_grid", lambda inputs: {"q_grid": (4, 4)}),
            (r"terms\[0\]", lambda inputs: {"terms_h": inputs["terms_h"][..., 1:]}),
        ],
        **SIZES,
    ),
]
