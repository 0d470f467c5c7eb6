"""Gives the texts of a column numbers, block after block."""

from collections import Counter

import numpy as np
import pyarrow as pa

from ding_ext.spec.labels import folded


class Vocabulary:
    def __init__(self) -> None:
        #: In the order of their first appearance, which is their code.
        self.codes: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self.codes)

    def encode(self, texts: pa.Array) -> np.ndarray:
        encoded = texts.dictionary_encode()
        distinct, places = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        self._counts.update(dict(zip(distinct, np.bincount(places).tolist(), strict=True)))
        return np.array([self.codes.setdefault(text, len(self.codes)) for text in distinct], np.int64)[places]

    def spellings(self) -> list[list[str]]:
        """The texts that are one label, the most frequent first; in alphabetical order."""
        groups: dict[str, list[str]] = {}
        for text in sorted(self.codes, key=lambda text: (-self._counts[text], text)):
            groups.setdefault(folded(text), []).append(text)
        return [groups[key] for key in sorted(groups)]

    def labels(self, column: str, notes: list[str]) -> tuple[tuple[str, ...], np.ndarray]:
        """Return labels that do not depend on the order of the rows, and each code's place among them."""
        groups, places = self.spellings(), np.zeros(len(self), np.int64)
        for place, group in enumerate(groups):
            places[[self.codes[text] for text in group]] = place
        if merged := next((group for group in groups if len(group) > 1), None):
            notes.append(f"In column {column}, spellings such as {merged[0]!r} and {merged[1]!r} count as one.")
        return tuple(group[0] for group in groups), places
