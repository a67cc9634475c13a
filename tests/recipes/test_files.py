import pytest
import torch

from ranvier.errors import InputError
from ranvier.recipes.files import atomic_path, load_tensors, output_folder, save_tensors


def test_default_folders_never_hold_an_earlier_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [output_folder(None, "job").name for _ in range(2)] == ["job-1", "job-2"]


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_stored_tensors_are_checked_for_kind_version_and_damage(tmp_path):
    path = tmp_path / "stored.safetensors"
    save_tensors(path, {"w": torch.eye(2).T}, kind="a map", version=2, settings={"size": 2})
    tensors, settings, version = load_tensors(path, kind="a map", version=3)
    assert torch.equal(tensors["w"], torch.eye(2)) and (settings, version) == ({"size": 2}, 2)
    with pytest.raises(InputError, match="holds a map, not a prior"):
        load_tensors(path, kind="a prior", version=2)
    with pytest.raises(InputError, match="format version 2.*up to 1"):
        load_tensors(path, kind="a map", version=1)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match="cannot read"):
        load_tensors(path, kind="a map", version=2)
