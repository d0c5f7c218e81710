"""Opening a model by its name: a run, a Hugging Face folder or hf:NAME."""

from dataclasses import dataclass, replace
from pathlib import Path

from checkpoints.huggingface import import_model
from checkpoints.run import Run, assemble, read_metadata, weights
from common.files import is_hub
from common.messages import HeedError, notice
from configs.stored import is_run
from data.tokenizer import Tokenizer
from model.gpt import GPT


@dataclass(frozen=True)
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
    checkpoint = open_as_stored(name, step, network)
    config = checkpoint.model.config
    if not context or context == config.context:
        return checkpoint
    if context > config.context:
        notice(f"--context {context:,} is past the {config.context:,} tokens it was trained on")
    model = assemble(replace(config, context=context), weights(checkpoint.model), name, network)
    return replace(checkpoint, model=model)


def open_as_stored(name: str, step: str, network: type[GPT] | None) -> Checkpoint:
    folder = Path(name).expanduser()
    if is_run(folder):
        run = Run(folder, network)
        model, unchanged = run.load_weights(step)
        if not unchanged:
            notice(f"the model's code has changed since {name} was saved: its logits differ now")
        number = read_metadata(run.find(step))["step"]
        return Checkpoint(model, run.tokenizer(), name, run, number, unchanged)
    if not is_hub(name) and not (folder / "config.json").is_file():
        raise HeedError(f"{name} is not a run folder, a Hugging Face model folder or hf:NAME")
    if step != "best":
        raise HeedError(f"--step applies to runs, and {name} is a Hugging Face model")
    model, tokenizer = import_model(name if is_hub(name) else str(folder))
    if network:
        model = assemble(model.config, weights(model), name, network)
    return Checkpoint(model, tokenizer, name)
