"""Selects the files of one configuration and split in a folder or a Hub dataset."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath

from oarlock.data.readers.cards import Card
from oarlock.data.readers.files import ENDINGS, form_of
from oarlock_common.errors import InputError

log = logging.getLogger(__name__)

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|config)\.json|(readme|licen[cs]e|requirements)\b.*", re.IGNORECASE
)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")


@dataclass(frozen=True)
class Wanted:
    """The part of a dataset that a job asks for."""

    config: str | None
    directory: str | None
    split: str
    or_unsplit: bool  # Whether files that name no split will do.


def choose_files(dataset: str, names: list[str], card: Card, wanted: Wanted) -> list[str]:
    """Returns the files that make up the wanted split. `names` are relative to the dataset's root."""
    names = sorted(filter(_is_data, names), key=_natural)
    if card.configs and not wanted.directory:
        by_split = card.splits(dataset, wanted.config, names)
        if list(by_split) != [None]:
            if not by_split.get(wanted.split):
                raise _no_split(dataset, wanted, {split for split, files in by_split.items() if split and files})
            return by_split[wanted.split]
        return _of_split(dataset, by_split[None], "", wanted)
    top = PurePosixPath(wanted.directory or "")
    names = _inside(dataset, names, top, "directory")
    # `default` is the Hub's name for the configuration of a dataset that has no others.
    if wanted.config not in (None, "default") and not card.configs:
        top /= wanted.config or ""
        names = _inside(dataset, names, top, "configuration")
    return _of_split(dataset, names, f"{top}/" if top.parts else "", wanted)


def _is_data(name: str) -> bool:
    path = PurePosixPath(name)
    hidden = any(part.startswith((".", "__", "~$")) for part in path.parts)
    leftover = re.fullmatch(r"cache-\w+\.arrow", path.name)  # What `Dataset.map` leaves in a saved dataset.
    return bool(form_of(name)) and not (hidden or leftover or _NOT_DATA.fullmatch(path.name))


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _inside(dataset: str, names: list[str], folder: PurePosixPath, what: str) -> list[str]:
    found = [name for name in names if PurePosixPath(name).is_relative_to(folder)]
    if folder.parts and not found:
        folders = sorted({str(PurePosixPath(name).parent) for name in names} - {"."})
        others = f"Its folders with data are: {_some(folders)}." if folders else "It has no folders with data."
        raise InputError(f"{dataset} has no {what} {str(folder)!r}. {others}")
    return found


def _of_split(dataset: str, names: list[str], top: str, wanted: Wanted) -> list[str]:
    if not names:
        raise InputError(f"{dataset} has no data files. Their names must end in {ENDINGS}.")
    splits = {name: _split_of(name.removeprefix(top), wanted.split) for name in names}
    unsplit = [name for name in names if splits[name] is None]
    chosen = [name for name in names if splits[name] == _SPLITS.get(wanted.split, wanted.split)]
    if not chosen and wanted.or_unsplit and (wanted.split == "train" or unsplit == names):
        chosen = unsplit
    if not chosen:
        raise _no_split(dataset, wanted, {split or "train" for split in splits.values()})
    chosen = [name for name in chosen if form_of(name) != "text"] or chosen
    # Skipping another split needs no warning, unless the names follow no scheme and `test` may be there by chance.
    expected = set(_SPLITS.values()) - {splits[chosen[0]]} if splits[chosen[0]] else set()
    if left := sorted({name for name in names if splits[name] not in expected} - set(chosen)):
        log.warning("%s: left out of the split %r: %s. To use one, list it.", dataset, wanted.split, _some(left))
    stems = Counter(str(PurePosixPath(name.removesuffix(".gz")).with_suffix("")) for name in chosen)
    if twice := [stem for stem, count in stems.items() if count > 1]:
        raise InputError(f"{dataset} has {twice[0]} in several forms, which may hold the same rows. Name one file.")
    return chosen


def _split_of(name: str, wanted: str) -> str | None:
    *folders, file = name.split("/")
    for folder in reversed(folders):
        if folder == wanted or folder.lower() in _SPLITS:
            return _SPLITS.get(folder.lower(), folder)
    if (shard := _SHARD.fullmatch(file)) and (shard[1] == wanted or _named(shard[1])):
        # In the Hub's names for shards, `train_sft` and `train_gen` are two splits.
        return _SPLITS.get(shard[1].lower(), shard[1])
    if wanted not in _SPLITS and re.search(rf"(?<![^\W_]){re.escape(wanted)}(?![^\W\d_])", name):
        return wanted
    return next(("+".join(sorted(found)) for part in (file, *reversed(folders)) if (found := _named(part))), None)


def _named(part: str) -> set[str]:
    words = (word.lower().removesuffix("set") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part))
    return {_SPLITS[word] for word in words if word in _SPLITS}


def _no_split(dataset: str, wanted: Wanted, splits: set[str]) -> InputError:
    return InputError(
        f"{dataset} has no split {wanted.split!r}. Its splits are: {_some(sorted(splits)) or 'none'}. Set "
        "data.train_split, data.eval_split or the source's `split`, or name a file."
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
