import sys

import pytest

from ranvier.__main__ import main


@pytest.fixture
def ranvier_command(monkeypatch, tmp_path):
    """Runs the command line in an empty folder, and returns its exit status or message."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ranvier", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code

    return run
