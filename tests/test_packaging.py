"""The wheel, the sdist and a git URL each give a working `ranvier`, away from the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ranvier.integrations.hosts import HOSTS

ROOT = Path(__file__).parents[1]
SHORT_JOB = ("classify", "--epochs=1", "--steps=8", "--hidden=16", "--device=cpu")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which shows that the sdist is whole too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_is_pure_python_and_holds_the_whole_package(wheel):
    sources = {path.relative_to(ROOT / "src") for path in (ROOT / "src").rglob("*") if path.is_file()}
    packed = {Path(name) for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert wheel.name.endswith("-py3-none-any.whl")
    assert packed == {path for path in sources if "__pycache__" not in path.parts}


def test_classify_runs_when_the_install_and_the_home_folder_are_read_only(wheel, tmp_path):
    # Root may write anywhere, unless it gives up that right.
    modest = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if modest and not shutil.which("setpriv"):
        pytest.skip("needs setpriv to run as root")
    frozen = tmp_path / "frozen"
    zipfile.ZipFile(wheel).extractall(frozen)
    before = sorted(frozen.rglob("*"))
    environment = {"PYTHONPATH": str(frozen), "HOME": str(frozen), "PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}
    job = f"import ranvier.__main__ as cli; assert cli.__file__.startswith({str(frozen)!r}); cli.main()"
    run("chmod", "-R", "a-w", frozen)
    try:
        printed = run(*modest, sys.executable, "-c", job, *SHORT_JOB, cwd=tmp_path, env=environment)
    finally:
        run("chmod", "-R", "u+w", frozen)
    assert "Held-out accuracy" in printed and sorted(frozen.rglob("*")) == before


def test_each_host_s_extra_installs_a_release_that_accelerate_takes():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for package, host in HOSTS.items():
        assert Requirement(extras[package][0]).specifier == SpecifierSet(f">={host.first},<{host.until}")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_environment_runs_classify(source, wheel, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", f"torch=={torch.__version__}", url, env=environment)
    bare = subprocess.run([programs / "ranvier", "classify"], capture_output=True, text=True, env=environment)
    assert bare.returncode == 1 and bare.stderr.endswith("pip install 'ranvier[recipes]'\n")
    assert bare.stderr.count("\n") == 1
    run(programs / "pip", "install", "ranvier[recipes]", env=environment)
    assert "Held-out accuracy" in run(programs / "ranvier", *SHORT_JOB, cwd=tmp_path, env=environment)
