import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from oarlock_common.errors import OarlockError
from oarlock_common.weight_sync import patches

WORDS = 300_000  # So that a gap can exceed 16 bits, and there are two blocks.
OLD = np.random.default_rng(0).integers(1 << 16, size=WORDS, dtype=np.uint16)


def raw(array):
    return array.view(np.uint8).data


@given(st.dictionaries(st.integers(0, WORDS - 1) | st.sampled_from([0, WORDS - 1]), st.integers(0, 0xFFFF)))
def test_a_patch_gives_every_bit_of_the_new_version(changes):
    new, held = OLD.copy(), OLD.copy()
    new[list(changes)] = list(changes.values())
    patches.apply(patches.make(raw(OLD), raw(new)), raw(held))
    assert held.tobytes() == new.tobytes()


def test_a_change_by_one_step_costs_under_two_bytes():
    rng = np.random.default_rng(1)
    new = OLD + rng.choice([0, 1, 0xFFFF], WORDS, p=[0.99, 0.005, 0.005]).astype(np.uint16)
    assert len(patches.make(raw(OLD), raw(new))) < 2 * np.count_nonzero(new != OLD)


@pytest.mark.parametrize(
    "old, new", [(raw(OLD), raw(OLD + 1)), (b"abc" * 99, b"abc" * 99), (b"ab", b"ab"), (b"", b"ab")]
)
def test_what_a_patch_would_not_shrink_goes_whole(old, new):
    assert patches.make(memoryview(old), memoryview(new)) is None


@pytest.mark.parametrize("share", [0, 0.001, 0.1, 0.18])
def test_changes_of_any_size_at_any_share_and_alignment(share):
    rng = np.random.default_rng(2)
    new = np.where(rng.random(WORDS) < share, rng.integers(1 << 16, size=WORDS, dtype=np.uint16), OLD)
    held = memoryview(bytearray(2) + OLD.tobytes())[2:]
    patches.apply(patches.make(held, raw(new)), held)
    assert held == new.tobytes()


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"123",
        b"\xff" * 6,
        b"\1\0\0\0" + b"\7\0\0" + b"\x80" + b"\1\0",
        b"\1\0\0\0" + bytes(3) + b"\xc0" + bytes(6),
    ],
    ids=["not Zstandard", "no count", "too many words", "a word past the end", "more changes than places"],
)
def test_a_damaged_patch_is_an_error(content):
    with pytest.raises(OarlockError, match="damaged"):
        patches.apply(zstandard.compress(content) if content else b"junk", memoryview(bytearray(24)))
