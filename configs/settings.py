"""Every setting, with its type, limits and help. The flags are generated from these classes."""

from dataclasses import dataclass, field
from typing import Literal

from configs.messages import HeedError
from configs.options import Choices, option

Precision = Literal["auto", "fp32", "bf16", "fp16"]
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class ModelConfig:
    """The shape of the network. A size left at 0 follows from the others."""

    layers: int = option(2, "transformer blocks", 1, 1024)
    width: int = option(64, "size of the residual stream", 2, 2**16)
    heads: int = option(4, "query heads in a layer", 1, 1024)
    kv_heads: int = option(0, "key/value heads, shared by groups of query heads", 1)
    key_dim: int = option(0, "size of a query or key (default: width / heads)", 2, 4096)
    value_dim: int = option(0, "size of a value (default: key_dim)", 1, 4096)
    feed_forward: int = option(0, "hidden size of the feed-forward layer", 1)
    context: int = option(128, "tokens that the model sees at once", 2, 2**24)
    dropout: float = option(0.0, "dropout on the residual branches", 0, 0.99)
    positions: Literal["rope", "sinusoidal", "none"] = option("rope", "how order is encoded")
    attention: Literal["full", "window", "sparse", "linear"] = option("full", "who sees whom")
    window: int = option(0, "window attention: keys in view, the current one included", 1)
    global_tokens: int = option(0, "window attention: first tokens that stay in view", 0)
    stride: int = option(0, "sparse attention: size of a block", 1)
    qk_norm: bool = option(True, "normalise queries and keys")
    tied: bool = option(False, "use the embedding matrix as the output head")
    rope_base: float = option(10_000.0, "longest wavelength of the positions, over 2 pi", 1)
    norm_eps: float = option(1e-6, "RMSNorm's epsilon", 1e-12, 1)
    vocab: int = 256  # set by the tokenizer

    def __post_init__(self) -> None:
        if not self.key_dim and self.width % self.heads:
            raise HeedError(
                f"--model.width {self.width} is not a multiple of --model.heads {self.heads}; "
                "change one, or set --model.key_dim"
            )
        key_dim = self.key_dim or self.width // self.heads
        derived = {
            "kv_heads": self.heads,
            "key_dim": key_dim,
            "value_dim": key_dim,
            "feed_forward": 2 * self.width if self.width < 256 else 32 * round(self.width / 12),
            "window": max(1, min(256, self.context // 4)) if self.attention == "window" else 0,
            "stride": round(self.context**0.5) if self.attention == "sparse" else 0,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, getattr(self, name) or value)
        if self.heads % self.kv_heads:
            raise HeedError(f"--model.kv_heads must divide --model.heads, which is {self.heads}")
        if self.positions == "rope" and key_dim % 2:
            raise HeedError(f"RoPE turns pairs: --model.key_dim must be even, not {key_dim}")
        for name, kind in VARIANT_SETTINGS.items():
            if getattr(self, name) and self.attention != kind:
                raise HeedError(f"--model.{name} needs --model.attention {kind}")


VARIANT_SETTINGS = {"window": "window", "global_tokens": "window", "stride": "sparse"}


@dataclass(frozen=True)
class Reading:
    """How sources become text."""

    column: str | None = option(None, 'the field of a table that holds the text (default: "text")')
    encoding: str = option("utf-8", "the encoding of the files")
    subset: str | None = option(None, "the configuration of a Hugging Face data set")
    split: str = option("train", "the split of a Hugging Face data set")
    max_bytes: int | None = option(None, "stop reading after this much text", 1)


@dataclass(frozen=True)
class Machine:
    """Where and how the arithmetic runs."""

    device: str = option("auto", "cpu, cuda, cuda:N or mps (default: the best at hand)")
    precision: Precision = option("auto", "the precision of matrix products")
    compile: bool | None = option(None, "use torch.compile (default: where it pays)")


@dataclass(frozen=True)
class Settings(Machine, Reading):
    """A training run. The plan fills in whatever the user leaves out."""

    sources: tuple[str, ...] = option((), "files, folders, globs or hf:NAME (default: a demo text)")
    val: str | None = option(None, "held-out text (default: blocks cut from the sources)")
    tokenizer: str = option("bpe", "bpe (trained on the text), bytes, or a tiktoken encoding")
    vocab: int = option(0, "tokens in a bpe vocabulary", 257, 2**20)
    data_dir: str | None = option(None, "where prepared tokens are kept")
    init: str | None = option(None, "start from the weights of a run or of hf:NAME")
    steps: int = option(0, "optimizer steps", 1)
    minutes: float | None = option(None, "time for the whole command, instead of --steps", 0.01)
    seed: int = option(0, "fixes the first weights and the order of batches", 0, MAX_SEED)
    batch: int = option(0, "sequences in an optimizer step, over all devices", 1)
    micro_batch: int = option(0, "most sequences on a device at once (default: what fits)", 1)
    lr: float = option(
        0.03, "Muon's rate, near 0.03 (not Adam's 6e-4); others scale with it", 1e-12
    )
    weight_decay: float = option(0.0, "Muon's weight decay; AdamW's scales with it", 0)
    eval_every: int = option(0, "steps between validations", 1)
    val_tokens: int = option(0, "most held-out tokens scored at a validation", 1)
    save_every: int = option(0, "steps between saves, beside those at validations", 1)
    devices: int = option(1, "devices on each node", 1)
    nodes: int = option(1, "nodes, under torchrun or SLURM", 1)
    wandb: bool = option(False, "also log to Weights & Biases")
    model: ModelConfig = field(default_factory=ModelConfig)

    @property
    def ranks(self) -> int:
        """Devices over all nodes."""
        return self.devices * self.nodes

    @classmethod
    def of(cls, choices: Choices) -> "Settings":
        shape = {k.removeprefix("model."): v for k, v in choices.items() if k.startswith("model.")}
        rest = {k: v for k, v in choices.items() if not k.startswith("model.")}
        return cls(**rest, model=ModelConfig(**shape))


@dataclass(frozen=True)
class Loading(Machine):
    """Which weights to load, and in what form."""

    step: str = option("best", "a checkpoint of the run: a step number, best or last")
    int8: bool = option(False, "hold the weight matrices as 8-bit integers")


@dataclass(frozen=True)
class Sampling:
    """One request to generate."""

    tokens: int = option(200, "most tokens to generate", 0)
    temperature: float = option(0.8, "0 is greedy; higher is more varied", 0)
    top_k: int | None = option(None, "keep the k likeliest tokens", 1)
    top_p: float = option(1.0, "keep the likeliest tokens that add up to p", 0, 1)
    min_p: float = option(0.0, "drop tokens less than this share as likely as the best", 0, 1)
    seed: int | None = option(None, "makes the text repeatable", 0, MAX_SEED)
    samples: int = option(1, "continuations of each prompt", 1, 100_000)
    stop: tuple[str, ...] = option((), "end before this text; may be given several times")
    ignore_end: bool = option(False, "go on past end of text")
    cache: bool = option(True, "keep keys and values; --no-cache recomputes them at every step")
    verify: bool = option(False, "compare cached with recomputed logits at every step")

    def __post_init__(self) -> None:
        if self.verify and not self.cache:
            raise HeedError("--verify checks the cache, so it cannot go with --no-cache")
        if "" in self.stop:
            raise HeedError("--stop needs some text")
