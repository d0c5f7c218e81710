"""Tokens as people read them: labels in any script, and the words that they belong to."""

import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

from common.messages import HeedError, listing

PART = "\u22ef"  # marks the side on which a token holds only part of a character
VISIBLE = {" ": "\u2423", "\n": "\u21b5", "\t": "\u21e5"}
JOINER = "\u200d"
# A word, one character of a script without spaces, or any other sign; with the blanks before it.
WORD = regex.compile(
    r"(?V1)[^\S\n]*(?:[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}]]+(?:['\u2019]\p{L}+)*|\X)"
)
JOINS_ON = regex.compile(r"\p{Joining_Type=D}\p{M}*$")
JOINS_BACK = regex.compile(r"\p{M}*[\p{Joining_Type=D}\p{Joining_Type=R}]")


class Pieces:
    """A text cut at byte offsets, which may fall inside characters."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = list(pieces)
        # Each stray byte stays one character, so that offsets hold in generated text too.
        self.text = b"".join(pieces).decode(errors="surrogateescape")
        sizes = [len(character.encode(errors="surrogateescape")) for character in self.text]
        starts, cuts = np.cumsum([0, *sizes]), np.cumsum([0, *map(len, pieces)])
        self.floor: list[int] = (np.searchsorted(starts, cuts, "right") - 1).tolist()
        self.ceiling: list[int] = np.searchsorted(starts, cuts, "left").tolist()

    def labels(self, joined: bool = False) -> list[str]:
        """With `joined`, Arabic letters keep the form that they have inside their word."""
        labels = []
        for index in range(len(self.pieces)):
            start, end = self.floor[index], self.ceiling[index + 1]
            label = "".join(map(shown, self.text[start:end]))
            if joined and regex.match(r"\p{M}", label):
                label = "\u25cc" + label  # a dotted circle for the mark to sit on
            elif joined:
                label = JOINER * self.joins(start) + label
            label += JOINER * (joined and self.joins(end))
            labels.append(
                PART * (start < self.ceiling[index]) + label + PART * (end > self.floor[index + 1])
            )
        return labels

    def joins(self, at: int) -> bool:
        return bool(
            JOINS_ON.search(self.text[max(0, at - 8) : at]) and JOINS_BACK.match(self.text, at)
        )

    def running(self) -> list[str]:
        """The text itself in as many parts; a split character goes to its first piece."""
        parts = (self.text[start:end] for start, end in itertools.pairwise(self.ceiling))
        return ["".join(c if c in VISIBLE else shown(c) for c in part) for part in parts]

    def word_of_piece(self) -> list[int]:
        starts = {word.start() for word in WORD.finditer(self.text)}
        begins = (
            low == high and low in starts
            for low, high in zip(self.floor[:-1], self.ceiling, strict=False)
        )
        return [count - 1 for count in itertools.accumulate(map(int, begins))]

    def words(self) -> "Pieces":
        groups = itertools.groupby(
            zip(self.word_of_piece(), self.pieces, strict=True), lambda pair: pair[0]
        )
        return Pieces([b"".join(piece for _, piece in group) for _, group in groups])

    def find(self, phrase: str) -> list[list[int]]:
        """The pieces of each occurrence, whatever its case and vowel marks."""
        words = [word for word in WORD.finditer(self.text) if word[0].strip()]
        keys = [bare(word[0]) for word in words]
        wanted = [bare(word) for word in WORD.findall(phrase) if word.strip()]
        found = []
        for first in range(len(words) if wanted else 0):
            if keys[first : first + len(wanted)] == wanted:
                start = words[first].end() - len(words[first][0].lstrip())
                end = words[first + len(wanted) - 1].end()
                pieces = range(len(self.pieces))
                found.append(
                    [n for n in pieces if self.floor[n] < end and self.ceiling[n + 1] > start]
                )
        if not found:
            known = listing(list(dict.fromkeys(word[0].strip() for word in words)), 60)
            raise HeedError(f"{phrase!r} is not a word of the text; its words are: {known}")
        return found

    @property
    def right_to_left(self) -> bool:
        kinds = [unicodedata.bidirectional(character) for character in self.text]
        return kinds.count("AL") + kinds.count("R") > kinds.count("L")


def shown(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    hidden = (
        unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp")
        and character not in "\u200c\u200d"
    )
    return VISIBLE.get(character) or (
        character.encode("unicode_escape").decode() if hidden else character
    )


def bare(word: str) -> str:
    """Without case, accents, vowel marks or the Arabic stretching stroke."""
    decomposed = unicodedata.normalize("NFKD", word.strip().casefold().replace("\u2019", "'"))
    return regex.sub(r"[\p{Mn}\u0640]", "", decomposed)
