"""The settling state machine. It needs no data, so it runs once on the host and leaves a list of steps to replay.

Activities are named by *slots*, the rows of their sheet's history; slot 0 is all zeros. Times are whole ticks from the
start of the presentation.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from ranvier.cortex.outputs import Homeostatic
from ranvier.cortex.projections import BaseProjection
from ranvier.cortex.sheets import BaseSheet, InputSheet, SettlingSheet, Sheet

#: Ticks to a unit of time. It is a multiple of 10,000 and of every whole number to 16, so usual delays are exact.
TICKS = 720_720_000
MOST_STEPS, MOST_MESSAGES = 20_000, 2_000


@dataclass
class Response:
    """A projection's response to `slot`. It is `kept` if anything reads it after the activation that computes it."""

    slot: int
    kept: bool = False


class Activate(NamedTuple):
    """`fresh` responses are computed now, `held` ones were earlier, and the rest are zero."""

    sheet: str
    slot: int
    fresh: dict[str, Response]
    held: tuple[str, ...]
    mask_recomputed: bool
    adapting: tuple[int, ...]


class RecomputeMask(NamedTuple):
    sheet: str
    slot: int


class Learn(NamedTuple):
    sheet: str
    slot: int
    inputs: dict[str, int]
    mask_recomputed: bool


class CallHooks(NamedTuple):
    """`slots` holds every sheet's activity at that moment."""

    sheet: str
    kind: str
    time: int
    slots: dict[str, int]


Step = Activate | RecomputeMask | Learn | CallHooks


class Event(NamedTuple):
    """At `time`, `sheet` does `kind`: "begin", "activate", "end" or "learn"."""

    time: float
    sheet: str
    kind: str


class Message(NamedTuple):
    """`wave` numbers the presentation that caused it, this one being 0; `passed` lists the sheets on its way."""

    arrival: int
    projection: str
    slot: int
    wave: int
    passed: list[str]


@dataclass
class SheetState:
    slot: int = 0
    count: int = 0
    fresh: bool = True
    mask_recomputed: bool = False
    wave: int = 0
    passed: list[str] = field(default_factory=list)
    last_turn: int = -1
    #: Presentations since each homeostatic output was updated; empty before the first activation.
    ages: list[int] = field(default_factory=list)
    #: The slot that each incoming projection last received, and the projections whose responses are held.
    inputs: dict[str, int] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)


class Timeline:
    """Traces one presentation from the state `before` ("" is at rest).

    Attributes:
        stages: Lists of steps. Those of one stage are independent of each other.
        shown: The slot that takes each input sheet's image.
        depths: How many slots each sheet needs.
        after: The state that it leaves, as JSON.
    """

    def __init__(
        self,
        sheets: Mapping[str, BaseSheet],
        projections: Mapping[str, BaseProjection],
        period: float,
        before: str = "",
        *,
        learn: bool = True,
        afferent_of: str | None = None,
    ) -> None:
        """`afferent_of` names a sheet that only sums its input: it has no output function and sends nothing."""
        self._sheets, self._projections, self._learn, self._afferent_of = sheets, projections, learn, afferent_of
        self._period = round(period * TICKS)
        self._states, self._queue = decode(before, sheets)
        self._computed: dict[str, Response] = {}
        self.stages: list[list[Step]] = []
        self.events: list[Event] = []
        self.depths = {name: 1 + max(slots) for name, slots in self._slots_in_use().items()}
        self.shown: dict[str, int] = {}
        self._run()
        self.slots = {name: state.slot for name, state in self._states.items()}
        self.after = self._encode()

    def _run(self) -> None:
        self._in_use = self._slots_in_use()
        for name, sheet in self._sheets.items():
            if isinstance(sheet, InputSheet):
                self.shown[name] = self._states[name].slot = self._allocate(name)
                self._states[name].passed = [name]
                self._send(name, round(sheet.phase * TICKS))
        while due := [message for message in self._queue if self._is_due(message)]:
            time = min(message.arrival for message in due)
            self._tick(time, [message for message in due if message.arrival == time])
            if len(self.events) > MOST_STEPS or len(self._queue) > MOST_MESSAGES:
                raise ValueError(
                    f"a presentation may take {MOST_STEPS} steps, with {MOST_MESSAGES} activities on their way; "
                    "some delay is far too short for the others or for the period"
                )
        for name, state in self._states.items():
            for projection in state.held:
                self._keep(projection)
            if state.count and not self._is_awaited(name):
                raise ValueError(
                    f"sheet {name!r} stops after {state.count} of its {self._sheets[name].tsettle} settling steps and "
                    "would take the next input for one; give it a lateral projection, or make it a plain Sheet"
                )

    def _is_due(self, message: Message) -> bool:
        """A sheet that is settling when the period ends may finish, provided that no new input overtakes it."""
        state = self._states[self._projections[message.projection].destination]
        return message.arrival <= self._period or (state.count > 0 and message.wave <= state.wave)

    def _is_awaited(self, name: str) -> bool:
        """Whether a message of the presentation that the sheet is settling on may still come round to it."""
        return any(name in message.passed and message.wave <= self._states[name].wave for message in self._queue)

    def _tick(self, time: int, arrivals: list[Message]) -> None:
        self._in_use = self._slots_in_use()
        self._queue = [message for message in self._queue if message not in arrivals]
        self._time, self._before = time, {name: state.slot for name, state in self._states.items()}
        self._hooks: list[tuple[str, str]] = []
        self._activations: list[Step] = []
        self._masks: list[Step] = []
        self._learning: list[Step] = []
        for name in self._sheets:
            if own := [m for m in arrivals if self._projections[m.projection].destination == name]:
                self._turn(name, own)
        after = {name: state.slot for name, state in self._states.items()}
        calls = [(name, kind, time, self._before) for name, kind in self._hooks]
        hooked = [(step.sheet, "step", time, after) for step in self._activations]
        stages = [*self._calls(calls), self._activations, *self._calls(hooked), self._masks, self._learning]
        self.stages += [stage for stage in stages if stage]

    def _calls(self, calls: list[tuple[str, str, int, dict[str, int]]]) -> list[list[Step]]:
        wanted = [call for call in calls if self._learn and getattr(self._sheets[call[0]], f"{call[1]}_hooks")]
        return [[CallHooks(*call)] for call in wanted]

    def _turn(self, name: str, arrivals: list[Message]) -> None:
        sheet, state = self._sheets[name], self._states[name]
        assert isinstance(sheet, Sheet)
        settles = isinstance(sheet, SettlingSheet) and name != self._afferent_of
        if settles and state.fresh:
            # A late echo of the sheet's own activity is no input, and must not set it settling again.
            arrivals = [message for message in arrivals if name not in message.passed]
            if not arrivals:
                return
        wave = max(message.wave for message in arrivals)
        if self._time <= state.last_turn or (state.count and wave > state.wave):
            raise ValueError(
                f"sheet {name!r} is still settling when its next input arrives; lower its tsettle "
                f"({getattr(sheet, 'tsettle', 0)}) or its delays, or lengthen the network's period"
            )
        passed = {name}.union(*(message.passed for message in arrivals), state.passed if state.count else ())
        state.wave, state.passed, state.last_turn = (state.wave if state.count else wave), sorted(passed), self._time
        state.inputs |= {message.projection: message.slot for message in arrivals}
        if settles:
            assert isinstance(sheet, SettlingSheet)
            self._settle(name, sheet, arrivals)
        else:
            self._activate(name, sheet, arrivals)
            self._learn_now(name, sheet)

    def _settle(self, name: str, sheet: SettlingSheet, arrivals: list[Message]) -> None:
        state = self._states[name]
        if state.fresh:
            self._announce(name, "begin")
            state.fresh, state.slot, state.held, state.mask_recomputed = False, 0, [], False
        recompute = sheet.mask is not None and state.count == sheet.mask_init_time
        if recompute:
            self._masks.append(RecomputeMask(name, state.slot))
        closing = 0 < sheet.tsettle <= state.count
        if closing:
            self._announce(name, "end")
            state.count, state.fresh, state.held = 0, True, []
        else:
            self._activate(name, sheet, arrivals)
            state.count = state.count + 1 if sheet.tsettle else 0
        state.mask_recomputed |= recompute
        if sheet.tsettle == 0 or closing != sheet.continuous_learning:
            self._learn_now(name, sheet)

    def _activate(self, name: str, sheet: Sheet, arrivals: list[Message]) -> None:
        state = self._states[name]
        fresh = {message.projection: Response(message.slot) for message in arrivals}
        held = tuple(projection for projection in state.held if projection not in fresh)
        for projection in held:
            self._keep(projection)
        self._computed |= fresh
        state.held, state.slot = sorted((*held, *fresh)), self._allocate(name)
        self._activations.append(Activate(name, state.slot, fresh, held, state.mask_recomputed, self._adapting(name)))
        self._record(name, "activate")
        if name != self._afferent_of:
            self._send(name, self._time, withhold=state.count < (getattr(sheet, "strict_tsettle", None) or 0))

    def _adapting(self, name: str) -> tuple[int, ...]:
        """Which of the sheet's output functions update their thresholds before this activation."""
        sheet, state = self._sheets[name], self._states[name]
        assert isinstance(sheet, Sheet)
        if len(state.ages) != len(sheet.outputs):
            state.ages = [0] * len(sheet.outputs)
            return ()
        adapting = []
        for index, function in enumerate(sheet.outputs):
            if isinstance(function, Homeostatic) and state.ages[index] >= function.period:
                state.ages[index] = 0
                adapting += [index] if self._learn and sheet.plastic and function.plastic else []
        return tuple(adapting)

    def _learn_now(self, name: str, sheet: Sheet) -> None:
        state = self._states[name]
        if self._learn and sheet.plastic:
            self._learning.append(Learn(name, state.slot, dict(state.inputs), state.mask_recomputed))
            self._record(name, "learn")

    def _send(self, name: str, time: int, withhold: bool = False) -> None:
        state = self._states[name]
        for key, projection in self._projections.items():
            if projection.source == name and not (withhold and projection.joint == "Afferent"):
                delay = round(projection.delay * TICKS)
                # Input that lags by whole periods belongs with the presentation that it arrives in.
                lag = 0 if projection.destination == name else delay // self._period
                wave = 0 if name in self.shown else state.wave
                self._queue.append(Message(time + delay, key, state.slot, wave + lag, state.passed))

    def _announce(self, name: str, kind: str) -> None:
        self._hooks.append((name, kind))
        self._record(name, kind)

    def _record(self, name: str, kind: str) -> None:
        self.events.append(Event(self._time / TICKS, name, kind))

    def _keep(self, projection: str) -> None:
        if projection in self._computed:
            self._computed[projection].kept = True

    def _slots_in_use(self) -> dict[str, set[int]]:
        used = {name: {0, state.slot} for name, state in self._states.items()}
        received = [pair for state in self._states.values() for pair in state.inputs.items()]
        for projection, slot in received + [(message.projection, message.slot) for message in self._queue]:
            used[self._projections[projection].source].add(slot)
        return used

    def _allocate(self, name: str) -> int:
        used = self._in_use[name]
        slot = min(set(range(len(used) + 1)) - used)
        self.depths[name] = max(self.depths[name], slot + 1)
        return slot

    def _encode(self) -> str:
        """Move the clock back by a period, and forget what cannot matter, so that steady states compare equal."""
        for name, state in self._states.items():
            state.last_turn = max(-1, state.last_turn - self._period)
            state.wave = state.wave - 1 if state.count else 0
            periods = [getattr(function, "period", 0) for function in getattr(self._sheets[name], "outputs", ())]
            state.ages = [min(age + 1, period) for age, period in zip(state.ages, periods, strict=False)]
        queue = [m._replace(arrival=m.arrival - self._period, wave=m.wave - 1) for m in self._queue]
        states = {name: asdict(state) for name, state in self._states.items()}
        return json.dumps({"sheets": states, "queue": queue}, sort_keys=True)


def decode(text: str, sheets: Mapping[str, BaseSheet]) -> tuple[dict[str, SheetState], list[Message]]:
    """The state of each sheet and the messages on their way."""
    record: Any = json.loads(text) if text else {"sheets": dict.fromkeys(sheets, {}), "queue": []}
    return {name: SheetState(**record["sheets"][name]) for name in sheets}, [Message(*m) for m in record["queue"]]
