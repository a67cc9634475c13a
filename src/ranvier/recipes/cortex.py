"""`ranvier cortex`: grows orientation maps, one for each input stream, in a folder from which it can resume."""

import dataclasses
import hashlib
import json
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ranvier import cortex
from ranvier.cortex.patterns import Pattern
from ranvier.errors import InputError
from ranvier.recipes.console import progress, say
from ranvier.recipes.cortex_picture import draw
from ranvier.recipes.devices import World, describe, joined_world, synchronize
from ranvier.recipes.files import atomic_path, load_tensors, output_folder, save_tensors
from ranvier.runtime import checks

KIND, VERSION = "a cortical network", 1
MEASURE_EVERY = 1000
#: Gain control and homeostasis in each of the paper's models.
VARIANTS = {"gcal": (True, True), "gcl": (True, False), "al": (False, True), "l": (False, False)}

_SECONDS_A_STRIDE = 0.5
# However large the network, checkpoints on the way take no more than about this share of the time.
_SAVING_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Settings:
    """What decides a run's results. `iterations` and `streams` may grow when it is resumed; the rest may not change."""

    model: str = "gcal"
    density: float = 48.0
    area: float = 1.0
    pattern: str = "blobs"
    images: str | None = None
    contrast: float = 100.0
    periodic: bool = False
    seed: int = 0
    iterations: int = 10_000
    streams: int = 1

    def fixed(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if key not in ("iterations", "streams")}

    def build(self, stream: int, device: torch.device) -> cortex.Network:
        options: dict[str, Any] = {"contrast": self.contrast, "periodic": self.periodic, "device": device}
        if self.model != "lissom":
            options["gain_control"], options["homeostasis"] = VARIANTS[self.model]
        preset = cortex.lissom if self.model == "lissom" else cortex.gcal
        try:
            return preset(self.density, self.area, seed=self.seed + stream, **options)
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from error

    def analysed_side(self, network: cortex.Network) -> int:
        """As in the paper, a sheet that is wide enough loses up to a quarter of a unit of length at each edge."""
        length = self.area if self.periodic else max(1.0, self.area - 0.5)
        return round(length * network.sheets["v1"].grid.density)


def grow_maps(
    given: Mapping[str, Any],
    *,
    out: Path | None = None,
    resume: Path | None = None,
    checkpoint_every: float = 10.0,
    device: str | None = None,
) -> dict[str, Any]:
    """Grow, measure and draw each stream, and return the figures. `given` holds the `Settings` that the user chose."""
    if resume and out and resume != out:
        raise InputError("--resume goes on in its own folder, so leave out --out")
    if resume and not (resume / "run.json").is_file():
        raise InputError(f"{resume} holds no run to resume: it has no run.json")
    settings = _settings(given, resume or out)
    pattern, digest = _pattern(settings)
    with joined_world(device) as world, _deferred_stop() as stop:
        # Before the folder is made, so that settings which cannot be used leave nothing behind.
        network: cortex.Network | None = settings.build(world.rank, world.device)
        folder = _open_folder(resume or out, settings, world)
        own = range(world.rank, settings.streams, world.size)
        say(
            f"Growing {settings.model.upper()} at density {settings.density:g} on {describe(world.device)}, in {folder}"
        )
        results = []
        with progress("Growing", len(own) * settings.iterations) as advance:
            for index in own:
                stream = _Stream(settings, index, network or settings.build(index, world.device), folder, digest)
                stream.grow(pattern, checkpoint_every, advance, stop)
                results.append(stream.report())
                network = None
                del stream
        figures = _summarise(settings, _gathered(results, world))
        if world.rank == 0:
            _write_json(folder / "figures.json", figures)
    _tell(figures, folder)
    return figures


def load_network(path: Path | str, device: torch.device | str = "cpu") -> cortex.Network:
    """The network in a checkpoint that `ranvier cortex` wrote."""
    tensors, header, _ = load_tensors(Path(path), kind=KIND, version=VERSION)
    with _reading(Path(path)):
        network = Settings(**header["settings"]).build(header["stream"], torch.device(device))
        _load_state(network, tensors)
    return network


class _Stream:
    """One network on its way, with the maps measured so far."""

    def __init__(self, settings: Settings, index: int, network: cortex.Network, folder: Path, digest: str) -> None:
        self.settings, self.index, self.network, self.seconds = settings, index, network, 0.0
        self.path = folder / f"stream-{index}.safetensors"
        self.identity = {"settings": settings.fixed(), "stream": index, "pictures": digest}
        self.maps: list[Tensor] = []
        for leftover in folder.glob(f".stream-{index}.*.partial.*"):
            leftover.unlink()
        if self.path.exists():
            self._load()

    def _load(self) -> None:
        tensors, header, _ = load_tensors(self.path, kind=KIND, version=VERSION)
        with _reading(self.path):
            for key, own in self.identity.items():
                if header[key] != own:
                    raise InputError(f"{self.path} is from another run: its {key} differ from this one's")
            _load_state(self.network, tensors)
            self.maps, self.seconds = list(tensors["maps"]), float(header["seconds"])

    def _save(self) -> None:
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        tensors["maps"] = torch.stack(self.maps) if self.maps else torch.zeros(0, *self.network.sheets["v1"].shape)
        save_tensors(self.path, tensors, kind=KIND, version=VERSION, settings=self.identity | {"seconds": self.seconds})

    def grow(self, pattern: Pattern | None, every: float, advance: Callable[..., None], stop: threading.Event) -> None:
        network, end, stride = self.network, self.settings.iterations, 4
        advance(network.iteration)
        due = time.monotonic() + every
        while network.iteration < end:
            started, done = time.monotonic(), network.iteration
            count = min(stride - done % stride, end - done, MEASURE_EVERY - done % MEASURE_EVERY)
            network.grow(count, pattern, seed=self.settings.seed + self.index)
            if network.iteration % MEASURE_EVERY == 0:
                self.maps.append(self._measure().preference.cpu())
            synchronize(network.device)
            now = time.monotonic()
            self.seconds += now - started
            stride *= 2 if count == stride and now - started < _SECONDS_A_STRIDE / 2 else 1
            advance(count, f"stream {self.index}")
            if not network.sheets["v1"].activity.isfinite().all():
                raise InputError(f"activity ran away by iteration {network.iteration}; raise the density")
            if now >= due or network.iteration == end or stop.is_set():
                self._save()
                due = time.monotonic() + max(every, (time.monotonic() - now) / _SAVING_SHARE if every else 0)
            if stop.is_set():
                raise InputError(f"stopped at iteration {network.iteration}; go on with --resume {self.path.parent}")

    def _measure(self) -> cortex.OrientationMap:
        return cortex.orientation_map(self.network, afferent=True)

    def report(self) -> dict[str, Any]:
        """Draw the map, and return its figures."""
        measured, side = self._measure(), self.settings.analysed_side(self.network)
        final = cortex.middle(measured.preference, side)
        if len(final) < 3:
            raise InputError(f"a map {len(final)} units wide cannot be analysed; raise the density")
        figures = cortex.analyse(final)
        title = f"{self.settings.model.upper()} after {self.network.iteration:,} iterations"
        with atomic_path(self.path.with_suffix(".png")) as partial:
            draw(self.network, measured, side, title).savefig(partial, dpi=130)
        stabilities = [cortex.stability(cortex.middle(earlier, side), final) for earlier in self.maps]
        return {
            "stream": self.index,
            "iterations": self.network.iteration,
            "seconds": self.seconds,
            **figures._replace(spectrum=figures.spectrum.tolist())._asdict(),
            "selectivity": cortex.middle(measured.selectivity, side).mean().item(),
            "stability": statistics.fmean(stabilities) if stabilities else None,
        }


def _load_state(network: cortex.Network, tensors: Mapping[str, Tensor]) -> None:
    network.load_state_dict({name.removeprefix("network."): t for name, t in tensors.items() if name != "maps"})


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {' '.join(str(error).split())}") from error


def _settings(given: Mapping[str, Any], folder: Path | None) -> Settings:
    """The user's choices, over those of the run that is already in `folder`."""
    given = {key: value for key, value in given.items() if value is not None}
    if "images" in given:
        if "pattern" in given:
            raise InputError("give --pattern or --images, not both")
        given |= {"images": str(Path(given["images"]).resolve()), "pattern": "images"}
    if folder is None or not (path := folder / "run.json").is_file():
        return Settings(**given)
    with _reading(path):
        record = json.loads(path.read_bytes())
        if record["version"] > VERSION:
            raise InputError(f"{path} has format version {record['version']}, but this release reads up to {VERSION}")
        earlier = Settings(**record["settings"])
        checks.one_of("model", earlier.model, [*VARIANTS, "lissom"])
    for key, value in given.items():
        before = getattr(earlier, key)
        if value != before if key in earlier.fixed() else value < before:
            raise InputError(f"{folder} holds a run with {key} {before}, not {value}; choose another folder with --out")
    return dataclasses.replace(earlier, **given)


def _pattern(settings: Settings) -> tuple[Pattern | None, str]:
    """The input, where it is not the preset's own, and a digest of the user's pictures."""
    scale = settings.contrast / 100
    if not 0 <= scale < math.inf:
        raise InputError(f"contrast must be a finite number from 0, got {settings.contrast}")
    if settings.images is None:
        others: dict[str, Pattern] = {"gratings": cortex.Gratings(scale=scale), "disks": cortex.NoisyDisks(scale=scale)}
        return others.get(settings.pattern), ""
    from ranvier.recipes.images import grey_pictures

    pictures = cortex.Pictures(grey_pictures(Path(settings.images))[0], scale=scale)
    return pictures, hashlib.sha256(pictures.squares.numpy().data).hexdigest()


def _open_folder(chosen: Path | None, settings: Settings, world: World) -> Path:
    folder = [chosen]
    if world.rank == 0:
        folder[0] = made = output_folder(chosen, "cortex")
        if not (made / "run.json").exists() and (made / "figures.json").exists():
            raise InputError(f"{made} already holds a figures.json that is not from a run; choose another with --out")
        _write_json(made / "run.json", {"version": VERSION, "settings": dataclasses.asdict(settings)})
    if world.size > 1:
        dist.broadcast_object_list(folder)
    assert folder[0] is not None
    return folder[0]


def _gathered(results: list[dict[str, Any]], world: World) -> list[dict[str, Any]]:
    shares = [results] * world.size
    if world.size > 1:
        dist.all_gather_object(shares, results)
    return sorted((result for share in shares for result in share), key=lambda result: result["stream"])


def _summarise(settings: Settings, streams: list[dict[str, Any]]) -> dict[str, Any]:
    densities = [stream["pinwheel_density"] for stream in streams]
    error = statistics.stdev(densities) / math.sqrt(len(densities)) if len(densities) > 1 else None
    return {
        "version": VERSION,
        "settings": dataclasses.asdict(settings),
        "pinwheel_density": statistics.fmean(densities),
        "standard_error": error,
        "streams": streams,
    }


def _tell(figures: Mapping[str, Any], folder: Path) -> None:
    for stream in figures["streams"]:
        say(
            "Stream {stream}: {pinwheels} pinwheels, hypercolumns {hypercolumn:.1f} units apart, "
            "pinwheel density {pinwheel_density:.2f}, in {seconds:.1f} s".format(**stream)
        )
    if figures["standard_error"] is not None:
        say("Mean pinwheel density: {pinwheel_density:.2f}, standard error {standard_error:.2f}".format(**figures))
    say(f"Saved a picture and a checkpoint of each stream, and figures.json, in {folder}")


def _write_json(path: Path, record: Mapping[str, Any]) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a flag, so that the run stops between iterations, with a checkpoint."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(number: int, frame: Any) -> None:
        stop.set()
        restore()

    for number in numbers:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        restore()
