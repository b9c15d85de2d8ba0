import pytest

from oarlock.data.dataset import Dataset
from oarlock.data.reading import reader_of
from oarlock.data.rows import open_data
from oarlock.data.tokens import Tokens
from oarlock.hub.models import resolve_model
from tests.support.jobs import write_jsonl
from tests.support.settings import make_settings


@pytest.fixture
def read(tiny_model, tmp_path):
    """Returns a function that reads a list of rows, or a file, as a job would."""

    def read_dataset(source, kind="grpo", model=None, sections=None, **data):
        path = write_jsonl(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        settings = make_settings(kind=kind, data={"train": str(path), "max_length": 100} | data, **sections or {})
        tokens = Tokens(resolve_model(str(model or tiny_model()), weights=False), settings.data)
        reader = reader_of(open_data(settings, "train"), settings, tokens, settings.data.limit)
        found = Dataset(str(path), reader)
        found.tokens = tokens
        return found

    return read_dataset
