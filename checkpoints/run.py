"""The run folder: all that a training run leaves behind. docs/runs.md describes the format."""

import dataclasses
import hashlib
import json
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from checkpoints.migrate import upgrade_optimizer
from common.files import damage_named, replacing, write
from common.messages import HeedError, listing
from configs.settings import Settings, settings_from
from configs.stored import Record, read_metrics, read_record, stored_choices, write_record
from data.corpus import Corpus, kept
from data.tokenizer import Tokenizer, read_tokenizer
from model.config import ModelConfig
from model.gpt import GPT, evaluating


@dataclasses.dataclass
class Run:
    folder: Path
    network: type[GPT] | None = None

    @property
    def record(self) -> Record:
        return read_record(self.folder)

    def settings(self) -> Settings:
        if "corpus" not in (record := self.record):
            raise HeedError(f"{self.folder} has not started to train yet")
        with damage_named(self.folder / "config.yaml", KeyError, TypeError):
            vocab = {"model.vocab": record["settings"]["model"]["vocab"]}
            return settings_from(stored_choices(record) | vocab)

    def metrics(self) -> list[dict]:
        return read_metrics(self.folder)

    def corpus(self) -> Corpus | None:
        record = self.record
        return kept(record["settings"].get("data_dir"), record.get("tokens", ""))

    def counts(self) -> Tensor:
        """How often each token occurs in the training text."""
        return read_tensors(self.folder / "text.safetensors")["counts"]

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "vocabulary.json"
        tokenizer = read_tokenizer(path)
        found = digest(path.read_bytes())
        if found != self.record.get("vocabulary", found) or tokenizer.size != len(self.counts()):
            raise HeedError(f"{path} is not this run's vocabulary; restore it from a copy")
        return tokenizer

    def begin(self, settings: Settings, corpus: Corpus, step: int, record: Record) -> None:
        """Get ready to train from `step`. config.yaml goes last, and marks the run as planned."""
        vocabulary = corpus.tokenizer.serialise()
        counts = torch.from_numpy(corpus.counts)
        write(self.folder / "vocabulary.json", vocabulary)
        write(self.folder / "text.safetensors", safetensors.torch.save({"counts": counts}))
        # What was logged after `step` is about to happen again.
        earlier = [line for line in self.metrics() if line["step"] <= step] if step else []
        write(self.folder / "metrics.jsonl", b"".join(map(json_line, earlier)))
        record["held_out_tokens"] = len(corpus.val) - 1
        record["vocabulary"] = digest(vocabulary)
        record["settings"] = dataclasses.asdict(settings)
        write_record(self.folder, record)

    def log(self, line: dict) -> None:
        with (self.folder / "metrics.jsonl").open("ab") as file:
            file.write(json_line(line))

    def checkpoints(self) -> dict[str, dict]:
        """What each weights file says of itself: its step, and bits per byte if it was scored."""
        paths = sorted(self.folder.glob("weights/*.safetensors"))
        return {path.stem: read_metadata(path) for path in paths}

    def weights_path(self, name: str) -> Path:
        return self.folder / "weights" / f"{name}.safetensors"

    def find(self, step: str) -> Path:
        """The weights file for `best`, `last` or a step number."""
        if step in ("best", "last"):
            for path in map(self.weights_path, (step, "last", "best")):
                if path.exists():
                    return path
        names = {metadata["step"]: name for name, metadata in self.checkpoints().items()}
        if not names:
            raise HeedError(f"{self.folder} has no weights yet; wait for its first save")
        if not step.isdecimal() or int(step) not in names:
            steps = ", ".join(map(str, sorted(names)))
            raise HeedError(f"{self.folder} has no step {step}; --step takes best, last, {steps}")
        return self.weights_path(names[int(step)])

    def save_weights(self, names: list[str], model: GPT, **metadata: Any) -> None:
        tensors = {name: x.detach().cpu().contiguous() for name, x in weights(model).items()}
        tensors["probe"] = probe(model)
        (self.folder / "weights").mkdir(exist_ok=True)
        content = safetensors.torch.save(tensors, {"heed": json.dumps(metadata)})
        for name in names:
            write(self.weights_path(name), content)

    def save_state(self, state: dict) -> None:
        with replacing(self.folder / "state.pt") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch hides a full disk behind its own error
                raise error.__context__ or error from None

    def load_state(self) -> dict:
        """What a resume starts from. Empty if the run was stopped before its first save."""
        path = self.folder / "state.pt"
        if not path.exists():
            if any(metadata["step"] > 1 for metadata in self.checkpoints().values()):
                raise HeedError(
                    f"cannot resume {self.folder}: its state.pt is gone; to train its weights "
                    f"further, start a new run with --init {self.folder}"
                )
            return {}
        with damage_named(path, UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
            state = torch.load(path, map_location="cpu", weights_only=True)
        upgrade_optimizer(state["optimizer"], self.record)
        return state


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def json_line(content: object) -> bytes:
    return json.dumps(content).encode() + b"\n"


def read_tensors(path: Path) -> dict[str, Tensor]:
    with damage_named(path, SafetensorError):
        # A copy is aligned for fast kernels, and lets a trainer replace the file.
        return {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}


def read_metadata(path: Path) -> dict:
    with damage_named(path, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["heed"])


def weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers; a shared one, such as a tied head, under its first name only."""
    first: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(tensor, name)
    return {name: tensor for tensor, name in first.items()}


def network_class(network: Any) -> type[GPT]:
    if network and not (isinstance(network, type) and issubclass(network, GPT)):
        raise HeedError("network= takes a subclass of heed.GPT: the class itself")
    return network or GPT


def skeleton(config: ModelConfig, network: type[GPT] | None = None) -> GPT:
    """A model whose parameters have shapes but no memory. Its buffers are real."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        return network_class(network)(config)


def assemble(
    config: ModelConfig, tensors: dict[str, Tensor], origin: object, network: Any = None
) -> GPT:
    """A model in fp32 around the given weights."""
    model = skeleton(config, network)
    places = model.state_dict(keep_vars=True)
    wanted = weights(model)
    wrong = sorted(tensors.keys() - places.keys())
    wrong += [
        name for name in wanted if name not in tensors or tensors[name].shape != wanted[name].shape
    ]
    if wrong:
        raise HeedError(
            f"{origin} does not fit the model at {listing(wrong, 3)}; "
            "its settings or the model's code have been edited"
        )
    loaded = {place: tensors[name].to(place.dtype) for name, place in wanted.items()}
    loaded |= {weight: nn.Parameter(loaded[weight]) for weight in model.parameters()}
    # By every name, so that shared weights stay shared.
    model.load_state_dict({name: loaded[place] for name, place in places.items()}, assign=True)
    return model.eval()


def probe(model: GPT) -> Tensor:
    """A few logits for a fixed input: a fingerprint of what the code does with the weights."""
    positions = torch.arange(min(model.config.context, 256), device=model.device)
    matmul = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    with evaluating(model):
        logits = model(positions[None] * 37 % model.config.vocab)[0, :, :128].float().cpu()
    torch.set_float32_matmul_precision(matmul)
    return torch.cat([logits[:32], logits[32::16]])
