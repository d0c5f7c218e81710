"""One generated text: tokens in, whole characters out, until something ends it."""

import codecs

from configs.settings import Sampling
from data.tokenizer import Tokenizer
from sampling.verify import Comparison


class Continuation:
    def __init__(
        self, prompt: str, sample: int, tokenizer: Tokenizer, how: Sampling, precision: str
    ) -> None:
        self.prompt, self.sample, self.tokenizer, self.how = prompt, sample, tokenizer, how
        self.prompt_ids = tokenizer.encode_prompt(prompt)
        self.comparison = Comparison(precision)
        self.ids: list[int] = []
        self.pieces: list[str] = []  # text that is final
        self.held = ""  # text that may yet turn out to begin a stop string
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.done = how.tokens == 0

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def name(self, seed: int) -> str:
        """Seeds this text's own random numbers."""
        return f"{seed} {self.sample} {self.prompt_ids}"

    def add(self, token: int) -> None:
        ended = token == self.tokenizer.end and not self.how.ignore_end
        if not ended:
            self.ids.append(token)
        self.done = ended or len(self.ids) == self.how.tokens
        data = b"" if ended else self.tokenizer.token_bytes(token)
        text, stops = self.held + self.decoder.decode(data, final=self.done), self.how.stop
        final = len(text)
        if found := [text.index(stop) for stop in stops if stop in text]:
            final, self.done = min(found), True
        elif stops and not self.done:
            begun = (at for at in range(final) if any(stop.startswith(text[at:]) for stop in stops))
            final = next(begun, final)
        if final:
            self.pieces.append(text[:final])
        self.held = text[final:]
