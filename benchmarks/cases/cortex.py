"""One training iteration of GCAL, beside the same V1 held as sparse matrices."""

import functools
import itertools
from dataclasses import dataclass

import torch

from benchmarks.case import Call, Case, Recorded, draw_size
from benchmarks.check import relative_error
from ranvier import cortex

V1 = ("on", "off", "excitatory", "inhibitory")
# density: the target, then the times of Topographica's GPU scheme (rebuilt) and of cuSPARSE in a CUDA graph
H100_ROWS = {48: (0.11, 2.12, 0.342), 96: (0.23, 3.23, 1.16), 162: (0.63, 10.5, 6.27)}
SHOWN_ONE_BY_ONE = 250


class SparseV1:
    """GCAL's V1 with a CSR matrix a projection. Like the recorded peers, it is given the LGN's activity."""

    def __init__(self, net):
        self.threshold = net.sheets["v1"].outputs[0].threshold.flatten().clone()
        self.projections = {name: net.projections[name] for name in V1}
        self.matrices, self.rows = {}, {}
        for name, projection in self.projections.items():
            self.matrices[name], self.rows[name] = self.sparse(projection)

    @staticmethod
    def sparse(projection):
        layout, fields = projection.layout, projection.fields().flatten(0, 1)
        grid, offsets = layout.source, torch.arange(-layout.reach, layout.reach + 1, device=fields.device).int()
        rows, cols = (
            torch.as_tensor(axis.copy(), device=fields.device).int().view(-1, 1, 1) for axis in layout.centres
        )
        rows, cols = rows + offsets[:, None], cols + offsets
        on_sheet = ((rows >= 0) & (rows < grid.rows) & (cols >= 0) & (cols < grid.cols)) | grid.periodic
        connected = on_sheet & torch.as_tensor(layout.mask, device=fields.device)
        counts, cells = connected.sum((1, 2)), (rows % grid.rows * grid.cols + cols % grid.cols)[connected]
        starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        matrix = torch.sparse_csr_tensor(starts, cells, fields[connected], (len(fields), grid.rows * grid.cols))
        return matrix, torch.repeat_interleave(counts.int())

    def response(self, name, source):
        return self.projections[name].strength * (self.matrices[name] @ source)

    def iterate(self, on, off):
        drive = self.response("on", on) + self.response("off", off) - self.threshold
        activity = drive.relu()
        for _ in range(15):
            activity = (drive + self.response("excitatory", activity) + self.response("inhibitory", activity)).relu()
        self.learn(activity, {"on": on, "off": off})
        self.learn(activity, {"inhibitory": activity})
        return activity

    def learn(self, activity, sources):
        total = 0
        for name, source in sources.items():
            matrix, projection = self.matrices[name], self.projections[name]
            post, pre = activity.index_select(0, self.rows[name]), source.index_select(0, matrix.col_indices())
            matrix.values().addcmul_(post, pre, value=projection.rate / projection.connections)
            total = total + matrix @ torch.ones_like(source)
        for name in sources:
            self.matrices[name].values().div_(total.index_select(0, self.rows[name]))


def _lgn(net):
    return [net.sheets[name].activity.flatten() for name in ("lgn_on", "lgn_off")]


@dataclass(frozen=True)
class Gcal:
    device: str
    density: float
    area: float = 1.0
    periodic: bool = False
    timed: int = 1000  # the mean is over this many iterations, after twice as many

    def network(self):
        return cortex.gcal(self.density, self.area, periodic=self.periodic, seed=0, device=self.device)

    def trained(self):
        net = self.network()
        net.load_state_dict(_state(self))
        return net

    def grow(self):
        # The harness makes one untimed call first.
        return Call(functools.partial(self.trained().grow, self.timed), graph=False, repeats=1, units=self.timed)

    def present(self):
        net = self.trained()
        images = itertools.cycle(cortex.render(net.pattern, net.sheets["retina"], SHOWN_ONE_BY_ONE, seed=1))
        for _ in range(8):
            net.present(next(images))
        return Call(lambda: net.present(next(images)), graph=False, repeats=SHOWN_ONE_BY_ONE)

    def sparse(self):
        net = self.trained()
        return functools.partial(SparseV1(net).iterate, *_lgn(net))

    def check(self):
        """One iteration of the trained network against the sparse one: the settled activity and the new weights."""
        net = self.trained()
        peer = SparseV1(net)
        # With a blob in the middle, so that V1 is not silent.
        image = net.pattern.at(*cortex.positions(net.sheets["retina"]), [[0.0, 0.0, 0.5], [0.3, -0.4, 2.0]])
        settled = net.present(image)
        peer.threshold = net.sheets["v1"].outputs[0].threshold.flatten()
        errors = [relative_error(settled.flatten(), peer.iterate(*_lgn(net)))]
        for name in ("on", "inhibitory"):
            found = SparseV1.sparse(net.projections[name])[0].values()
            errors.append(relative_error(found, peer.matrices[name].values()))
        return max(errors)

    def case(self, **extras):
        notes = f", area {self.area:g}" * (self.area != 1) + ", periodic" * self.periodic
        return Case(
            f"GCAL iteration, density {self.density:g}{notes}",
            dict,
            {"grow": self.grow, "present": self.present},
            {"PyTorch CSR, V1 only": self.sparse},
            check=functools.cache(self.check),
            backward=False,
            traffic=(None, None),  # what must be read depends on the activity
            **extras,
        )


@functools.lru_cache(maxsize=1)
def _state(problem):
    net = problem.network()
    net.grow(problem.timed)
    return net.state_dict()


def cases(device):
    if device == "cpu":
        yield Gcal(device, 48).case(target_ratio=3, headline="GCAL, density 48")
        yield Gcal(device, 37, 1.5, timed=300).case(target_ratio=3)
        yield Gcal(device, 96, timed=300).case(target_ratio=3)
        return
    for density, (target, topographica, cusparse) in H100_ROWS.items():
        recorded = {
            "Topographica's GPU scheme, rebuilt": Recorded((topographica, None)),
            "cuSPARSE in a CUDA graph": Recorded((cusparse, None), (cusparse, None)),
        }
        headline = f"GCAL, density {density}" if density == 162 else None
        yield Gcal(device, density).case(target=(target, None), recorded=recorded, headline=headline)
    yield Gcal(device, 49).case()
    yield Gcal(device, 98, 1.5).case()


def draw(rng, device):
    density = draw_size(rng, 24, 140 if device == "cuda" else 64)
    return Gcal(device, density, rng.choice([0.75, 1.0, 1.0, 1.3]), rng.random() < 0.25, timed=320).case()
