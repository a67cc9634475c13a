import re
import sys

import pytest
import torch
from matplotlib.image import imread

from ranvier.recipes import datasets
from ranvier.recipes.classify import Classifier, accuracy


@pytest.mark.backends("numba", "cuda")
def test_the_default_job_reaches_96_percent_and_saves_that_model(backend, ranvier_command, tmp_path, capsys):
    assert ranvier_command("classify", "--device", backend.device) == 0
    printed = capsys.readouterr().out
    reported = re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]
    assert float(reported) >= 96 and "plain PyTorch loop" in printed
    folder = tmp_path / "runs" / "classify-1"
    model = Classifier.load(folder / "weights.safetensors").to(backend.device)
    assert f"{accuracy(model, datasets.digits(64).test, torch.device(backend.device)):.1%}" == f"{reported}%"
    assert imread(folder / "training.png").std() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "abacus"], "cannot use device abacus"),
        (["--device", "cuda:99"], "cannot use device cuda:99"),
        (["--learning-rate", "nan"], "learning_rate must be positive and finite"),
        (["--out", "taken/results"], "cannot write to taken/results"),
    ],
)
def test_bad_options_get_one_line(ranvier_command, tmp_path, options, message):
    (tmp_path / "taken").write_text("a file, not a folder")
    status = ranvier_command("classify", *options)
    assert status.startswith(f"ranvier: {message}") and "\n" not in status


def test_a_missing_extra_gets_one_line_with_the_install_command(ranvier_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    assert ranvier_command("classify") == "ranvier: this needs typer; install with: pip install 'ranvier[recipes]'"


def test_info_names_the_versions_and_back_ends(ranvier_command, capsys):
    assert ranvier_command("info") == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and "Numba kernels" in printed
    assert ("Triton kernels" in printed) == torch.cuda.is_available()
