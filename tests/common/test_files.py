import pytest

from oarlock_common.errors import OarlockError
from oarlock_common.files import atomic_write


def write(target, text, error=None):
    with atomic_write(target) as aside:
        aside.mkdir()
        (aside / text).touch()
        if error:
            raise error


def test_a_folder_is_replaced_whole_and_survives_a_failed_write(tmp_path):
    write(tmp_path / "model", "first")
    write(tmp_path / "model", "second")
    with pytest.raises(OarlockError, match="model: No space left"):
        write(tmp_path / "model", "third", OSError(28, "No space left on device"))
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == ["model", "model/second"]
