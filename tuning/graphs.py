"""The training loss as one graph: compiled where that pays, or else captured for a GPU."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common.messages import first_line, notice
from configs.settings import Settings
from model.gpt import GPT
from model.kernels import kernel_for
from tuning import enabled

LAUNCH_BOUND = 2**24  # tokens x width in a step; below it a GPU waits for the host's launches
WORTH_CAPTURING = 100  # steps

Loss = Callable[..., Tensor]  # model, inputs, targets[, attend]


def accelerated(loss: Loss, settings: Settings, plain: bool) -> Loss:
    if settings.compile:
        return Compiled(loss)
    model = settings.model
    small = settings.batch * model.context * model.width <= LAUNCH_BOUND
    # A replay overwrites the gradients of the last, and runs no Python: no hook, no reseeding.
    replayable = plain and settings.accumulation == settings.ranks == 1 and not model.dropout
    if enabled() and small and replayable and settings.steps >= WORTH_CAPTURING:
        return Captured(loss)
    return loss


class Compiled:
    """The loss is inside the graph, so the logits never reach memory in fp32."""

    def __init__(self, loss: Loss) -> None:
        self.plain, self.loss = loss, torch.compile(loss, dynamic=False)

    def __call__(self, model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
        from torch._dynamo.exc import TorchDynamoException
        from torch._functorch import config

        # Choosing a kernel reads tensors, which would break the graph.
        attend = kernel_for(model.config, model.config.variant, inputs.size(1), inputs.device)
        # Or the backward pass of linear attention's fp32 sums would run in 16 bits.
        options: dict[str, object] = {"backward_pass_autocast": "off"}
        if hasattr(config, "force_non_lazy_backward_lowering"):  # so that a failure shows here
            options["force_non_lazy_backward_lowering"] = True
        try:
            with config.patch(options):
                return self.loss(model, inputs, targets, attend)
        except TorchDynamoException as error:
            notice(f"compiling failed, so training runs uncompiled: {first_line(error)}")
            self.loss = self.plain
            return self.plain(model, inputs, targets)


class Captured:
    """Forward and backward each replay as one CUDA graph, in place of hundreds of launches."""

    def __init__(self, loss: Loss) -> None:
        self.plain = loss
        self.graphs: dict[torch.Size, Loss] = {}

    def __call__(self, model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
        if not can_capture(inputs):
            return self.plain(model, inputs, targets)
        if inputs.shape not in self.graphs:
            self.graphs[inputs.shape] = self.capture(model, inputs, targets)
        return self.graphs[inputs.shape](inputs, targets)

    def capture(self, model: GPT, inputs: Tensor, targets: Tensor) -> Loss:
        plain, kind = self.plain, inputs.device.type
        # Graphs hold addresses, so the kernel's masks must outlive its cache.
        attend = kernel_for(model.config, model.config.variant, inputs.size(1), inputs.device)

        class Step(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
                with autocast:
                    return plain(self.model, inputs, targets, attend)

        dtype, mixed = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        autocast = torch.autocast(kind, dtype, mixed, cache_enabled=False)
        gc.collect()  # freeing an earlier run's graphs during the capture would spoil it
        try:
            with torch.autocast(kind, enabled=False):  # the backward pass is captured in here too
                samples = inputs.clone(), targets.clone()
                graph: Any = torch.cuda.make_graphed_callables(
                    Step(), samples, allow_unused_input=True
                )
        except RuntimeError as error:
            notice(f"capturing a CUDA graph failed, so training runs without: {first_line(error)}")
            return Step()
        return lambda *batch: graph(*batch).clone()  # the next replay overwrites its output


def can_capture(inputs: Tensor) -> bool:
    return inputs.is_cuda
