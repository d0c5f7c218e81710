"""The run folder: all that a training run leaves behind. docs/runs.md describes the format."""

import hashlib
import json
import re
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from common.files import damage_named, replacing, write
from common.messages import HeedError, listing
from configs.settings import Settings
from configs.stored import read_metrics, read_record, read_settings, write_record
from data.corpus import Corpus, kept_corpus
from data.tokenizer import Tokenizer, read_tokenizer
from model.config import ModelConfig
from model.gpt import GPT, evaluating

ADAM_NAMES = {"mean": "exp_avg", "square": "exp_avg_sq", "count": "step"}  # format 1's, and ours


class Run:
    def __init__(self, folder: Path, network: type[GPT] | None = None) -> None:
        self.folder, self.network = folder, network

    def settings(self) -> Settings:
        return read_settings(self.folder)

    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder)

    def corpus(self) -> Corpus | None:
        return kept_corpus(read_record(self.folder))

    def counts(self) -> Tensor:
        """How often each token occurs in the training text."""
        return read_tensors(self.folder / "text.safetensors")["counts"]

    def pinned_heads(self) -> list[tuple[int, int]]:
        return [(layer, head) for layer, head in read_record(self.folder).get("pinned", [])]

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "vocabulary.json"
        tokenizer, expected = read_tokenizer(path), read_record(self.folder).get("vocabulary")
        # Format 1 has no digest, so only a wrong size shows.
        same = digest(path.read_bytes()) == expected if expected else True
        if not same or tokenizer.size != len(self.counts()):
            raise HeedError(f"{path} is not this run's vocabulary; restore it from a copy")
        return tokenizer

    def begin(self, settings: Settings, corpus: Corpus, step: int, **entries: Any) -> None:
        """Get ready to train from `step`. config.yaml goes last, and marks the run as planned."""
        vocabulary, counts = corpus.tokenizer.serialise(), torch.from_numpy(corpus.counts)
        write(self.folder / "vocabulary.json", vocabulary)
        write(self.folder / "text.safetensors", safetensors.torch.save({"counts": counts}))
        # What was logged after `step` is about to happen again.
        kept = [line for line in self.metrics() if line["step"] <= step] if step else []
        write(self.folder / "metrics.jsonl", b"".join(map(json_line, kept)))
        write_record(
            self.folder, settings, **corpus.record | entries, vocabulary=digest(vocabulary)
        )

    def log(self, line: dict[str, Any]) -> None:
        path = self.folder / "metrics.jsonl"
        try:
            with path.open("ab") as file:
                file.write(json_line(line))
        except OSError as error:
            raise HeedError(f"cannot write {path}: {error.strerror}") from None

    def checkpoints(self) -> dict[str, dict[str, Any]]:
        """What each weights file says of itself: its step, and bits per byte if it was scored."""
        paths = (self.folder / "weights").glob("*.safetensors")
        return {path.stem: read_metadata(path) for path in sorted(paths)}

    def weights_path(self, name: str) -> Path:
        return self.folder / "weights" / f"{name}.safetensors"

    def find(self, step: str) -> Path:
        """The weights file for `best`, `last` or a step number."""
        for name in {"best": ["best", "last"], "last": ["last"]}.get(step, []):
            if self.weights_path(name).exists():
                return self.weights_path(name)
        names = {metadata["step"]: name for name, metadata in self.checkpoints().items()}
        if not names:
            raise HeedError(f"{self.folder} has no weights yet; wait for its first save")
        if not re.fullmatch("[0-9]+", step) or int(step) not in names:
            steps = listing([str(number) for number in sorted(names)], 30)
            raise HeedError(f"{self.folder} has no step {step}; --step takes best, last, {steps}")
        return self.weights_path(names[int(step)])

    def save_weights(self, names: list[str], model: GPT, **metadata: Any) -> None:
        tensors = {name: x.detach().cpu().contiguous() for name, x in weights(model).items()}
        tensors["probe"] = probe(model)
        content = safetensors.torch.save(tensors, {"heed": json.dumps(metadata)})
        for name in names:
            self.weights_path(name).parent.mkdir(exist_ok=True)
            write(self.weights_path(name), content)

    def load_weights(self, step: str) -> tuple[GPT, bool]:
        """The model, and whether today's code still computes the logits that it had when saved."""
        config, path = self.settings().model, self.find(step)
        if (name := read_record(self.folder).get("network")) and not self.network:
            raise HeedError(
                f"{self.folder} was trained with its own network, {name}; "
                f"open it from Python, with network={name}"
            )
        tensors = read_tensors(path)
        with damage_named(path, KeyError):
            stored = tensors.pop("probe")
        model = assemble(config, tensors, path, self.network)
        tolerance = 1e-3 * max(1.0, stored.abs().max().item())
        logits = probe(model)[: len(stored)]  # format 1 has only the first rows
        return model, torch.allclose(logits, stored, rtol=0, atol=tolerance, equal_nan=True)

    def save_state(self, state: dict[str, Any]) -> None:
        with replacing(self.folder / "state.pt") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch hides a full disk behind its own error
                raise error.__context__ or error from None

    def load_state(self) -> dict[str, Any]:
        """What a resume starts from. Empty if the run was stopped before its first save."""
        path = self.folder / "state.pt"
        if not path.exists():
            if any(metadata["step"] for metadata in self.checkpoints().values()):
                raise HeedError(
                    f"cannot resume {self.folder}: its state.pt is gone; to train its weights "
                    f"further, start a new run with --init {self.folder}"
                )
            return {}
        with damage_named(path, UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
            state = torch.load(path, map_location="cpu", weights_only=True)
        optimizer = state["optimizer"]
        if "muon" in optimizer["param_groups"][0] and "rate" in optimizer["param_groups"][0]:
            lr = self.settings().lr  # format 1, which has other names for the same numbers
            for group in optimizer["param_groups"]:
                group |= {"initial_lr": lr * group.pop("rate"), "weight_decay": group.pop("decay")}
            for index, values in optimizer["state"].items():
                optimizer["state"][index] = {ADAM_NAMES.get(k, k): v for k, v in values.items()}
        return state


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def json_line(content: object) -> bytes:
    return json.dumps(content).encode() + b"\n"


def read_tensors(path: Path) -> dict[str, Tensor]:
    with damage_named(path, SafetensorError), safe_open(path, "pt") as file:
        # A copy is aligned for fast kernels, and outlives a trainer that replaces the file.
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def read_metadata(path: Path) -> dict[str, Any]:
    with damage_named(path, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["heed"])


def weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers; a shared one, such as a tied head, under its first name only."""
    first: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(tensor, name)
    return {name: tensor for tensor, name in first.items()}


def network_class(network: object) -> type[GPT]:
    if network is None:
        return GPT
    if not (isinstance(network, type) and issubclass(network, GPT)):
        raise HeedError("network= takes a subclass of heed.GPT: the class itself")
    return network


def skeleton(config: ModelConfig, network: type[GPT] | None = None) -> GPT:
    """A model whose parameters have shapes but no memory. Its buffers are real."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        return network_class(network)(config)


def assemble(
    config: ModelConfig,
    tensors: dict[str, Tensor],
    origin: object,
    network: type[GPT] | None = None,
) -> GPT:
    """A model in fp32 around the given weights."""
    model = skeleton(config, network)
    wanted = weights(model)
    shapes = [{name: x.shape for name, x in each.items()}.items() for each in (wanted, tensors)]
    if wrong := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise HeedError(
            f"{origin} does not fit the model at {listing(wrong, 3)}; "
            "its settings or the model's code have been edited"
        )
    loaded = {place: tensors[name].to(place.dtype) for name, place in wanted.items()}
    loaded |= {weight: nn.Parameter(loaded[weight]) for weight in model.parameters()}
    places = model.state_dict(keep_vars=True)  # by every name, so that shared weights stay shared
    model.load_state_dict({name: loaded[place] for name, place in places.items()}, assign=True)
    return model.eval()


def probe(model: GPT) -> Tensor:
    """A few logits for a fixed input: a fingerprint of what the code does with the weights."""
    ids = (
        torch.arange(min(model.config.context, 256), device=model.device) * 37 % model.config.vocab
    )
    matmul = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    with evaluating(model):
        logits = model(ids[None])[0, :, :128].float().cpu()
    torch.set_float32_matmul_precision(matmul)
    return torch.cat([logits[:32], logits[32::16]])
