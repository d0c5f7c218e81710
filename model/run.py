"""The run folder: all that a training run leaves behind. docs/runs.md describes the format."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from configs.messages import HeedError, first_line, listing
from configs.settings import ModelConfig, Settings
from configs.stored import read_record, record_text, stored_choices
from data.corpus import Corpus
from data.files import replacing, write
from data.tokenizer import Tokenizer, read_tokenizer
from model.gpt import GPT

HELD_OUT_SAMPLE = 512  # tokens kept in the run, for inspection


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def settings(self) -> Settings:
        record = read_record(self.folder)
        if "corpus" not in record:
            raise HeedError(f"{self.folder} has not started to train yet")
        with damage_named(self.folder / "config.yaml"):
            vocab = int(record["settings"]["model"]["vocab"])
            return Settings.of(stored_choices(record["settings"]) | {"model.vocab": vocab})

    def begin(self, settings: Settings, corpus: Corpus, hardware: str, step: int) -> None:
        """Get ready to train from `step`. config.yaml goes last, and marks the run as planned."""
        write(self.folder / "vocabulary.json", corpus.tokenizer.serialise())
        held_out = torch.tensor(corpus.val[: HELD_OUT_SAMPLE + 1].tolist())
        text = {"counts": torch.from_numpy(corpus.counts), "held_out": held_out}
        write(self.folder / "text.safetensors", safetensors.torch.save(text))
        # What was logged after `step` is about to happen again.
        metrics = self.folder / "metrics.jsonl"
        kept = [line for line in self.metrics() if line["step"] <= step] if step else []
        write(metrics, "".join(json.dumps(line) + "\n" for line in kept).encode())
        facts = {"corpus": corpus.text, "tokens": corpus.folder.name, "hardware": hardware}
        write(self.folder / "config.yaml", record_text(settings, **facts))

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder / "vocabulary.json")

    def checkpoints(self) -> dict[str, dict[str, Any]]:
        """What each weights file says of itself: its step, and bits per byte if it was scored."""
        paths = (self.folder / "weights").glob("*.safetensors")
        return {path.stem: read_facts(path) for path in sorted(paths)}

    def weights_path(self, name: str) -> Path:
        return self.folder / "weights" / f"{name}.safetensors"

    def find(self, step: str) -> Path:
        """The weights file for `best`, `last` or a step number."""
        for name in {"best": ["best", "last"], "last": ["last"]}.get(step, []):
            if self.weights_path(name).exists():
                return self.weights_path(name)
        names = {facts["step"]: name for name, facts in self.checkpoints().items()}
        if not names:
            raise HeedError(f"{self.folder} has no weights yet; wait for its first save")
        if not re.fullmatch("[0-9]+", step) or int(step) not in names:
            steps = listing([str(number) for number in sorted(names)], 30)
            raise HeedError(f"{self.folder} has no step {step}; --step takes best, last, {steps}")
        return self.weights_path(names[int(step)])

    def save_weights(self, names: list[str], model: GPT, **facts: Any) -> None:
        tensors = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
        content = safetensors.torch.save(
            tensors | {"probe": probe(model)}, {"heed": json.dumps(facts)}
        )
        for name in names:
            self.weights_path(name).parent.mkdir(exist_ok=True)
            write(self.weights_path(name), content)

    def load_weights(self, step: str) -> tuple[GPT, bool]:
        """The model, and whether today's code still computes the logits that it had when saved."""
        config, path = self.settings().model, self.find(step)
        tensors = read_tensors(path)
        with damage_named(path):
            stored = tensors.pop("probe")
        model = assemble(config, tensors, path)
        tolerance = 1e-3 * max(1.0, stored.abs().max().item())
        return model, torch.allclose(probe(model), stored, rtol=0, atol=tolerance, equal_nan=True)

    def save_state(self, state: dict[str, Any]) -> None:
        with replacing(self.folder / "state.pt") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch hides a full disk behind its own error
                raise error.__context__ or error from None

    def load_state(self) -> dict[str, Any] | None:
        path = self.folder / "state.pt"
        if not path.exists():
            return None
        with damage_named(path):
            return torch.load(path, map_location="cpu", weights_only=True)

    def load_text(self) -> tuple[Tensor, Tensor]:
        """How often training saw each token, and a short sample of held-out tokens."""
        tensors = read_tensors(self.folder / "text.safetensors")
        return tensors["counts"], tensors["held_out"]

    def log(self, line: dict[str, Any]) -> None:
        path = self.folder / "metrics.jsonl"
        try:
            with path.open("ab") as file:
                file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            raise HeedError(f"cannot write {path}: {error.strerror}") from None

    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        with damage_named(path):
            *whole, _unfinished = path.read_bytes().split(b"\n")
            return [json.loads(line) for line in whole]


@contextmanager
def damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except HeedError as error:
        raise HeedError(f"{path}: {error}") from None
    except Exception as error:  # unpickling alone can raise half a dozen kinds
        reason = (
            first_line(error)[:80] if isinstance(error, SafetensorError | OSError) else "unreadable"
        )
        raise HeedError(f"{path} is damaged ({reason}); restore it from a copy") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    with damage_named(path), safe_open(path, "pt") as file:
        # A copy is aligned for fast kernels, and outlives a trainer that replaces the file.
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def read_facts(path: Path) -> dict[str, Any]:
    with damage_named(path), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["heed"])


def assemble(config: ModelConfig, tensors: dict[str, Tensor], origin: object) -> GPT:
    """A model in fp32 around the given weights."""
    with torch.device("meta"):
        model = GPT(config)
    wanted = {name: weight.shape for name, weight in model.named_parameters()}
    given = {name: tensor.shape for name, tensor in tensors.items()}
    if wrong := sorted({name for name, _ in wanted.items() ^ given.items()}):
        raise HeedError(
            f"{origin} does not fit the model at {listing(wrong, 3)}; "
            "its settings or the model's code have been edited"
        )
    weights = {name: tensor.float() for name, tensor in tensors.items()}
    model.load_state_dict(weights, strict=False, assign=True)  # a tied head is absent
    model.tie()
    return model.eval()


@torch.no_grad()
def probe(model: GPT) -> Tensor:
    """A few logits for a fixed input: a fingerprint of what the code does with the weights."""
    config, training = model.config, model.training
    ids = torch.arange(min(config.context, 32), device=model.device) * 37 % config.vocab
    matmul = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    logits = model.eval()(ids[None])[0, :, :128].float().cpu().contiguous()
    torch.set_float32_matmul_precision(matmul)
    model.train(training)
    return logits
