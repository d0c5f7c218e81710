"""A model from its weights: those of a run, a Hugging Face folder or hf:NAME."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from checkpoints.huggingface import import_model
from checkpoints.run import Run, read_metadata, read_tensors
from common.files import is_hub, is_run
from common.messages import HeedError, listing, notice, notice_once
from data.tokenizer import Tokenizer
from model.config import ModelConfig
from model.gpt import GPT, evaluating

SAME_LOGITS = 1e-3  # the share by which a probe may differ from one device to another


@dataclass
class Checkpoint:
    model: GPT  # in fp32, on the CPU
    tokenizer: Tokenizer
    name: str = ""
    run: Run | None = None
    step: int | None = None
    unchanged: bool = True  # today's code computes the logits that it had when it was saved
    lines: bool = False  # it has learned items, each alone


def open_model(
    name: str, step: str = "best", network: type[GPT] | None = None, context: int | None = None
) -> Checkpoint:
    """`context` replaces the model's own. No weight depends on it."""
    folder = Path(name).expanduser()
    trained = 0
    if is_run(folder):
        opened = open_run(Run(folder, network), step)
        trained = Run(folder).record.context  # a fine-tune keeps that of its base model
        if not opened.unchanged:
            notice(f"the model's code has changed since {name} was saved: its logits differ now")
    elif not is_hub(name) and not (folder / "config.json").is_file():
        raise HeedError(f"{name} is not a run folder, a Hugging Face model folder or hf:NAME")
    elif step != "best":
        raise HeedError(f"--step applies to runs, and {name} is a Hugging Face model")
    else:
        config, tensors, tokenizer = import_model(name if is_hub(name) else str(folder))
        opened = Checkpoint(assemble(config, tensors, name), tokenizer, name)
    trained = max(trained, opened.model.config.context)
    if context and context > trained:
        notice_once(f"--context {context:,} is past the {trained:,} tokens that {name} trained on")
    config = replace(opened.model.config, context=context or trained)
    if network or config != opened.model.config:
        opened.model = assemble(config, weights(opened.model), name, network)
    return opened


def open_run(run: Run, step: str) -> Checkpoint:
    record = run.record
    name = str(run.folder)
    if (own := record.network) and not run.network:
        raise HeedError(f"{name} has its own network, {own}; open it in Python with network={own}")
    if record.note:
        notice_once(f"{name}: {record.note}")
    path = run.find(step)
    tensors = read_tensors(path)
    stored = tensors.pop("probe", torch.zeros(1))
    model = assemble(run.settings().model, tensors, path, run.network)
    tolerance = SAME_LOGITS * max(1.0, stored.abs().max().item())
    unchanged = torch.allclose(probe(model)[: len(stored)], stored, 0, tolerance, equal_nan=True)
    saved_at = read_metadata(path)["step"]
    return Checkpoint(model, run.tokenizer(), name, run, saved_at, unchanged, record.settings.lines)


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
