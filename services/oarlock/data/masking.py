"""Masking for masked language modeling (MLM).

Masks follow from the seed, the epoch and the row, so a resumed run draws the same ones.
"""

from collections.abc import Mapping

import numpy as np

from oarlock.data.columns import TEXT_KEYS, Columns, require
from oarlock.data.encoders import Dropped, Encoded, Encoder
from oarlock.data.rows import Row
from oarlock.data.tokens import Labeled, Tokenized, Tokens, check_text
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError
from oarlock_common.seeds import derive_seed

BLOCK_KEY = "input_ids"
_MASKED, _REPLACED = 0.8, 0.1  # Fractions of the chosen tokens. The rest stay as they are.


def text_columns(row: Row, text_key: str | None) -> Columns:
    """Finds the text column. As in run_mlm.py, it falls back to the first column."""
    return Columns(require(row, text_key, (*TEXT_KEYS, *row), "data.text_key"), None, "")


class MaskEncoder(Encoder):
    """Encodes text for MLM. `encode` sets `trained` on the tokens that may be masked; `for_step` draws the masks."""

    def __init__(self, settings: JobSettings, tokens: Tokens) -> None:
        super().__init__(settings, tokens)
        self._options = settings.mlm
        self._seed = settings.seed
        self._tokenizer = tokens.tokenizer
        if self._tokenizer.mask_token_id is None:
            raise InputError(
                f"`kind: mlm` needs a model with a mask token, such as BERT, and {settings.model} has none."
            )
        self._special = set(self._tokenizer.all_special_ids)
        self._ordinary = np.setdiff1d(np.arange(len(self._tokenizer)), list(self._special))

    def detect(self, row: Row) -> Columns:
        return text_columns(row, self._data.text_key) if self._options.line_by_line else Columns(BLOCK_KEY, None, "")

    def encode(self, row: Row, layout: Columns) -> Encoded:
        ids, cut = self._line(layout.text(row)) if self._options.line_by_line else (row[BLOCK_KEY], False)
        if self._special.issuperset(ids):
            raise Dropped("empty text", "has no text that the tokenizer knows")
        return Encoded([Tokenized(ids, [token not in self._special for token in ids])], cut)

    def _line(self, text: str) -> tuple[list[int], bool]:
        check_text(text)
        if len(ids := self._tokenizer.encode(text if text.strip() else "", verbose=False)) <= self._max_length:
            return ids, False
        if self._data.overlong != "cut":
            raise self._too_long([Tokenized(ids, [])], "too long")
        return self._tokenizer.encode(text, truncation=True, max_length=self._max_length), True

    def shown(self, row: int, encoded: Encoded) -> list[Tokenized]:
        return [self._masked(encoded.sequences[0], row, epoch=0)]

    def for_step(self, rows: Mapping[int, Encoded], epoch: int) -> list[list[Tokenized]]:
        """Draws each row's masks. If no row gets one, the first is given one, so that every step has a loss."""
        drawn = [self._masked(encoded.sequences[0], row, epoch) for row, encoded in rows.items()]
        if drawn and not any(any(each.trained) for each in drawn):
            row, encoded = next(iter(rows.items()))
            drawn[0] = self._masked(encoded.sequences[0], row, epoch, at_least_one=True)
        return [[each] for each in drawn]

    def _masked(self, sequence: Tokenized, row: int, epoch: int, at_least_one: bool = False) -> Tokenized:
        # RandomState, because NumPy keeps its stream the same in every release.
        random = np.random.RandomState(derive_seed(self._seed, "mask", epoch, row) % 2**32)
        ids = np.array(sequence.ids)
        (draws, fates) = random.random_sample((2, len(sequence.ids)))
        draws[~np.array(sequence.trained)] = np.inf
        chosen = draws == draws.min() if at_least_one else draws < self._options.probability
        others = np.where(fates < _MASKED + _REPLACED, random.choice(self._ordinary, len(ids)), ids)
        shown = np.where(chosen, np.where(fates < _MASKED, self._tokenizer.mask_token_id, others), ids)
        return Labeled(shown.tolist(), chosen.tolist(), in_place=True, targets=ids[chosen].tolist())
