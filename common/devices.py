"""The device at hand: which one to use, and what it can do. No other file chooses a device."""

import math
import os
import shutil
import sys
import sysconfig
import warnings
from importlib.util import find_spec
from typing import NamedTuple

import torch

from common import cores, launcher
from common.messages import HeedError, notice_once

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense 16-bit FLOPs of one multiprocessor in one cycle, by compute capability.
DATA_CENTRE_FLOPS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
APPLE_M1_FLOPS = 2.6e12  # torch does not tell an Apple GPU's size, so assume the smallest
# FLOP/s that a small model sustains on two cores.
TWO_CORES = {"bf16": 290e9, "AVX512": 160e9, "other": 80e9}
INSTRUCTIONS = torch.backends.cpu.get_cpu_capability()  # such as AVX2
AVX512 = INSTRUCTIONS == "AVX512"
INSTALL = "install the build that fits it, from https://pytorch.org/get-started/locally"


class Hardware(NamedTuple):
    kind: str = "cpu"  # or cuda, or mps
    name: str = "CPU"
    flops: float = 290e9  # in a second: what a CPU sustains, or a GPU's peak in 16 bits
    memory: float = math.inf
    bf16: bool = False  # natively: emulated, it is many times slower than fp32
    compiler: bool = False


H100 = Hardware("cuda", "H100", 989e12, 80e9, bf16=True, compiler=True)


def precision(wanted: str, hardware: Hardware) -> str:
    """The wanted precision if the device computes in it natively, or else the best that it has."""
    if wanted == "fp32" or (wanted == "fp16" and hardware.kind != "cpu"):
        return wanted
    if hardware.bf16:
        return "bf16"
    return "fp16" if hardware.kind == "cuda" else "fp32"


def pick_device(name: str, small: bool = False) -> torch.device:
    """An Apple GPU launches kernels slowly, so `auto` leaves a `small` model on the CPU."""
    kind, _, index = name.partition(":")
    if kind == "cpu":  # without asking the driver, which may be broken
        return torch.device("cpu")
    gpu, fault = find_gpu()
    if name == "auto":
        if fault:
            notice_once(f"using the CPU: {fault}")
        if small and gpu == "mps":
            gpu = None
        return torch.device(gpu or "cpu")
    indices = ["", *map(str, range(torch.cuda.device_count()))]
    if kind != gpu or index not in indices:
        raise HeedError(f"--device {name} is not available: {fault or 'try auto or cpu'}")
    return torch.device(name.rstrip(":"))


def check_cards(device: torch.device, ranks: int) -> None:
    cards = torch.cuda.device_count() if str(device) == "cuda" else 1
    one_each = launcher().name == "srun" and cards == 1  # each task sees only its own
    if ranks > cards and device.type != "cpu" and not one_each:
        raise HeedError(f"each rank needs a GPU of its own; give --devices {cards} or fewer")


def find_gpu() -> tuple[str | None, str | None]:
    """The kind of GPU that torch can use; or why it cannot use the NVIDIA card that is here."""
    if torch.backends.mps.is_available():
        return "mps", None
    with warnings.catch_warnings(action="ignore"):  # torch says the same in many lines
        if torch.cuda.is_available():
            if has_kernels(*torch.cuda.get_device_capability()):
                return "cuda", None
            card = torch.cuda.get_device_name()
            return None, f"this torch has no kernels for the {card}; {INSTALL}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not shutil.which("nvidia-smi"):
        return None, None
    if torch.version.cuda:
        return None, f"the driver cannot run CUDA {torch.version.cuda}; update it, or {INSTALL}"
    return None, f"there is an NVIDIA card, but this torch has no CUDA; {INSTALL}"


def has_kernels(major: int, minor: int) -> bool:
    """A kernel runs on cards of its own generation, from its own revision up."""
    built = [arch.rstrip("af") for arch in torch.cuda.get_arch_list() if arch.startswith("sm_")]
    return not built or any(f"sm_{major}{older}" in built for older in range(minor + 1))


def native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and AVX512 and torch.cpu._is_avx512_bf16_supported()


def describe(device: torch.device) -> Hardware:
    if device.type != "cpu":
        return describe_gpu(device)
    memory = math.inf
    if hasattr(os, "sysconf"):  # not on Windows
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    bf16 = native_bf16(device)
    kind = "bf16" if bf16 else INSTRUCTIONS
    # A small model gains less and less from more cores.
    speed = TWO_CORES.get(kind, TWO_CORES["other"]) * (min(cores(), 16) / 2) ** 0.6
    return Hardware("cpu", f"{cores()}-core CPU", speed, memory, bf16, has_compiler(device))


def describe_gpu(device: torch.device) -> Hardware:
    if device.type == "mps":
        return Hardware("mps", "Apple GPU", APPLE_M1_FLOPS, torch.mps.recommended_max_memory())
    card = torch.cuda.get_device_properties(device)
    usual = 512 if "GeForce" in card.name else 1024  # a GeForce sums in fp32 at half rate
    per_cycle = DATA_CENTRE_FLOPS.get((card.major, card.minor), usual)
    kilohertz = getattr(card, "clock_rate", 0) or 1.7e6
    peak = card.multi_processor_count * per_cycle * kilohertz * 1e3
    bf16 = native_bf16(device)
    return Hardware("cuda", card.name, peak, card.total_memory, bf16, has_compiler(device))


def has_compiler(device: torch.device) -> bool:
    """Looks for what torch would use: asking torch would import its whole compiler."""
    if not os.path.exists(sysconfig.get_path("include") + "/Python.h"):
        return False
    if device.type == "cpu":
        usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        return bool(shutil.which(os.environ.get("CXX", usual)))
    triton = device.type == "cuda" and find_spec("triton")
    return bool(triton and shutil.which(os.environ.get("CC", "gcc")))
