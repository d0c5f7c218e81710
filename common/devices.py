"""The device at hand: which one to use, and what it can do."""

import functools
import importlib.util
import math
import os
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import torch

from common.machine import Hardware, cores
from common.messages import HeedError, notice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense 16-bit FLOPs of one multiprocessor in one cycle, by compute capability.
DATA_CENTRE_FLOPS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
INSTALL = "see https://pytorch.org/get-started/locally"


def pick_device(name: str, small: bool = False) -> torch.device:
    """An Apple GPU starts each kernel slowly, so `auto` leaves a `small` model on the CPU."""
    kind, colon, index = name.partition(":")
    fault = cuda_fault() if kind in ("auto", "cuda") else None
    if fault and kind == "cuda":
        raise HeedError(f"--device {name} is not available: {fault}")
    present = {
        "cuda": not fault and torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and not (small and name == "auto"),
        "cpu": True,
    }
    usable = [kind for kind, found in present.items() if found]
    if name == "auto":
        if fault:
            notice_once(f"using the CPU: {fault}")
        return torch.device(usable[0])
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (colon and not (index.isdecimal() and int(index) < count)):
        raise HeedError(f"--device {name} is not available; this machine has {', '.join(usable)}")
    return torch.device(kind, int(index)) if colon and kind == "cuda" else torch.device(kind)


notice_once = functools.cache(notice)


def cuda_fault() -> str | None:
    """Why torch cannot use the NVIDIA card that is here, with the remedy."""
    with warnings.catch_warnings(action="ignore"):  # torch says it in many lines
        if torch.cuda.is_available():
            major, minor = torch.cuda.get_device_capability()
            built = [arch for arch in torch.cuda.get_arch_list() if arch.startswith("sm_")]
            if built and 10 * major + minor < min(int(arch[3:].rstrip("af")) for arch in built):
                card = torch.cuda.get_device_name()
                return f"this torch has no kernels for the {card}; install its CUDA 12.6 build"
            return None
    if not has_nvidia_card():
        return None
    if not torch.version.cuda:
        return f"there is an NVIDIA card, but this torch has no CUDA; {INSTALL} for one that has"
    return f"the NVIDIA driver cannot run CUDA {torch.version.cuda}; update it, or {INSTALL}"


def has_nvidia_card() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return False
    if sys.platform == "win32":
        return bool(shutil.which("nvidia-smi"))
    return any(Path("/dev").glob("nvidia[0-9]*"))


def native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if hasattr(torch.cpu, "get_capabilities"):  # older releases lack it
        return any(torch.cpu.get_capabilities().get(key) for key in ("avx512_bf16", "amx_bf16"))
    return torch.cpu._is_avx512_bf16_supported()


def peak_flops(card: Any) -> float:
    """From a card's properties, with sums kept in fp32, which a GeForce does at half rate."""
    usual = 512 if "GeForce" in card.name else 1024
    per_cycle = DATA_CENTRE_FLOPS.get((card.major, card.minor), usual) if card.major >= 7 else 256
    kilohertz = getattr(card, "clock_rate", 0) or 1.7e6
    return card.multi_processor_count * per_cycle * kilohertz * 1e3


def describe(device: torch.device) -> Hardware:
    bf16, compiler = native_bf16(device), has_compiler(device)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        count, peak = card.multi_processor_count, peak_flops(card)
        return Hardware("cuda", card.name, count, card.total_memory, bf16, compiler, peak)
    if device.type == "mps":  # torch tells nothing of its size, so this is the smallest, an M1's
        return Hardware("mps", "Apple GPU", memory=torch.mps.recommended_max_memory(), peak=2.6e12)
    known = hasattr(os, "sysconf")  # not on Windows
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else math.inf
    bits = 512 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 256
    return Hardware("cpu", f"{cores()}-core CPU", cores(), memory, bf16, compiler, None, bits)


def has_compiler(device: torch.device) -> bool:
    """Looks for what torch would use: asking torch would import its whole compiler."""
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if device.type == "cpu":
        usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        return headers and bool(shutil.which(os.environ.get("CXX", usual)))
    triton = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    c = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    return headers and triton and bool(c and importlib.util.find_spec("triton"))
