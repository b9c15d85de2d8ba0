"""Opens `data.train` or `data.eval` (files, folders, Hub datasets and mixtures) as rows. Values keep their types."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Protocol

from oarlock.data.readers.base import Row, Table
from oarlock.data.readers.cards import Card
from oarlock.data.readers.files import form_of, open_file
from oarlock.data.readers.joined import Chain, Mixture, Stretch
from oarlock.data.readers.splits import Wanted, choose_files
from oarlock.hub.hubs import HubDataset
from oarlock_common.config.data_settings import DataSettings, Source
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError

__all__ = ["Row", "Rows", "open_data"]

Part = Literal["train", "eval"]


class Rows(Table, Protocol):
    def source(self, index: int) -> str:
        """Returns the entry of `data.train` or `data.eval` that the row came from."""


def open_data(settings: JobSettings, part: Part) -> Rows:
    share = settings.data.eval_share
    asked = part
    sources = _sources(settings.data, part := "train" if share else part)
    if not sources:
        raise InputError(f"data.{part} is not set. Give a file, a folder or a Hub dataset.")
    weights = [source.weight for source in sources if source.weight is not None]
    if weights and (bare := [source.path for source in sources if source.weight is None]):
        raise InputError(f"data.{part}: {bare[0]} has no weight. Give every source a weight, or none of them.")
    tables = [_open_source(source, _wanted(source, settings, part), settings) for source in sources]
    names = _names(sources)
    if share:  # Hold out the eval rows before mixing, which repeats rows.
        tables = [_part_of(table, name, share, asked) for table, name in zip(tables, names, strict=True)]
        weights = weights if asked == "train" else []
    return Mixture(tables, names, weights, settings.seed) if len(weights) > 1 else Chain(tables, names)


def _part_of(table: Table, name: str, share: float, part: Part) -> Table:
    if (held_out := max(1, round(share * len(table)))) >= len(table):
        raise InputError(f"data.eval_share would leave none of {name}'s {len(table)} row(s) to train on. Lower it.")
    return Stretch(table, name, range(held_out) if part == "eval" else range(held_out, len(table)))


def _sources(data: DataSettings, part: Part) -> list[Source]:
    value = data.train if part == "train" else data.eval
    return [Source(path=value)] if isinstance(value, str) else value or []


def _is_local(source: Source) -> bool:
    return Path(source.path).is_absolute()


def _names(sources: list[Source]) -> list[str]:
    """Returns a name for each source: its path, plus its config, directory and split if the path is repeated."""
    paths = [source.path for source in sources]
    details = [", ".join(filter(None, (source.config, source.directory, source.split))) for source in sources]
    return [
        f"{path} ({detail})" if detail and paths.count(path) > 1 else path
        for path, detail in zip(paths, details, strict=True)
    ]


def _wanted(source: Source, settings: JobSettings, part: Part) -> Wanted:
    data = settings.data
    after_at = "" if _is_local(source) else source.path.partition("@")[2]
    split = source.split or (data.train_split if part == "train" else data.eval_split)
    # Files that name no split are the split `train`. They are also held-out rows if the job does not train on them.
    place = (source.path, source.config, source.directory)
    trained_on = settings.train.steps != 0 and any(
        (other.path, other.config, other.directory) == place for other in _sources(data, "train")
    )
    # In a job that also has a Hub dataset, `data.config` and `data.directory` are that dataset's.
    inherits = not _is_local(source) or all(map(_is_local, _sources(data, "train") + _sources(data, "eval")))
    config, directory = (data.config, data.directory) if inherits else (None, None)
    return Wanted(
        config=source.config or config,
        directory=(after_at or source.directory or directory or "").strip("/") or None,
        split=split,
        or_unsplit=split == "train" or (part == "eval" and split == "test" and not trained_on),
    )


def _open_source(source: Source, wanted: Wanted, settings: JobSettings) -> Table:
    files = _local_files(Path(source.path), wanted) if _is_local(source) else _hub_files(source, wanted, settings.hub)
    names = []
    tables = []
    rows = 0
    for name, file in files:
        names.append(name)
        tables.append(open_file(file, name, settings.data.encoding))
        rows += len(tables[-1])
        if source.limit and rows >= source.limit:
            break
    if not rows:
        raise InputError(f"{source.path} has no rows. Check that it is the right file.")
    return Chain(tables, names, source.limit)


def _local_files(path: Path, wanted: Wanted) -> list[tuple[str, Path]]:
    if os.path.isfile(path):
        return [(str(path), path)]
    if not os.path.isdir(path):
        problem = "is not a plain file" if os.path.exists(path) else "does not exist"
        raise InputError(f"{path} {problem}. Give a data file, a folder of them, or the name of a Hub dataset.")
    names = []
    for folder, folders, files in os.walk(path, onerror=_unreadable, followlinks=True):
        above = {parent.resolve() for parent in (Path(folder), *Path(folder).parents)}  # A link to one is a loop.
        folders[:] = [name for name in folders if name[0] != "." and Path(folder, name).resolve() not in above]
        names += [Path(folder, name).relative_to(path).as_posix() for name in files]
    return [(str(path / name), path / name) for name in choose_files(str(path), names, Card.read(path), wanted)]


def _unreadable(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")


def _hub_files(source: Source, wanted: Wanted, hub: str) -> Iterator[tuple[str, Path]]:
    dataset = HubDataset(source.path.partition("@")[0], hub)
    if wanted.directory and wanted.directory in dataset.files and form_of(wanted.directory):
        chosen = [wanted.directory]
    else:
        card = Card.read(dataset.download(["README.md"])) if "README.md" in dataset.files else Card()
        chosen = choose_files(dataset.name, dataset.files, card, wanted)
    # With a limit, the later files may never be needed.
    for files in [[file] for file in chosen] if source.limit else [chosen]:
        folder = dataset.download(files)
        yield from ((f"{dataset.name}/{file}", folder / file) for file in files)
