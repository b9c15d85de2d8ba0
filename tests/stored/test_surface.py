"""Nothing that a release offered to users' programs has gone. `surface-COMMIT.txt` lists what each offered."""

from pathlib import Path

import pytest

from tests.support.surface import surface


@pytest.mark.parametrize("released", sorted(Path(__file__).parent.glob("surface-*.txt")), ids=lambda path: path.stem)
def test_every_released_command_key_call_field_series_and_python_name_is_still_there(released):
    assert sorted(set(released.read_text().splitlines()) - surface()) == []
