"""Tokens as people read them: labels in any script, and the words that they belong to."""

import functools
import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

from common.messages import HeedError, listing

PART = "\u22ef"  # marks the side on which a token holds only part of a character
BLANKS = {" ": "\u2423", "\n": "\u21b5", "\t": "\u21e5"}
JOINER = "\u200d"
# A word, one character of a script without spaces, or any other sign; with the blanks before it.
WORD = regex.compile(
    r"(?V1)[^\S\n]*(?:[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}]]+(?:['\u2019]\p{L}+)*|\X)"
)
JOINS = regex.compile(r"(?<=\p{Joining_Type=D}\p{M}*)\p{M}*[\p{Joining_Type=D}\p{Joining_Type=R}]")
# Up to the first strong letter, if it runs right to left. A start token's <name> does not count.
RIGHT_TO_LEFT = regex.compile(
    r"(?:<[^<>\s]*>|\P{Bidi_Class=L})*?[\p{Bidi_Class=R}\p{Bidi_Class=AL}]"
)


class Pieces:
    """A text cut at byte offsets, which may fall inside characters."""

    def __init__(self, pieces: Sequence[bytes], merged: bool = False) -> None:
        self.pieces, self.merged = list(pieces), merged
        # Each stray byte stays one character, so that offsets hold in generated text too.
        self.text = b"".join(pieces).decode(errors="surrogateescape")
        sizes = [len(character.encode(errors="surrogateescape")) for character in self.text]
        starts, cuts = np.cumsum([0, *sizes]), np.cumsum([0, *map(len, pieces)])
        # For each cut, the boundaries of characters at or before it, and at or after it.
        self.floor: list[int] = (np.searchsorted(starts, cuts, "right") - 1).tolist()
        self.ceiling: list[int] = np.searchsorted(starts, cuts, "left").tolist()
        self.bytes_into_character: list[int] = (cuts - starts[self.floor]).tolist()
        self.right_to_left = bool(RIGHT_TO_LEFT.match(self.text))

    def spelled(self, index: int, joined: bool) -> str:
        """With `joined`, Arabic letters keep the form that they have inside their word."""
        start, end = self.floor[index], self.ceiling[index + 1]
        text = "".join(map(shown, self.text[start:end]))
        if joined and regex.match(r"\p{M}", text):
            text = "\u25cc" + text  # a dotted circle for the mark to sit on
        elif joined and JOINS.match(self.text, start):
            text = JOINER + text
        if joined and JOINS.match(self.text, end):
            text += JOINER
        if start < self.ceiling[index]:
            text = PART + text
        return text + PART if end > self.floor[index + 1] else text

    def labels(self, joined: bool = False) -> list[str]:
        texts = (self.spelled(index, joined) for index in range(len(self.pieces)))
        bare_texts = (text.lstrip(" \t") or text if self.merged else text for text in texts)
        return [text.translate(str.maketrans(BLANKS)) for text in bare_texts]

    def running(self) -> list[str]:
        """The labels as running text, with their blanks."""
        texts = (self.spelled(index, joined=True) for index in range(len(self.pieces)))
        return [text.replace("\n", BLANKS["\n"] + "\n") for text in texts]

    def label_after(self, index: int, token: bytes) -> str:
        """The label that a token would have after this piece, whose character it may complete."""
        tail = b"".join(self.pieces[max(0, index - 2) : index + 1])
        return last_label(tail[len(tail) - self.bytes_into_character[index + 1] :], token)

    @functools.cached_property
    def word_of_piece(self) -> list[int]:
        starts = {word.start() for word in WORD.finditer(self.text)}
        cuts = zip(self.floor[1:-1], self.ceiling[1:-1], strict=True)
        begins = (int(low == high and low in starts) for low, high in cuts)
        return list(itertools.accumulate(begins, initial=0))

    def words(self) -> "Pieces":
        words = [b""] * (self.word_of_piece[-1] + 1)
        for word, piece in zip(self.word_of_piece, self.pieces, strict=True):
            words[word] += piece
        return Pieces(words, merged=True)

    def find(self, phrase: str) -> list[list[int]]:
        """The pieces of each occurrence, as whole words, whatever its case and vowel marks."""
        words = [word for word in WORD.finditer(self.text) if word[0].strip()]
        keys = [bare(word[0]) for word in words]
        wanted = [bare(word) for word in WORD.findall(phrase) if word.strip()]
        word_of, found = list(enumerate(self.word_of_piece)), []
        for first in range(len(words) if wanted else 0):
            if keys[first : first + len(wanted)] == wanted:
                start = words[first].end() - len(words[first][0].lstrip())
                end = words[first + len(wanted) - 1].end()
                hit = {w for n, w in word_of if self.floor[n] < end and self.ceiling[n + 1] > start}
                found.append([piece for piece, word in word_of if word in hit])
        if not found:
            known = listing(list(dict.fromkeys(word[0].strip() for word in words)), 60)
            raise HeedError(f"{phrase!r} is not a word of the text; its words are: {known}")
        return found

    def link(self, query: str, key: str) -> tuple[list[int], list[int]]:
        """The pieces of the first `query` after a `key`, and of the nearest `key`."""
        keys = self.find(key)
        pairs = [(q, k) for q in self.find(query) for k in reversed(keys) if k[0] <= q[0]]
        if not pairs:
            raise HeedError(
                f"{key!r} comes after {query!r}, and the causal mask lets a word read only itself "
                f"and earlier words, so that weight is 0 in every head; try --link {key} {query}"
            )
        return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


@functools.lru_cache(4096)
def last_label(*pieces: bytes) -> str:
    return Pieces(pieces).labels(joined=True)[-1]


def shown(character: str) -> str:
    """Stray bytes and invisible characters as escapes."""
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    hidden = unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp")
    if hidden and character not in "\n\t\u200c\u200d":
        return character.encode("unicode_escape").decode()
    return character


def bare(word: str) -> str:
    """Without case, accents, vowel marks or the Arabic stretching stroke."""
    decomposed = unicodedata.normalize("NFKD", word.strip().casefold().replace("\u2019", "'"))
    return regex.sub(r"[\p{Mn}\u0640]", "", decomposed)
