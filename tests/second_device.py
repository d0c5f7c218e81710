"""A pretend accelerator: the CPU's arithmetic, under a GPU's rule that devices may not mix.

It knows nothing of autocast, streams, kernels or memory. Registering it cannot be undone, so only
a process of its own imports this file.
"""

import contextlib
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from common.devices import H100
from export import matches
from heed import GPT, ModelConfig

_setup_privateuseone_for_python_backend("card")
CARD, aten = torch.device("card", 0), torch.ops.aten
COPIES = {aten.copy_.default, aten._has_compatible_shallow_copy_type.default}
TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
# The host has to know their results, or the size of them.
READS = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
waits = []  # the operations at which the host would have waited for a real card
uploads = []  # those that copy from the CPU to the card


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=CARD, **layout
        )
        tensor.host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("numpy cannot read a tensor on the card")

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"OnCard({self.host})"

    def __reduce_ex__(self, protocol):
        return self.host.detach().__reduce_ex__(protocol)


def on_host(value):
    return value.host if isinstance(value, OnCard) else value


def dispatch(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    reads_card = any(isinstance(x, OnCard) for x in tensors)
    target = kwargs.get("device")
    writes_card = reads_card if target is None else torch.device(target).type == "card"
    if not (reads_card or writes_card):
        return op(*args, **kwargs)
    reads_host = any(x.ndim and not isinstance(x, OnCard) for x in tensors)
    allowed = op in COPIES or (op in TAKE_HOST_INDICES and isinstance(args[0], OnCard))
    if reads_card and reads_host and not allowed:
        raise RuntimeError(f"{op} was given tensors on the card and on the CPU")
    if op in READS or not writes_card or (reads_card and reads_host):
        waits.append(str(op))
    if writes_card and reads_host:
        uploads.append(str(op))
    if target is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    inputs = {id(on_host(x)): x for x in tensors}

    def placed(result):
        if op._schema.is_mutable and id(result) in inputs:
            return inputs[id(result)]
        if not (writes_card and isinstance(result, torch.Tensor)):
            return result
        of_ordinary = op.is_view and not args[0].is_inference()
        with torch.inference_mode(False) if of_ordinary else contextlib.nullcontext():
            return OnCard(result)

    return tree_map(placed, op(*tree_map(on_host, args), **tree_map(on_host, kwargs)))


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def tensor(data, *, device=None, plain=torch.tensor, **options):
    """torch.tensor goes round the dispatcher."""
    return plain(data, **options).to(device)


def move_module(root, convert, recurse=True):
    """So does Module.to. A weight that two layers share must stay one."""
    moved = {None: None}
    for module in root.modules():
        for name, weight in module._parameters.items():
            if weight not in moved:
                with torch.no_grad():
                    new = convert(weight)
                same = new is weight
                moved[weight] = new if same else torch.nn.Parameter(new, weight.requires_grad)
            module._parameters[name] = moved[weight]
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else convert(buffer)
    return root


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


@contextlib.contextmanager
def installed():
    matches(GPT(ModelConfig()))  # so that what transformers imports sees the real torch
    AcceleratorRegistry.register("card", Accelerator)
    torch.card.manual_seed = torch.default_generator.manual_seed
    torch.card.get_amp_supported_dtype = list
    with (
        patch("common.devices.find_gpu", return_value=("card", None)),
        patch("common.devices.describe_gpu", return_value=H100._replace(bf16=False)),
        patch.object(torch, "tensor", tensor),
        patch.object(torch.Tensor, "new_tensor", lambda x, data: tensor(data).to(x)),
        patch.object(torch.nn.Module, "_apply", move_module),
        patch.object(SingleDeviceStrategy, "teardown"),
        torch.autograd.set_multithreading_enabled(False),
        Dispatch(),
    ):
        yield
