import pytest

from oarlock_common.process.devices import parse_gpus

LISTING = "0, GPU-aaa-1, 9.0\n1, GPU-bbb-2, 7.5\n"


@pytest.mark.parametrize(
    "visible, expected",
    [
        (None, ["GPU-aaa-1", "GPU-bbb-2"]),
        ("1,0", ["GPU-bbb-2", "GPU-aaa-1"]),
        ("GPU-bbb", ["GPU-bbb-2"]),
        ("0,5,1", ["GPU-aaa-1"]),
        ("", []),
        ("-1", []),
    ],
)
def test_cuda_visible_devices_is_honoured(visible, expected):
    assert [gpu.id for gpu in parse_gpus(LISTING, visible)] == expected


def test_bf16_needs_compute_capability_8():
    assert [gpu.fast_bf16 for gpu in parse_gpus(LISTING, None)] == [True, False]
