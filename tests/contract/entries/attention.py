import torch

from ranvier import attention
from tests.contract.entry import Entry

HEADS, SIZE, WIDTH = 2, 16, 5


def grids(q):
    """Here a length is the height of the queries' grid. The keys' grid is one row more, turned on its side."""
    height = q.shape[-2] // WIDTH
    return {"q_grid": (height, WIDTH), "k_grid": (WIDTH, height + 1)}


def score_inputs(batch, length):
    return {
        "q": torch.randn(batch, HEADS, length * WIDTH, SIZE),
        "k": torch.randn(batch, HEADS, (length + 1) * WIDTH, SIZE),
        "table_h": torch.randn(length + WIDTH - 1, SIZE) * 0.5,
        "table_w": torch.randn(HEADS, length + WIDTH, SIZE) * 0.5,
        "content_bias": torch.randn(HEADS, SIZE) * 0.5,
        "bias_w": torch.randn(HEADS, SIZE) * 0.5,
    }


def attention_inputs(batch, length):
    return score_inputs(batch, length) | {"v": torch.randn(batch, HEADS, (length + 1) * WIDTH, SIZE)}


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


def add_inputs(batch, length):
    queries = length * WIDTH
    return {
        "logits": torch.randn(batch, queries, queries + WIDTH),
        "terms_h": torch.randn(batch, queries, length + WIDTH - 1 if length else 0),
        "terms_w": torch.randn(batch, queries, length + WIDTH),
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
# Triton notes which strides are multiples of 16, and these sizes agree in that.
SIZES = {"size": (2, 5), "similar_sizes": ((3, 6), (1, 9)), "large_size": (5, 37)}

ENTRIES = [
    Entry(
        name="attention.relative_attention",
        call=attend,
        inputs=attention_inputs,
        activations=["q", "k", "v"],
        huge_size=(64, 12),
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
        name="attention.relative_logits",
        call=score,
        inputs=score_inputs,
        activations=["q", "k"],
        huge_size=(16, 40),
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
        huge_size=(16, 40),
        thorough=False,
        refused=[
            ("q_grid", lambda inputs: {"q_grid": (4, 4)}),
            (r"terms\[0\]", lambda inputs: {"terms_h": inputs["terms_h"][..., 1:]}),
        ],
        **SIZES,
    ),
]
