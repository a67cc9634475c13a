import pytest
import torch

from ranvier.attention import RelativeAttention, RelativeTable, relative_attention, resize_table
from tests.support import assert_close, load_golden

GOLDEN = load_golden("attention", "tables")


@pytest.mark.parametrize("name", [name for name in GOLDEN if name.count("_") == 2])
def test_tables_match_the_origin(name):
    kind, outside, alignment = name.split("_")
    d, past, future, queries, keys = (GOLDEN[key].item() for key in ("d", "past", "future", "q_len", "k_len"))
    weight = {"learned": GOLDEN["learned"], "hybrid": GOLDEN["weight"]}.get(kind)
    options = {
        "kind": kind,
        "outside": outside,
        "alignment": alignment,
        "heads": None if weight is None else len(weight),
    }
    # The origin's learned table reaches one step less into the past than it is asked to.
    table = RelativeTable(d, past - (kind == "learned"), future, **options)
    if weight is not None:
        table.weight.data.copy_(weight)
    assert_close(table(queries, keys), GOLDEN[name])


@pytest.mark.parametrize("alignment", ["start", "end"])
@pytest.mark.parametrize("outside", ["zero", "edge", "extend"])
def test_an_offset_has_one_row_whatever_the_sizes(outside, alignment):
    table = RelativeTable(6, 3, 2, kind="fixed", outside=outside, alignment=alignment)
    wide = table(20)
    for queries, keys in ((1, 1), (2, 3), (7, 2), (2, 9), (3, 3)):
        first = 19 - ((keys if alignment == "end" else queries) - 1)
        assert_close(table(queries, keys), wide[first : first + queries + keys - 1])


def test_resizing():
    table = RelativeTable(4, 3, kind="learned", outside="resize", heads=2)
    expected = torch.nn.functional.interpolate(table.weight.mT, size=11, mode="linear").mT
    assert_close(table(6), expected)
    larger = table.resized(5)
    assert_close(larger.weight, expected)
    assert larger.weight.is_leaf and larger.weight.requires_grad
    assert resize_table(table.weight, 7) is table.weight


@pytest.mark.parametrize(
    "options",
    [{"kind": "learned", "outside": "extend"}, {"kind": "fixed", "heads": 2}, {"future": -1}, {"alignment": ""}],
)
def test_tables_refuse_what_has_no_meaning(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        RelativeTable(8, 4, **options)


@pytest.mark.parametrize("grid", [(9,), (3, 4), (2, 3, 2)])
def test_layer_is_the_function_between_its_projections(grid):
    layer = RelativeAttention(12, 2, grid, tables="hybrid", per_head=True, biases=True, rel_scale=1.0)
    x = torch.randn(2, *grid, 12)
    q, k, v = layer.qkv(x).view(2, -1, 3, 2, 6).permute(2, 0, 3, 1, 4)
    tables = [table(size) for table, size in zip(layer.tables, grid, strict=True)]
    biases = {"content_bias": layer.biases[0], "position_biases": list(layer.biases[1:])}
    heads = relative_attention(q, k, v, tables, q_grid=grid, rel_scale=1.0, **biases)
    expected = layer.proj(heads.transpose(1, 2).flatten(2))
    assert_close(layer(x), expected.view(x.shape))
    assert_close(layer(x.flatten(1, -2)), expected)
    assert_close(layer(x, x), expected.view(x.shape))
    layer(x).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_memory_gives_what_the_whole_sequence_does():
    layer, x = RelativeAttention(8, 2, 6, tables="hybrid", biases=True, is_causal=True), torch.randn(2, 15, 8)
    assert_close(layer(x[:, 10:], x), layer(x)[:, 10:])


def test_layer_takes_pooled_keys_class_tokens_and_empty_batches():
    layer = RelativeAttention(8, 2, (4, 6), index="ratio", prefix=1, dropout=0.5)
    x, context = torch.randn(2, 25, 8), torch.randn(2, 7, 8)
    assert not torch.equal(layer(x, context, k_grid=(2, 3)), layer(x, context, k_grid=(2, 3)))
    assert torch.equal(layer.eval()(x, context, k_grid=(2, 3)), layer(x, context, k_grid=(2, 3)))
    assert layer(x[:0]).shape == (0, 25, 8)
    with pytest.raises(ValueError, match="k_grid"):
        layer(x, context)


def test_layer_compiles_and_loads_onto_empty_storage():
    layer, x = RelativeAttention(8, 2, (3, 4), tables="hybrid", biases=True), torch.randn(2, 5, 4, 8)
    copy = RelativeAttention(8, 2, (3, 4), tables="hybrid", biases=True, device="meta").to_empty(device="cpu")
    copy.load_state_dict(layer.state_dict())
    assert_close(torch.compile(copy, fullgraph=True, backend="aot_eager")(x), layer(x))
