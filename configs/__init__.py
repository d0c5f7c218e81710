"""Every setting, with its type, limits and help. The flags are generated from these classes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.messages import HeedError
from common.options import PLANNED, Choices, option
from model.config import ModelConfig

Precision = Literal["auto", "fp32", "bf16", "fp16"]
MAX_SEED = 2**32 - 1
PRESETS = Path(__file__).parent
BOOKKEEPING = {"wandb", "save_every", "eval_every", "data_dir"}  # no bearing on what is learned


@dataclass(frozen=True)
class Reading:
    """How sources become text."""

    column: tuple[str, ...] = option((), 'the field with the text (default: "text"); repeatable')
    lines: bool = option(False, "each line is one item, learned and sampled alone")
    encoding: str = option("utf-8", "the encoding of the files")
    subset: str | None = option(None, "the configuration of a Hugging Face data set")
    split: str = option("train", "the split of a Hugging Face data set")
    max_bytes: int | None = option(None, "stop reading after this much text", 1)


@dataclass(frozen=True)
class TextOptions(Reading):
    """What to train on. These are known before the plan, which depends on the text."""

    sources: tuple[str, ...] = option((), "files, folders, globs or hf:NAME (default: a demo text)")
    val: tuple[str, ...] = option((), "held-out text (default: passages of the sources)")
    tokenizer: str = option("bpe", "bpe (trained on the text), bytes, or a tiktoken encoding")
    vocab: int | None = option(None, "tokens in a bpe vocabulary", 257, 2**20)
    data_dir: str | None = option(None, "where prepared tokens are kept")


@dataclass(frozen=True)
class Compute:
    """Where and how the arithmetic runs."""

    device: str = option("auto", "cpu, cuda, cuda:N or mps (default: the best at hand)")
    precision: Precision = option("auto", "the precision of matrix products")
    compile: bool | None = option(None, "use torch.compile (default: where it pays)")


@dataclass(frozen=True, kw_only=True)
class Settings(Compute, TextOptions):
    """A training run, with nothing left open."""

    init: str | None = option(None, "start from the weights of a run or of hf:NAME")
    steps: int = option(PLANNED, "optimizer steps", 1)
    minutes: float | None = option(None, "time for the whole command, instead of --steps", 0.01)
    seed: int = option(0, "fixes the first weights and the order of batches", 0, MAX_SEED)
    batch: int = option(PLANNED, "sequences in an optimizer step, over all devices", 1)
    micro_batch: int = option(PLANNED, "most sequences on a device at once", 1)
    lr: float = option(PLANNED, "Muon's rate, near 0.03 (not Adam's 6e-4); others follow", 1e-12)
    weight_decay: float = option(PLANNED, "Muon's weight decay; AdamW's scales with it", 0)
    bpe_dropout: float = option(PLANNED, "share of training tokens that are split in two", 0, 1)
    aids: bool = option(True, "let the plan use the bigram start, sampled softmax and drill")
    echo: float = option(0.0, "share of rows that go on with the copying drill", 0, 1)
    copying: bool = option(PLANNED, "start with a copying drill, and tie the embeddings")
    eval_every: int = option(PLANNED, "steps between validations", 1)
    val_tokens: int = option(PLANNED, "most held-out tokens scored at a validation", 1)
    save_every: int | None = option(None, "steps between saves, beside those at validations", 1)
    devices: int = option(1, "devices on each node", 1)
    nodes: int = option(1, "nodes, under torchrun or SLURM", 1)
    wandb: bool = option(False, "also log to Weights & Biases")
    model: ModelConfig

    @property
    def ranks(self) -> int:
        """Devices over all nodes."""
        return self.devices * self.nodes


def settings_from(choices: Choices) -> Settings:
    rest = {name: value for name, value in choices.items() if not name.startswith("model.")}
    return Settings(**rest, model=model_config(choices))


def model_config(choices: Choices) -> ModelConfig:
    shape = {name: value for name, value in choices.items() if name.startswith("model.")}
    return ModelConfig(**{name.removeprefix("model."): value for name, value in shape.items()})


@dataclass(frozen=True)
class Loading(Compute):
    """Which weights to load, and in what form."""

    step: str = option("best", "a checkpoint of the run: a step number, best or last")
    context: int | None = option(None, "tokens that the model sees (default: as trained)", 2, 2**24)
    int8: bool = option(False, "hold the weight matrices as 8-bit integers")


@dataclass(frozen=True)
class Sampling:
    """One request to generate."""

    tokens: int = option(200, "most tokens to generate", 0)
    temperature: float = option(0.8, "0 is greedy; higher is more varied", 0)
    top_k: int | None = option(None, "keep the k likeliest tokens; 0 keeps all", 0)
    top_p: float = option(1.0, "keep the likeliest tokens that add up to p", 0, 1)
    min_p: float = option(0.0, "drop tokens less than this share as likely as the best", 0, 1)
    repetition_penalty: float = option(1.0, "above 1, tokens already used are less likely", 1e-6)
    seed: int | None = option(None, "makes the text repeatable", 0, MAX_SEED)
    samples: int = option(1, "continuations of each prompt", 1, 100_000)
    stop: tuple[str, ...] = option((), "end before this text; may be given several times")
    special: bool = option(False, "special tokens' names in the prompt are those tokens")
    ignore_end: bool = option(False, "go on past end of text")
    cache: bool = option(True, "keep keys and values; --no-cache recomputes them at every step")
    verify: bool = option(False, "compare cached with recomputed logits at every step")

    def __post_init__(self) -> None:
        if self.verify and not self.cache:
            raise HeedError("--verify checks the cache, so it cannot go with --no-cache")
        if "" in self.stop:
            raise HeedError("--stop needs some text")


@dataclass(frozen=True)
class Inspecting:
    """One request to inspect."""

    text: str | None = option(None, "the text to read")
    file: str | None = option(None, "read the text from a UTF-8 file")
    head: str | None = option(None, "one head, such as 0.1; or a role, such as induction")
    words: bool = option(False, "merge pieces into words")
    link: tuple[str, str] | None = option(None, "a word, and one that it may read")
    ablate: bool = option(False, "the change in loss when a head outputs its mean")
    history: bool = option(False, "when the heads formed during training")
    generate: int | None = option(None, "add this many tokens of the model's own, greedily", 0)
    out: str | None = option(None, "save as .html, .png, .svg, .pdf, .json or .npz")
