import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Returns a function that unpacks one of the archives here, and makes its folder the working directory."""

    def unpacked(name):
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path / name)
        return tmp_path / name

    return unpacked
