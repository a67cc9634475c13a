import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp

SCALE = 1.0


def functions_kernel(task, x, out, size):
    start = task * xp.LANES
    value = xp.load(x + start, size - start)
    for row, result in enumerate((xp.exp(value), xp.exp2(value), xp.log(value), xp.sigmoid(value))):
        xp.store(out + row * size + start, result, size - start)
    if task == 0:
        for index in range(size):
            out[4 * size + index] = xp.exp(x[index])
            out[5 * size + index] = xp.log(x[index])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_right_to_a_few_ulps_over_the_whole_range(dtype):
    info = torch.finfo(dtype)
    reach = math.log(info.max)
    special = torch.tensor([0.0, 1.0, math.inf, -math.inf, math.nan, info.tiny / 4, info.max, -info.max], dtype=dtype)
    x = torch.cat([torch.linspace(-1.1 * reach, 1.1 * reach, 4001, dtype=dtype), torch.rand(500, dtype=dtype), special])
    out = torch.empty(6, len(x), dtype=dtype)
    cpu.launch(functions_kernel, math.ceil(len(x) / cpu.LANES), x, out, len(x), dtype=dtype)
    wide = x.double()
    expected = torch.stack([wide.exp(), wide.exp2(), wide.log(), wide.sigmoid(), wide.exp(), wide.log()]).to(dtype)
    torch.testing.assert_close(out, expected, rtol=4 * info.eps, atol=4 * info.tiny, equal_nan=True)


@staged
def copy_each(sources, targets, start, count, stride):
    for source, target in zip(sources, targets, strict=True):
        xp.store(target + start, xp.load(source + start * stride, count, stride), count)


def copy_kernel(task, sources, targets, size, stride):
    copy_each(sources, targets, task * xp.LANES, size - task * xp.LANES, stride)


@pytest.mark.parametrize("stride", [0, 1, 3])
def test_loads_and_stores_convert_as_torch_does_and_stay_in_bounds(stride):
    size = 1003
    wide = torch.cat([torch.tensor([math.nan, 0, 0, math.inf, 0, 0, 3.4e38]), torch.randn(3 * size) * 50])
    sources = (wide, wide, wide.half(), wide.bfloat16(), wide.nan_to_num(0, 0, 0).clamp(0, 255), wide > 0)
    dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.uint8, torch.float32)
    targets = tuple(torch.full((size + 20,), 7, dtype=dtype) for dtype in dtypes)
    cpu.launch(copy_kernel, math.ceil(size / cpu.LANES), sources, targets, size, stride)
    for source, target in zip(sources, targets, strict=True):
        expected = source.as_strided((size,), (stride,)).to(target.dtype)
        torch.testing.assert_close(target[:size], expected, rtol=0, atol=0, equal_nan=True)
        assert (target[size:] == 7).all()


def scaled(value):
    return value * SCALE


def row_sum_kernel(task, x, out, width, offset, scratch):
    total = xp.full(0.0)
    for start in range(0, width, xp.LANES):
        total += scaled(xp.load(x + task * width + start, count=width - start))
    xp.store(scratch, total)
    out[task] = xp.sum(xp.gather(scratch, xp.LANES - 1 - xp.arange())) + offset


def row_sums(x, scale):
    out = torch.empty(len(x))
    cpu.launch(row_sum_kernel, len(x), x, out, x.shape[1], 0.5, cpu.Scratch(cpu.LANES, torch.float32), SCALE=scale)
    return out


def test_variants_do_not_share_code_and_python_threads_may_launch_at_once():
    x = torch.randn(301, 37)
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda scale: row_sums(x, scale), [2.0, 3.0] * 8))
    finally:
        torch.set_num_threads(previous)
    for result, scale in zip(results, [2.0, 3.0] * 8, strict=True):
        torch.testing.assert_close(result, x.sum(1) * scale + 0.5, atol=1e-4, rtol=1e-5)


def test_editing_a_helper_in_another_file_is_not_hidden_by_the_disk_cache(tmp_path):
    (tmp_path / "main.py").write_text(
        "import importlib, pathlib, torch\n"
        "from ranvier.runtime import cpu\n"
        "def kernel(task, out):\n"
        "    out[task] = answer()\n"
        "for value in (1.0, 22.0):\n"
        "    pathlib.Path('helper.py').write_text(f'def answer():\\n    return {value}\\n')\n"
        "    importlib.invalidate_caches()\n"
        "    answer = importlib.reload(importlib.import_module('helper')).answer\n"
        "    cpu._variants.clear()\n"
        "    cpu.launch(kernel, 1, out := torch.empty(1))\n"
        "    print(out.item())\n"
    )
    output = subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, text=True)
    assert output.split() == ["1.0", "22.0"]
