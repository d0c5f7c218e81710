"""Tokens as people read them: labels in any script, and the words that they belong to."""

import unicodedata
from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import accumulate

import regex

from common.messages import HeedError, listing

PART = "\u22ef"  # marks the side on which a token holds only part of a character
BLANKS = str.maketrans(" \n\t", "\u2423\u21b5\u21e5")
JOINER = "\u200d"
DOTTED_CIRCLE = "\u25cc"
# Up to Unicode's next word boundary, with the blanks before it.
WORD = regex.compile(r"(?sw)[^\S\n]*(.+?)\b")
# Control codes and stray bytes. Line breaks, tabs and the joiners are ordinary text.
INVISIBLE = regex.compile(r"(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]")
MARK = regex.compile(r"\p{M}")
# A place between two letters that Arabic script joins.
JOINS = regex.compile(r"(?<=\p{Joining_Type=D}\p{M}*)\p{M}*[\p{Joining_Type=D}\p{Joining_Type=R}]")
# Up to the first strong letter, if it runs right to left. A start token's <name> does not count.
RIGHT_TO_LEFT = regex.compile(
    r"(?:<[^<>\s]*>|\P{Bidi_Class=L})*?[\p{Bidi_Class=R}\p{Bidi_Class=AL}]"
)


class Pieces:
    """A text cut at byte offsets, which may fall inside characters."""

    def __init__(self, pieces: list[bytes], merged: bool = False) -> None:
        self.pieces = pieces
        self.indices = range(len(pieces))
        self.merged = merged
        # Each stray byte stays one character, so that offsets hold in generated text too.
        self.text = b"".join(pieces).decode(errors="surrogateescape")
        self.right_to_left = bool(RIGHT_TO_LEFT.match(self.text))
        sizes = (len(character.encode(errors="surrogateescape")) for character in self.text)
        starts = [0, *accumulate(sizes)]
        cuts = [0, *accumulate(map(len, pieces))]
        # Each cut's place in the text, rounded down and up to a whole character.
        self.floor = [bisect_right(starts, cut) - 1 for cut in cuts]
        self.ceiling = [bisect_left(starts, cut) for cut in cuts]

    def spelled(self, index: int, joined: bool = True) -> str:
        """With `joined`, Arabic letters keep the form that they have inside their word."""
        start = self.floor[index]
        end = self.ceiling[index + 1]
        text = INVISIBLE.sub(escaped, self.text[start:end])
        if joined and MARK.match(text):
            text = DOTTED_CIRCLE + text  # for the mark to sit on
        elif joined and JOINS.match(self.text, start):
            text = JOINER + text
        if joined and JOINS.match(self.text, end):
            text += JOINER
        if start < self.ceiling[index]:
            text = PART + text
        if end > self.floor[index + 1]:
            text += PART
        return text

    def labels(self, joined: bool = True) -> list[str]:
        texts = (self.spelled(index, joined) for index in self.indices)
        if self.merged:
            texts = (text.lstrip(" \t") or text for text in texts)
        return [text.translate(BLANKS) for text in texts]

    def running(self) -> list[str]:
        """The labels as running text, with their blanks."""
        return [self.spelled(index).replace("\n", "\u21b5\n") for index in self.indices]

    def label_after(self, index: int, token: bytes) -> str:
        """The label that a token would have after this piece, whose character it may complete."""
        before = b"".join(self.pieces[: index + 1][-3:])  # a character has at most 4 bytes
        return Pieces([before, token]).spelled(1).translate(BLANKS)

    @cached_property
    def word_of_piece(self) -> list[int]:
        """A token that reaches across a word boundary makes its two words one."""
        starts = {word.start() for word in WORD.finditer(self.text)}
        # A word begins at a cut that splits no character and is on a boundary.
        begins = (self.floor[cut] == self.ceiling[cut] in starts for cut in self.indices[1:])
        return list(accumulate(begins, initial=0))

    def words(self) -> "Pieces":
        words = [b""] * (self.word_of_piece[-1] + 1)
        for piece, word in enumerate(self.word_of_piece):
            words[word] += self.pieces[piece]
        return Pieces(words, merged=True)

    def covering(self, start: int, end: int) -> range:
        """The pieces of the words that hold these characters."""
        word_of = self.word_of_piece
        first = word_of[bisect_right(self.ceiling, start) - 1]
        last = word_of[bisect_left(self.floor, end) - 1]
        return range(bisect_left(word_of, first), bisect_right(word_of, last))

    def find(self, phrase: str) -> list[range]:
        """The pieces of each occurrence, as whole words, whatever its case and vowel marks."""
        words = list(WORD.finditer(self.text))
        keys = [bare(word[1]) for word in words]
        wanted = [bare(word) for word in WORD.findall(phrase.strip())]
        length = len(wanted)
        found = [
            self.covering(word.start(1), words[index + length - 1].end())
            for index, word in enumerate(words)
            if wanted and keys[index : index + length] == wanted
        ]
        if not found:
            known = listing(self.words().labels(joined=False), 60)
            raise HeedError(f"{phrase!r} is not a word of the text; its words are: {known}")
        return found

    def link(self, query: str, key: str) -> tuple[range, range]:
        """The pieces of the first `query` after a `key`, and of the nearest `key`."""
        keys = self.find(key)[::-1]
        pairs = [(q, k) for q in self.find(query) for k in keys if k.start <= q.start]
        if not pairs:
            raise HeedError(
                f"{key!r} comes after {query!r}, and the causal mask lets a word read only itself "
                f"and earlier words, so that weight is 0 in every head; try --link {key} {query}"
            )
        return min(pairs, key=lambda pair: pair[0] == pair[1])  # itself only if it occurs once


def escaped(match: regex.Match) -> str:
    return ascii(match[0])[1:-1].replace("udc", "x")  # Python holds the stray byte FF as \udcff


def bare(word: str) -> str:
    """Without case, accents, vowel marks, joiners or the Arabic stretching stroke."""
    word = word.casefold().replace("\u2019", "'")
    return regex.sub(r"[\p{Mn}\p{Cf}\u0640]", "", unicodedata.normalize("NFKD", word))
