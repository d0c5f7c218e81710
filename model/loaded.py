"""A model ready for use, and `load`, which makes one from a run or a Hugging Face model."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from configs.messages import HeedError, notice
from configs.options import checked
from configs.settings import Loading, Reading, Sampling
from configs.stored import is_run
from data.corpus import read_tokens
from data.demo import demo_text
from data.sources import is_hub
from data.tokenizer import Tokenizer
from model.gpt import GPT
from model.hardware import DTYPES, has_compiler, native_bf16, pick_device
from model.huggingface import import_model
from model.inspection.heads import Scores, ablations, head_scores
from model.inspection.history import History
from model.run import Run
from model.sampling.compiled import Step, compiled_step
from model.sampling.continuation import Continuation
from model.sampling.decode import decode
from model.sampling.packing import pack
from model.scoring import Score, score

if TYPE_CHECKING:
    from model.inspection.report import Report

MOST_ROWS = 64  # texts decoded at once
MOST_CACHED = 2**29  # numbers in their cache: 2 GB
WORTH_COMPILING = 100_000  # decoding steps; below that the compiler takes longer than it saves


class LanguageModel:
    def __init__(
        self, model: GPT, tokenizer: Tokenizer, how: Loading, run: Run | None = None
    ) -> None:
        device, precision = pick_device(how.device), str(how.precision)
        if precision == "auto":
            precision = "bf16" if device.type == "cuda" and native_bf16(device) else "fp32"
        self.model = pack(model.to(device).eval(), DTYPES[precision], how.int8)
        self.tokenizer, self.run, self.context = tokenizer, run, model.config.context
        self.precision = "int8" if how.int8 else precision
        self.compile = how.compile

    @functools.cached_property
    def compiled(self) -> Step | None:
        if has_compiler(self.model.device):
            return compiled_step(self.model)
        notice("found no compiler for this device, so decoding runs uncompiled")
        return None

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    @torch.no_grad()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """float32 [len(ids), vocab], recomputed with no cache."""
        tensor = torch.as_tensor(ids, dtype=torch.long)
        if not 0 < len(tensor) <= self.context:
            raise HeedError(
                f"logits takes 1 to {self.context:,} tokens (the context), not {len(tensor):,}"
            )
        if tensor.min() < 0 or tensor.max() >= self.model.config.vocab:
            raise HeedError(f"token ids run from 0 to {self.model.config.vocab - 1:,}")
        return self.model(tensor.to(self.model.device)[None])[0].float().cpu()

    def generate(self, prompt: str | Sequence[str] = "", **options: Any) -> Any:
        """The continuation; for several prompts or `samples`, a flat list, prompt by prompt."""
        how = sampling(options)
        prompts = [prompt] if isinstance(prompt, str) else prompt
        rows = [row for row in self.continuations(prompts, how) if row.done]
        require_verified(rows)
        return (
            rows[0].text
            if isinstance(prompt, str) and how.samples == 1
            else [row.text for row in rows]
        )

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """The continuation in pieces of whole characters."""
        how, shown = sampling(options), 0
        if how.samples > 1:
            raise HeedError("stream gives one text; use generate for several samples")
        for row in self.continuations([prompt], how):
            yield from row.pieces[shown:]
            shown = len(row.pieces)
        require_verified([row])

    def continuations(self, prompts: Sequence[str], how: Sampling) -> Iterator[Continuation]:
        """Each text once when it is done, in order. A lone text also after every token."""
        rows = [
            Continuation(prompt, sample, self.tokenizer, how, self.precision)
            for prompt in prompts
            for sample in range(how.samples)
        ]
        if (longest := max((len(row.prompt_ids) for row in rows), default=0)) > self.context:
            notice(
                f"a prompt of {longest:,} tokens is cut to its last {self.context:,}, the context"
            )
        wanted = how.tokens >= WORTH_COMPILING if self.compile is None else self.compile
        compiled = self.compiled if wanted and how.cache else None
        config, length = self.model.config, min(self.context, longest + how.tokens)
        cached = config.layers * config.kv_heads * (config.key_dim + config.value_dim) * length
        at_once = max(1, min(MOST_ROWS, MOST_CACHED // max(1, cached)))
        for start in range(0, len(rows), at_once):
            batch = rows[start : start + at_once]
            for _ in decode(self.model, batch, how, compiled):
                if len(rows) == 1 and not rows[0].done:
                    yield rows[0]
            yield from batch

    def evaluate(self, *sources: str | os.PathLike[str], **reading: Any) -> Score:
        how = Reading(**checked(Reading, reading))
        return score(
            self.model, *read_tokens([os.fspath(source) for source in sources], how, self.tokenizer)
        )

    def attention(self, text: str, generate: int = 0, layer: int | None = None) -> "Report":
        """The maps of all layers or of one, over the text and `generate` greedy tokens more."""
        from model.inspection.labels import Pieces
        from model.inspection.maps import record
        from model.inspection.report import Report

        layers = list(range(self.model.config.layers))
        if layer is not None and layer not in layers:
            raise HeedError(f"there is no layer {layer}; this model has 0 to {layers[-1]}")
        ids, layers = self.inspected_ids(text, generate), layers if layer is None else [layer]
        tensors = record(self.model, ids, layers)
        pieces = Pieces([self.tokenizer.token_bytes(token) for token in ids])
        return Report(
            pieces, layers, *tensors, scores=functools.cache(self.heads), history=self.history
        )

    def heads(self) -> Scores:
        """Each head's scores, by name, as [layer, head]."""
        return head_scores(self.model, *self.known_text)

    def ablate(self, text: str | None = None, generate: int = 0) -> tuple[float, Tensor]:
        """The loss, and its change [layer, head] when a head is replaced by its mean."""
        ids = self.known_text[1].tolist() if text is None else self.inspected_ids(text, generate)
        if len(ids) < 2:
            raise HeedError("ablation needs a text of at least two tokens")
        return ablations(self.model, np.array(ids))

    def history(self) -> History | None:
        return History.of(self.run.metrics()) if self.run else None

    @functools.cached_property
    def known_text(self) -> tuple[Tensor, Tensor]:
        """Token counts and a held-out sample; for an imported model, those of the demo text."""
        if self.run:
            return self.run.load_text()
        ids = torch.tensor(self.tokenizer.encode_prompt(demo_text()[:100_000]))
        return ids.bincount(minlength=self.tokenizer.size), ids[:129]

    def inspected_ids(self, text: str, generate: int) -> list[int]:
        if not text and not generate:
            raise HeedError("there is no text to inspect; give some, or --generate N")
        ids = self.tokenizer.encode_prompt(text)
        if len(ids) + generate > self.context:
            raise HeedError(
                f"that makes {len(ids) + generate:,} tokens, and the model's context is "
                f"{self.context:,}; shorten the text"
            )
        if text and self.run and (self.known_text[0][ids] == 0).float().mean() > 0.5:
            notice(
                "most of these tokens never occurred in training, so their attention means little"
            )
        *_, more = self.continuations([text], sampling({"tokens": generate, "temperature": 0}))
        return ids + more.ids


def sampling(options: dict[str, Any]) -> Sampling:
    """The flags of `heed sample` as keywords."""
    if "no_cache" in options:
        options["cache"] = not options.pop("no_cache")
    return Sampling(**checked(Sampling, options))


def require_verified(rows: Sequence[Continuation]) -> None:
    for row in rows:
        if not row.comparison.passed:
            raise HeedError(f"cached and recomputed logits disagree: {row.comparison}")


def open_model(name: str, step: str = "best") -> tuple[GPT, Tokenizer, Run | None]:
    """The fp32 weights of a run, a Hugging Face folder or hf:NAME, on the CPU."""
    folder = Path(name).expanduser()
    if is_run(folder):
        run = Run(folder)
        model, unchanged = run.load_weights(step)
        if not unchanged:
            notice(f"the model's code has changed since {name} was saved: its logits differ now")
        return model, run.tokenizer(), run
    if not is_hub(name) and not (folder / "config.json").is_file():
        raise HeedError(f"{name} is not a run folder, a Hugging Face model folder or hf:NAME")
    if step != "best":
        raise HeedError(f"--step applies to runs, and {name} is a Hugging Face model")
    return *import_model(name if is_hub(name) else str(folder)), None


def load(run: str | os.PathLike[str], step: int | str = "best", **options: Any) -> LanguageModel:
    """Open a run, a Hugging Face folder or hf:NAME. Options: device, precision, int8, compile."""
    device = {"device": str(options["device"])} if options.get("device") else {}
    how = Loading(**checked(Loading, options | device | {"step": str(step)}))
    model, tokenizer, folder = open_model(os.fspath(run), how.step)
    return LanguageModel(model, tokenizer, how, folder)
