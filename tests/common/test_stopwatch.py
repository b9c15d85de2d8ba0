from oarlock_common.stopwatch import Stopwatch


def test_overlapping_stretches_count_once_and_a_reading_starts_afresh():
    watch = Stopwatch(iter([1, 2, 4, 8, 16, 32, 64]).__next__)
    with watch.running():
        with watch.running():
            pass
        assert watch.read() == 8 - 1
    assert (watch.read(), watch.read()) == (16 - 8, 0)
