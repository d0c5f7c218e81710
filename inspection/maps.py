"""One text's tokens and words as people read them, and every head's attention among them."""

import copy
import math
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import NamedTuple, Self

import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from common.messages import HeedError, listing
from inspection.heads import Head, Subject, watch
from model.formula import by_formula, causal_mask

MOST_WEIGHTS = 2**30  # 4 GB
LIKELIEST = 5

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

Words = tuple[str, str]  # a link's query and key


class Pieces:
    """A text cut at byte offsets, which may fall inside characters."""

    def __init__(self, pieces: list[bytes], merged: bool = False) -> None:
        self.pieces = pieces
        self.merged = merged
        # Each stray byte stays one character, so that offsets hold in generated text too.
        self.text = b"".join(pieces).decode(errors="surrogateescape")
        self.right_to_left = bool(RIGHT_TO_LEFT.match(self.text))
        sizes = (len(character.encode(errors="surrogateescape")) for character in self.text)
        starts = [0, *accumulate(sizes)]
        cuts = [0, *accumulate(map(len, pieces))]
        # Each cut's place in the text, rounded down and up to a whole character.
        self.cuts = [(bisect_right(starts, cut) - 1, bisect_left(starts, cut)) for cut in cuts]

    def spelled(self, joined: bool = True) -> Iterator[str]:
        """With `joined`, Arabic letters keep the form that they have inside their word."""
        for (start, whole_start), (whole_end, end) in pairwise(self.cuts):
            text = INVISIBLE.sub(escaped, self.text[start:end])
            if joined and MARK.match(text):
                text = DOTTED_CIRCLE + text  # for the mark to sit on
            elif joined and JOINS.match(self.text, start):
                text = JOINER + text
            if joined and JOINS.match(self.text, end):
                text += JOINER
            if start < whole_start:
                text = PART + text
            if end > whole_end:
                text += PART
            yield text

    def labels(self, joined: bool = True) -> list[str]:
        texts = self.spelled(joined)
        if self.merged:
            texts = (text.lstrip(" \t") or text for text in texts)
        return [text.translate(BLANKS) for text in texts]

    def label_after(self, index: int, token: bytes) -> str:
        """The label that a token would have after this piece, whose character it may complete."""
        before = b"".join(self.pieces[: index + 1][-3:])  # a character has at most 4 bytes
        return Pieces([before, token]).labels()[1]

    @cached_property
    def word_of_piece(self) -> list[int]:
        """A token that reaches across a word boundary makes its two words one."""
        starts = {word.start() for word in WORD.finditer(self.text)}
        # A word begins at a cut that splits no character and is on a boundary.
        begins = (down == up and up in starts for down, up in self.cuts[1:-1])
        return list(accumulate(begins, initial=0))

    def words(self) -> "Pieces":
        words = [b""] * (self.word_of_piece[-1] + 1)
        for piece, word in enumerate(self.word_of_piece):
            words[word] += self.pieces[piece]
        return Pieces(words, merged=True)

    def find(self, phrase: str) -> list[range]:
        """Each occurrence among merged words, whatever its case and vowel marks."""
        keys, places = [], []
        for place, piece in enumerate(self.pieces):
            for word in WORD.findall(piece.decode(errors="replace")):
                keys.append(bare(word))
                places.append(place)
        wanted = list(map(bare, WORD.findall(phrase.strip())))
        found = []
        for first, place in enumerate(places):
            end = first + len(wanted)
            if wanted and keys[first:end] == wanted:
                found.append(range(place, places[end - 1] + 1))
        if not found:
            known = listing(self.labels(joined=False), 60)
            raise HeedError(f"{phrase!r} is not a word of the text; its words are: {known}")
        return found

    def link(self, query: str, key: str) -> tuple[range, range]:
        """The words of the first `query` after a `key`, and of the nearest `key`."""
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


class Link(NamedTuple):
    layer: int
    head: int
    weight: float
    rival: str  # the other word that the query reads most
    rival_weight: float


class Maps:
    """Every head's weights, and what the model predicted at each token."""

    unmerged: Self | None = None  # for words, the maps of their pieces

    def __init__(self, lm: Subject, ids: list[int], only_layer: int | None = None) -> None:
        self.lm = lm
        self.ids = ids
        self.only_layer = only_layer
        config = lm.model.config
        length = len(ids)
        layers = config.layers if only_layer is None else 1
        if (count := layers * config.heads * length**2) > MOST_WEIGHTS:
            raise HeedError(
                f"these maps would take {count * 4 / 2**30:.0f} GB and the limit is 4; "
                "shorten the text, or choose one --head"
            )
        logits, seen = watch(lm.model, torch.tensor([ids]), last_only=False)
        self.layers = [layer for layer in seen if only_layer in (None, layer)]
        if not self.layers:
            raise HeedError(f"there are no maps to show: the layers that attend are {list(seen)}")
        spell = lm.tokenizer.token_bytes
        self.pieces = Pieces(list(map(spell, ids)))

        self.mask = causal_mask(config, length)  # [query, key]: True where a query may look
        self.weights = torch.empty(len(self.layers), config.heads, length, length)
        for index, layer in enumerate(self.layers):
            self.weights[index] = by_formula(config, seen[layer])[1]
        # [layer, head, token, size], as attention receives them: after norm and RoPE.
        parts = zip(*map(seen.get, self.layers), strict=True)
        self.queries, self.keys, self.values = (torch.cat(x).cpu() for x in parts)

        log_chances = logits[0].float().cpu().log_softmax(-1)
        bits = -log_chances[range(length - 1), ids[1:]] / math.log(2)
        self.surprise = F.pad(bits, (1, 0), value=math.nan)  # nothing predicts the first token
        # After each token: the next ones, with their chances.
        self.likeliest = [
            [
                (self.pieces.label_after(index, spell(token)), math.exp(row[token]))
                for token in row.topk(LIKELIEST).indices.tolist()
            ]
            for index, row in enumerate(log_chances)
        ]

    @property
    def labels(self) -> list[str]:
        return self.pieces.labels(joined=False)

    @property
    def heads(self) -> dict[Head, Tensor]:
        """Each head's map."""
        heads = product(self.layers, range(self.weights.size(1)))
        return dict(zip(heads, self.weights.flatten(0, 1), strict=True))

    def membership(self) -> Tensor:
        """[piece, word]: 1 where the piece belongs to the word."""
        return F.one_hot(torch.tensor(self.pieces.word_of_piece)).float()

    def words(self) -> Self:
        """Pieces merged into words: summed as keys, averaged as queries, so rows sum to 1."""
        member = self.membership()
        sizes = member.sum(0)
        mean = (member / sizes).T
        words = copy.copy(self)
        words.unmerged = self.unmerged or self
        words.pieces = self.pieces.words()
        words.weights = mean @ self.weights @ member
        words.mask = mean @ self.mask.float() @ member > 0
        words.queries = mean @ self.queries
        words.keys = mean @ self.keys
        words.values = mean @ self.values
        words.surprise = self.surprise.nan_to_num() @ member
        words.surprise[0] = math.nan
        words.likeliest = [self.likeliest[int(end) - 1] for end in sizes.cumsum(0)]
        return words

    def reading(self, query: str, key: str) -> tuple[dict[Head, Tensor], range]:
        """For each head, how much `query` reads each word up to itself; and the words of `key`."""
        queries, keys = self.pieces.words().link(query, key)
        member = self.membership()[:, : queries.stop]
        rows = member[:, queries].any(1)
        reading = {}
        for head, weights in self.heads.items():
            reading[head] = weights[rows].mean(0) @ member
        return reading, keys

    def link(self, query: str, key: str) -> list[Link]:
        """Heads by how much the first `query` after a `key` reads the nearest `key`."""
        reading, keys = self.reading(query, key)
        names = self.pieces.words().labels(joined=False)
        links = []
        for (layer, head), row in reading.items():
            weight = row[keys].sum().item()
            row[keys] = 0
            rival = names[row.argmax()] if row.any() else ""
            links.append(Link(layer, head, weight, rival, row.max().item()))
        return sorted(links, key=lambda link: -link.weight)
