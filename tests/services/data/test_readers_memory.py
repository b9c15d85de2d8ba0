"""Large files are read in bounded memory. Each is opened in a process of its own, which reports its peak."""

import json
import os
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.slow

READER = """
import json, pathlib, re, sys
from oarlock.data.rows import open_data
from tests.support.settings import make_settings

rows = open_data(make_settings(data={"train": sys.argv[1]}), "train")
last = rows[len(rows) - 1]
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(json.dumps([len(rows), last, int(peak) >> 10]))
"""


@pytest.fixture
def measure(tmp_path, pytestconfig):
    """Gives the number of rows, the last row and the peak memory in MiB."""
    environment = os.environ | {"OARLOCK_CACHE": str(tmp_path / "cache")}
    yield lambda path: json.loads(
        subprocess.check_output([sys.executable, "-c", READER, path], env=environment, cwd=pytestconfig.rootpath)
    )
    shutil.rmtree(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    "name, start, line, end",
    [
        ("a.jsonl", "", '{"text": "%s"}\n', ""),
        ("a.json", "[", '{"text": "%s"},', "]"),
        ("a.csv", "text\n", "%s\n", ""),
    ],
)
def test_memory_hardly_grows_with_the_rows(measure, tmp_path, name, start, line, end):
    peaks = []
    for count in (50_000, 500_000):
        (tmp_path / name).write_text(start + (line % ("x" * 200) * count).rstrip(",") + end)
        rows, last, peak = measure(tmp_path / name)
        assert (rows, last) == (count, {"text": "x" * 200})
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 30


def test_a_row_group_of_over_2_gb_is_read_in_slices(measure, tmp_path):
    rows = [{"messages": [{"role": "user", "content": str(n) + "x" * 100_000}]} for n in range(100)]
    table = pa.concat_tables([pa.Table.from_pylist(rows)] * 220)
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", use_dictionary=False, write_batch_size=16)
    stated = pq.read_metadata(tmp_path / "a.parquet")
    assert stated.num_row_groups == 1 and stated.row_group(0).total_byte_size > 2**31
    count, last, peak = measure(tmp_path / "a.parquet")
    assert (count, last) == (22_000, rows[-1])
    assert peak < 600
