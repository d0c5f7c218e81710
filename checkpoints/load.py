"""Opening a model by its name: a run, a Hugging Face folder or hf:NAME."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from checkpoints.huggingface import import_model
from checkpoints.run import Run, assemble, probe, read_metadata, read_tensors, weights
from common.files import is_hub, is_run
from common.messages import HeedError, notice, notice_once
from data.tokenizer import Tokenizer
from model.gpt import GPT


@dataclass
class Checkpoint:
    model: GPT  # in fp32, on the CPU
    tokenizer: Tokenizer
    name: str = ""
    run: Run | None = None
    step: int | None = None
    unchanged: bool = True  # today's code computes the logits that it had when it was saved


def open_model(
    name: str, step: str = "best", network: type[GPT] | None = None, context: int | None = None
) -> Checkpoint:
    """`context` replaces the model's own. No weight depends on it."""
    folder = Path(name).expanduser()
    trained = 0
    if is_run(folder):
        opened = open_run(Run(folder, network), name, step)
        trained = Run(folder).record.get("context", 0)  # a fine-tune keeps that of its base model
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


def open_run(run: Run, name: str, step: str) -> Checkpoint:
    config = run.settings().model
    path = run.find(step)
    record = run.record
    if (own := record.get("network")) and not run.network:
        raise HeedError(f"{name} has its own network, {own}; open it in Python with network={own}")
    if "note" in record:
        notice_once(f"{name}: {record['note']}")
    tensors = read_tensors(path)
    stored = tensors.pop("probe", torch.zeros(1))
    model = assemble(config, tensors, path, run.network)
    tolerance = 1e-3 * max(1.0, stored.abs().max().item())
    unchanged = torch.allclose(probe(model)[: len(stored)], stored, 0, tolerance, equal_nan=True)
    if not unchanged:
        notice(f"the model's code has changed since {name} was saved: its logits differ now")
    return Checkpoint(model, run.tokenizer(), name, run, read_metadata(path)["step"], unchanged)
