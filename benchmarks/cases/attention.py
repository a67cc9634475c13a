"""Relative-position attention and its logits. Every time includes forming the bias from the tables."""

import contextlib
import functools
import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import ranvier
from benchmarks.case import DTYPE_NAMES, Call, Case, Recorded, Window, compiled, direct, draw_size
from ranvier import attention

FP32, BF16 = torch.float32, torch.bfloat16
FOLDED, WRITTEN, FLEX = "folded SDPA, compiled", "SDPA, bias written out", "FlexAttention"
CHECKED_SCORES = 2**23


def _leaf(*shape, device, dtype, spread=1.0):
    return torch.randn(shape, device=device).mul_(spread).to(dtype).requires_grad_()


def _sizes(grid):
    return "x".join(map(str, grid))


def _along(term, axis, axes):
    """(..., keys on one axis) with room for the keys' other axes."""
    return term.unflatten(-1, [term.shape[-1] if other == axis else 1 for other in range(axes)])


def _axis_terms(q, tables, indices, q_grid, biases=None):
    """(batch, heads, queries, keys on that axis) for each axis, formed as SAM and MViTv2 do."""
    if len(q_grid) == 1:  # Transformer-XL's shift, which reads the products along their diagonals
        (queries, keys), products = indices[0].shape, (q @ tables[0].mT).flatten(2)
        return [products[..., queries - 1 : -1].unflatten(2, (queries, -1))[..., :keys]]
    letters, terms = "xyz"[: len(q_grid)], []
    for axis, (table, index) in enumerate(zip(tables, indices, strict=True)):
        shifted = (q if biases is None else q + biases[axis][:, None]).unflatten(2, q_grid)
        rows = f"{'h' * (table.ndim == 3)}{letters[axis]}kd"
        term = torch.einsum(f"bh{letters}d,{rows}->bh{letters}k", shifted, table[..., index, :])
        terms.append(term.flatten(2, -2))
    return terms


def _summed(terms):
    return functools.reduce(torch.add, [_along(t, axis, len(terms)) for axis, t in enumerate(terms)]).flatten(
        -len(terms)
    )


def _on_reference(function):
    def reference(**inputs):
        with ranvier.backend("reference"):
            return function(**inputs)

    return reference


@dataclass(frozen=True)
class Attention:
    """SAM's and MViTv2's form: the ratio map, shared tables, unscaled terms. With `causal`, Transformer-XL's."""

    device: str
    batch: int
    heads: int
    q_grid: tuple[int, ...]
    size: int = 64
    dtype: torch.dtype = BF16
    pooled: tuple[int, ...] | None = None
    prefix: int = 0
    packed: bool = False
    causal: bool = False

    @property
    def k_grid(self):
        return self.pooled or self.q_grid

    @property
    def kind(self):
        return "offset" if self.causal else "ratio"

    @property
    def tokens(self):
        return math.prod(self.q_grid) + self.prefix, math.prod(self.k_grid) + self.prefix

    def inputs(self):
        leaf, (queries, keys) = functools.partial(_leaf, device=self.device, dtype=self.dtype), self.tokens
        if self.packed:
            parts = leaf(self.batch, queries, 3, self.heads, self.size).detach().permute(2, 0, 3, 1, 4)
            q, k, v = (part.requires_grad_() for part in parts.unbind())
        else:
            q, k, v = (leaf(self.batch, self.heads, count, self.size) for count in (queries, keys, keys))
        rows = [
            sum(pair) - 1 if self.causal else 2 * max(pair) - 1 for pair in zip(self.q_grid, self.k_grid, strict=True)
        ]
        tables = [leaf(count, self.size, spread=self.size**-0.5) for count in rows]
        return {"q": q, "k": k, "v": v, "tables": tables, "q_grid": self.q_grid}

    def one_head(self, inputs):
        """A part of the problem that the reference can hold: one head, and if need be a shorter grid of queries."""
        queries, keys = self.tokens
        q_grid = (max(1, min(self.q_grid[0], self.q_grid[0] * CHECKED_SCORES // (queries * keys))), *self.q_grid[1:])
        cut = {name: inputs[name][-1:, -1:] for name in "qkv"}
        cut["q"] = cut["q"][:, :, : math.prod(q_grid) + self.prefix]
        return inputs | {name: part.detach().requires_grad_() for name, part in cut.items()} | {"q_grid": q_grid}

    def function(self, q, k, v, tables, q_grid):
        options = {"index": self.kind, "rel_scale": 1.0, "prefix": self.prefix, "is_causal": self.causal}
        return attention.relative_attention(q, k, v, tables, q_grid=q_grid, k_grid=self.k_grid, **options)

    def _terms(self):
        indices = [
            attention.index_map(self.kind, *pair, self.device) for pair in zip(self.q_grid, self.k_grid, strict=True)
        ]
        return lambda q, tables: _axis_terms(q[:, :, self.prefix :], tables, indices, self.q_grid)

    def _where(self):
        return torch.unravel_index(torch.arange(math.prod(self.k_grid), device=self.device), self.k_grid)

    def _visible(self):
        queries, keys = self.tokens
        return torch.ones(queries, keys, dtype=torch.bool, device=self.device).tril(keys - queries)

    def written_out(self, **inputs):
        terms, hidden = self._terms(), ~self._visible() if self.causal else None

        def run(q, k, v, tables, q_grid):
            bias = _summed(terms(q, tables))
            bias = F.pad(bias, (self.prefix, 0, self.prefix, 0)) if self.prefix else bias
            return F.scaled_dot_product_attention(
                q, k, v, bias if hidden is None else bias.masked_fill(hidden, -math.inf)
            )

        return functools.partial(run, **inputs)

    def folded(self, **inputs):
        """Plain SDPA on wider heads: the queries carry their terms, and the keys their one-hot coordinates."""
        terms, scale, extra = self._terms(), self.size**-0.5, -(self.size + sum(self.k_grid)) % 8
        codes = torch.cat([F.one_hot(r, count) for r, count in zip(self._where(), self.k_grid, strict=True)], 1)
        codes = F.pad(codes, (0, extra, self.prefix, 0)).to(self.dtype)
        cudnn = self.device == "cuda" and self.dtype != FP32 and self.size + codes.shape[1] <= 256
        backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

        def run(q, k, v, tables, q_grid):
            carried = F.pad(torch.cat(terms(q, tables), -1) / scale, (0, extra, self.prefix, 0))
            wide_q, wide_k = torch.cat([q, carried], -1), torch.cat([k, codes.expand(*k.shape[:2], -1, -1)], -1)
            with sdpa_kernel(backends, set_priority=True) if cudnn else contextlib.nullcontext():
                return F.scaled_dot_product_attention(wide_q, wide_k, v, scale=scale)

        return compiled(run)(**inputs)

    def flex(self, **inputs):
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        terms, prefix, (queries, keys) = self._terms(), self.prefix, self.tokens
        steps = [math.prod(self.k_grid[axis + 1 :]) for axis in range(len(self.k_grid))]
        blocks = None
        if self.causal:
            blocks = create_block_mask(
                lambda b, h, i, j: j <= i + keys - queries, None, None, queries, keys, self.device
            )

        # A class token reads a column of zeros that follows each axis's terms.
        columns = [F.pad(r, (prefix, 0), value=count) for r, count in zip(self._where(), self.k_grid, strict=True)]

        def run(q, k, v, tables, q_grid):
            parts = [F.pad(term, (0, 1, prefix, 0)) if prefix else term for term in terms(q, tables)]

            def add_terms(score, b, h, i, j):
                for part, column, step, count in zip(parts, columns, steps, self.k_grid, strict=True):
                    score = score + part[b, h, i, column[j] if prefix else j // step % count]
                return score

            return flex_attention(q, k, v, add_terms, blocks)

        return compiled(run)(**inputs)

    def bias_free(self, q, k, v, **_):
        causal = causal_lower_right(*self.tokens) if self.causal else None

        def run():
            half = self.device == "cuda" and self.dtype != FP32 and not self.causal
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if half else contextlib.nullcontext():
                return F.scaled_dot_product_attention(q, k, v, causal)

        return Call(run, wrt=[q, k, v])

    def case(self, interfaces=("function",), flex=False, **extras):
        ours = {"function": direct(self.function), "compiled": compiled(self.function)}
        scores = self.batch * self.heads * math.prod(self.tokens)
        peers = {WRITTEN: self.written_out} if scores <= 2**30 else {}
        if self.device == "cuda":
            peers |= {FOLDED: self.folded} if len(self.q_grid) > 1 else {}
            peers |= {FLEX: self.flex} if flex else {}
        name = f"{self.batch} x {self.heads} heads, {_sizes(self.q_grid)}"
        name += f" on {_sizes(self.pooled)}" if self.pooled else ""
        notes = ", class token" * self.prefix + ", packed" * self.packed + ", causal" * self.causal
        return Case(
            f"{name}, d {self.size} {DTYPE_NAMES[self.dtype]}{notes}",
            self.inputs,
            {interface: ours[interface] for interface in interfaces},
            peers,
            reference=_on_reference(self.function),
            check_on=self.one_head,
            bound=self.bias_free,
            **extras,
        )


def layer_case(problem):
    """`RelativeAttention`, projections included, beside the same weights around SDPA with the bias written out."""
    dim, grid = problem.heads * problem.size, problem.q_grid

    def build(x):
        torch.manual_seed(0)
        layer = attention.RelativeAttention(dim, problem.heads, grid, index="ratio", rel_scale=1.0)
        return layer.to(problem.dtype).to(x.device, x.dtype)

    def ours(x):
        layer = build(x)
        return Call(functools.partial(layer, x), wrt=[x, *layer.parameters()])

    def written_out(x):
        layer = build(x)
        attend = problem.written_out(tables=[table.weight for table in layer.tables], q_grid=grid)

        def run():
            q, k, v = layer.qkv(x).view(len(x), -1, 3, problem.heads, problem.size).permute(2, 0, 3, 1, 4)
            return layer.proj(attend(q=q, k=k, v=v).transpose(1, 2).reshape(x.shape))

        return Call(run, wrt=[x, *layer.parameters()])

    tokens = problem.batch * math.prod(grid)
    flops = 8 * tokens * dim**2 + 4 * tokens * math.prod(grid) * dim
    return Case(
        f"layer, {problem.batch} x {_sizes(grid)} x {dim} {DTYPE_NAMES[problem.dtype]}",
        lambda: {"x": _leaf(problem.batch, *grid, dim, device=problem.device, dtype=problem.dtype)},
        {"layer": ours},
        {WRITTEN: written_out},
        reference=_on_reference(lambda x: build(x)(x)),
        check_on=Window(1, {"x": 0}),
        flops=(flops, 3 * flops),
    )


@dataclass(frozen=True)
class Logits:
    """The two operations that stop at the logits, with the offset map."""

    device: str
    batch: int
    heads: int
    grid: tuple[int, ...]
    size: int = 64
    dtype: torch.dtype = FP32

    def _leaf(self, *shape, spread=1.0):
        return _leaf(*shape, device=self.device, dtype=self.dtype, spread=spread)

    def add_inputs(self):
        rows = self.batch * self.heads, math.prod(self.grid)
        return {"logits": self._leaf(*rows, rows[1]), "terms": [self._leaf(*rows, 2 * n - 1) for n in self.grid]}

    def add(self, logits, terms):
        return attention.add_relative_logits(logits, terms, q_grid=self.grid)

    def plain_add(self, logits, terms):
        token, picked = torch.arange(logits.shape[1], device=logits.device), []
        for axis, (term, count) in enumerate(zip(terms, self.grid, strict=True)):
            p = token // math.prod(self.grid[axis + 1 :]) % count
            columns = torch.arange(count, device=logits.device) - p[:, None] + count - 1
            picked.append(term.gather(-1, columns.expand(len(term), -1, -1)))
        return logits + _summed(picked)

    def whole_inputs(self):
        q, k = (self._leaf(self.batch, self.heads, math.prod(self.grid), self.size) for _ in range(2))
        tables = [self._leaf(self.heads, 2 * n - 1, self.size, spread=self.size**-0.5) for n in self.grid]
        biases = [self._leaf(self.heads, self.size, spread=0.1) for _ in range(len(self.grid) + 1)]
        return {"q": q, "k": k, "tables": tables, "content_bias": biases[0], "position_biases": biases[1:]}

    def whole(self, **inputs):
        return attention.relative_logits(**inputs, q_grid=self.grid, scale=1.0)

    def plain_whole(self, q, k, tables, content_bias, position_biases):
        indices = [attention.index_map("offset", count, count, q.device) for count in self.grid]
        return (q + content_bias[:, None]) @ k.mT + _summed(_axis_terms(q, tables, indices, self.grid, position_biases))

    def _case(self, title, inputs, function, plain, window, extras):
        return Case(
            f"{title}, {self.batch * self.heads} x {_sizes(self.grid)} {DTYPE_NAMES[self.dtype]}",
            inputs,
            {"function": direct(function)},
            {"PyTorch": direct(plain), "torch.compile": compiled(plain)},
            reference=_on_reference(function),
            check_on=window,
            **extras,
        )

    def add_case(self, **extras):
        moved = self.batch * self.heads * math.prod(self.grid) ** 2 * self.dtype.itemsize
        window, extras = Window(1, {"logits": 0, "terms": 0}), extras | {"traffic": (2 * moved, 3 * moved)}
        return self._case("logit add", self.add_inputs, self.add, self.plain_add, window, extras)

    def whole_case(self, **extras):
        window = Window(1, {"q": 0, "k": 0})
        return self._case(f"logits, d {self.size}", self.whole_inputs, self.whole, self.plain_whole, window, extras)


def _scaling(problem):
    """The hooks of a case that is also timed at start-up and with a larger batch."""
    return {"startup": True, "grown": lambda factor: replace(problem, batch=factor * problem.batch).case()}


def _gpu_cases():
    both = ("function", "compiled")
    sam, windows = Attention("cuda", 4, 12, (64, 64)), Attention("cuda", 100, 12, (14, 14))
    video = Attention("cuda", 4, 4, (8, 14, 14), 96)
    for problem, target, recorded, extras in (
        (
            sam,
            (0.60, 2.6),
            {FOLDED: Recorded((0.855, 5.52)), FLEX: Recorded((8.66, 31.3)), "flash_4": Recorded((0.894, None))},
            {"headline": "SAM attention, 64x64"},
        ),
        (
            windows,
            (0.104, 0.42),
            {FOLDED: Recorded((0.208, 1.78), (0.207, 0.842))},
            {"headline": "SAM attention, 14x14", **_scaling(windows)},
        ),
        (video, (0.10, 0.40), {FOLDED: Recorded((0.245, 2.44), (0.119, 0.575))}, {}),
    ):
        yield problem.case(both, flex=True, target=target, recorded=recorded, **extras)
    logits = Logits("cuda", 8, 8, (32, 32))
    yield logits.add_case(
        target=(0.20, 0.33),
        recorded={"torch.compile": Recorded((0.190, 0.821), (0.189, 0.469)), "origin": Recorded((0.794, 1.72))},
    )
    yield logits.whole_case(
        target=(0.29, 0.88),
        recorded={"torch.compile": Recorded((0.584, 1.77), (0.580, 1.48)), "origin": Recorded((35.7, None))},
    )
    for problem in (
        Attention("cuda", 512, 8, (7, 7), 32),
        Attention("cuda", 32, 8, (20, 30)),
        Attention("cuda", 64, 1, (56, 56), 96, pooled=(14, 14), prefix=1),
        Attention("cuda", 1, 12, (128, 128)),
        Attention("cuda", 8, 8, (1024,), pooled=(2048,), causal=True),
    ):
        yield problem.case(flex=True)
    for problem in (
        replace(sam, batch=2, heads=16, size=80, packed=True),
        replace(sam, q_grid=(61, 67), dtype=torch.float16),
        replace(sam, batch=1, dtype=FP32),
        replace(windows, batch=75, heads=16, size=80, packed=True),
        replace(video, pooled=(8, 7, 7), batch=16, prefix=1),
    ):
        yield problem.case()
    yield layer_case(windows)
    yield Logits("cuda", 8, 8, (6, 13, 11), dtype=BF16).add_case()
    yield Logits("cuda", 8, 8, (30, 34), dtype=BF16).whole_case()


def _cpu_cases():
    sam = Attention("cpu", 1, 2, (64, 64), dtype=FP32)
    windows = replace(sam, batch=8, heads=12, q_grid=(14, 14))
    yield sam.case(target_ratio=1.5, headline="SAM attention, 64x64")
    yield windows.case(target_ratio=1, **_scaling(windows))
    for problem in (
        replace(sam, heads=4, q_grid=(8, 14, 14), size=96),
        replace(sam, batch=64, heads=4, q_grid=(7, 7), size=32),
        replace(sam, batch=2, heads=4, q_grid=(20, 30)),
        replace(sam, batch=4, heads=1, q_grid=(56, 56), pooled=(14, 14), size=96, prefix=1),
        replace(sam, heads=4, q_grid=(512,), pooled=(1024,), causal=True),
        replace(windows, dtype=BF16),
    ):
        yield problem.case(target_ratio=1)
    yield layer_case(windows)
    logits = Logits("cpu", 2, 4, (32, 32))
    yield logits.add_case()
    yield logits.whole_case()


def cases(device):
    return _gpu_cases() if device == "cuda" else _cpu_cases()


def draw(rng, device):
    on_gpu, axes = device == "cuda", rng.choice([2, 2, 3])
    longest = (64 if on_gpu else 32) if axes == 2 else (16 if on_gpu else 10)
    grid = tuple(draw_size(rng, 3, longest) for _ in range(axes))
    # With one key on an axis, its table's gradient is zero and has no relative error.
    pooled = tuple(max(size // rng.choice([1, 2, 4]), 2) for size in grid) if rng.random() < 0.3 else None
    heads = draw_size(rng, 1, 16)
    scores = draw_size(rng, 2**22, 2**28) if on_gpu else draw_size(rng, 2**18, 2**23)
    tokens = min(scores // math.prod(pooled or grid), 2**19 if on_gpu else 2**15)
    return Attention(
        device,
        max(1, tokens // (heads * math.prod(grid))),
        heads,
        grid,
        size=rng.choice([16, 32, 64, 64, 72, 80, 96, 128]),
        dtype=rng.choice([BF16, BF16, torch.float16, FP32] if on_gpu else [FP32, FP32, BF16]),
        pooled=pooled,
        prefix=int(rng.random() < 0.3),
        packed=pooled is None and rng.random() < 0.5,
    ).case()
