"""Compiles the Triton kernels behind contract entries, with no GPU, and prints what each needs.

python -m tests.contract.kernels spiking.neuron --target sm_90 --dtype bfloat16 --size 64 512
"""

import argparse
import ast
import re
from pathlib import Path

import torch

import ranvier
from ranvier.runtime import offline
from tests.contract.entry import load_entries

PACKAGE = Path(ranvier.__file__).parent
# float32 takes the most shared memory, so it goes to the cards with the least.
QUICK = [("sm_90", torch.bfloat16), ("sm_80", torch.float32), ("gfx942", torch.float32)]
FULL = [(target, dtype) for target, _ in QUICK for dtype in (torch.bfloat16, torch.float32, torch.float64)]
RECOMPILE_TEST = "new_sizes_do_not_recompile"


def compile_entry(entry, target, dtype, sizes):
    """The distinct kernels of a forward and backward pass at each size."""
    with ranvier.backend("triton"), offline.compile_only(target) as compiled:
        for size in sizes:
            entry.run(entry.sample("cpu", dtype, torch.promote_types(dtype, torch.float32), size))
    return list({kernel.hash: kernel for kernel in compiled}.values())


def defined_kernels(folder):
    """(file, name) of each Triton kernel in a folder: the decorated functions named `*_kernel` beside Triton code."""
    return {
        (path.resolve(), node.name)
        for path in folder.rglob("*.py")
        if "import triton" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and node.name.endswith("_kernel")
        if any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
    }


def overwrites_a_busy_tile(kernel):
    """Whether a loop loads into shared memory that an unfinished product may still be reading.

    On Hopper, Triton 3.6 gives a pipelined tile one buffer too few when element-wise code reads it beside a product.
    """
    tiles, read, busy = {}, set(), set()
    for line in kernel.asm.get("ttgir", "").splitlines():
        names = re.findall(r"%\w+", line)
        if "ttg.memdesc_index" in line:
            tiles[names[0]] = object()
        elif "ttg.memdesc_trans" in line:
            tiles[names[0]] = tiles.get(names[1])
        elif "ttg.local_load" in line:
            read.add(tiles.get(names[1]))
        elif "warp_group_dot " in line:
            busy |= {tiles.get(name) for name in names[1:3]}
        elif "pendings = 0" in line and "warp_group_dot_wait" in line:
            busy.clear()
        elif "copy_global_to_local" in line and (busy & read) - {None}:
            return True
    return False


def reads_a_lost_descriptor(kernel):
    """Whether a Hopper product of one step shares a tile's descriptor with a longer product in a later block.

    ptxas 12.8 then forgets the value from which the longer product's further descriptors are counted.
    """
    first_blocks, block, steps = {}, 0, []
    for line in kernel.asm.get("ptx", "").splitlines():
        if line.startswith("$L__BB") or "%bb." in line:
            block += 1
        elif "wgmma.mma_async" in line:
            steps.append(re.findall(r"%rd\d+", line))
        elif "wgmma.commit_group" in line:
            for descriptors in ({step[0] for step in steps}, {step[-1] for step in steps}):
                if len(descriptors) == 1:
                    first_blocks.setdefault(descriptors.pop(), block)
                elif any(first_blocks.get(descriptor, block) != block for descriptor in descriptors):
                    return True
            steps = []
    return False


def faults(family, full):
    """Yields each way in which a family's kernels break the contract. One that does not compile raises."""
    uncovered = defined_kernels(PACKAGE / family)
    for entry in load_entries(family):
        sizes, uncovered_before = [entry.size, *entry.compile_sizes], len(uncovered)
        for target, dtype in FULL if full else QUICK:
            if dtype == torch.float64 and "float64" in entry.exempt:
                continue
            if target != "sm_90" and not (full or entry.thorough or len(uncovered) < uncovered_before):
                continue  # an earlier entry has taken these kernels to the other targets
            kernels = compile_entry(entry, target, dtype, sizes)
            codes = [kernel.src.fn.fn.__code__ for kernel in kernels]
            uncovered -= {(Path(code.co_filename).resolve(), code.co_name) for code in codes}
            for kernel in filter(overwrites_a_busy_tile, kernels):
                yield f"{entry.name}: {kernel.name} loads over a tile that a product is reading"
            for kernel in filter(reads_a_lost_descriptor, kernels):
                yield f"{entry.name}: {kernel.name} shares a descriptor in a way that ptxas miscompiles"
            for card in ("sm_80", "sm_86", "sm_89") if target == "sm_80" else (target,):
                limit = offline.TARGETS[card].shared_memory
                # Tile rules may shrink for the smaller cards. What fits them as built for sm_80 needs no second build.
                if any(kernel.metadata.shared > limit for kernel in kernels):
                    for kernel in compile_entry(entry, card, dtype, sizes):
                        if (shared := kernel.metadata.shared) > limit:
                            yield f"{entry.name}: {kernel.name} needs {shared} bytes in {dtype}; {card} has {limit}"
            if target == "sm_90" and not entry.exempt.keys() & {RECOMPILE_TEST, f"{RECOMPILE_TEST}:cuda"}:
                built = {kernel.hash for kernel in kernels}
                for kernel in compile_entry(entry, target, dtype, entry.similar_sizes):
                    if kernel.hash not in built:
                        yield f"{entry.name}: {kernel.name} is compiled again for a similar size"
    for path, name in sorted(uncovered):
        yield f"no entry reaches {name} in {path}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a family, or the start of an entry's name")
    parser.add_argument("--target", default="sm_90", choices=list(offline.TARGETS))
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--size", type=int, nargs=2, metavar=("BATCH", "LENGTH"))
    parser.add_argument("--check", choices=["quick", "full"], help="check a whole family on every target instead")
    options = parser.parse_args()
    if options.check:
        raise SystemExit("\n".join(faults(options.name, options.check == "full")) or 0)
    for entry in load_entries(options.name.partition(".")[0]):
        if entry.name.startswith(options.name):
            sizes = [options.size] if options.size else [entry.size, *entry.compile_sizes]
            for kernel in compile_entry(entry, options.target, getattr(torch, options.dtype), sizes):
                needs = "  ".join(f"{name} {amount}" for name, amount in offline.resources(kernel).items())
                print(f"{entry.name:32} {kernel.name:36} {needs}")


if __name__ == "__main__":
    main()
