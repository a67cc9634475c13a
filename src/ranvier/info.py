"""What will run on this machine."""

import platform
from importlib import metadata

import torch

from ranvier import __version__


def report() -> str:
    """The versions, the devices and the back end that each device takes, as `ranvier info` prints them."""
    triton = _version("triton")
    rows = [
        ("ranvier", __version__),
        ("python", platform.python_version()),
        ("torch", torch.__version__),
        ("numba", _version("numba") or "not installed"),
        ("triton", triton or "not installed"),
        ("cpu", f"Numba kernels on {torch.get_num_threads()} of torch's threads ({platform.machine()})"),
    ]
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        target = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        kernels = "Triton kernels" if triton else "calls fail until Triton is installed"
        rows.append((f"cuda:{index}", f"{kernels} on {card.name} ({target}, {card.total_memory / 2**30:.0f} GiB)"))
    if not torch.cuda.device_count():
        rows.append(("gpu", "none found" if torch.backends.cuda.is_built() else "this build of torch has no support"))
    rows.append(("other", "any other device takes the plain PyTorch reference"))
    return "\n".join(f"{name:<9}{text}" for name, text in rows)


def _version(module: str) -> str | None:
    # Triton's distribution has other names in ROCm, Windows and nightly builds.
    distributions = metadata.packages_distributions().get(module)
    return metadata.version(distributions[0]) if distributions else None
