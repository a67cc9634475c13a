"""The choices behind one run."""

from dataclasses import dataclass

GROWTH = 10


@dataclass(frozen=True)
class Settings:
    suite: str = "run"
    device: str = "cpu"
    interface: str = ""
    peer: str = ""
    threads: int | None = None
    effort: float = 1.0
    seed: int = 0
    draws: int = 40
