"""The device at hand: which one to use, and what it can do."""

import ctypes
import importlib.util
import math
import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from configs.messages import HeedError
from configs.plan import Hardware

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The makers' dense 16-bit peaks in TFLOP/s, by the words in a card's name. First match wins.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
PEAKS |= {"L40S": 362, "L4": 121, "T4": 65}


def pick_device(name: str) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, found in present.items() if found]
    kind, colon, index = (usable[0] if name == "auto" else name).partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (colon and not (index.isdecimal() and int(index) < count)):
        raise HeedError(f"--device {name} is not available; this machine has {', '.join(usable)}")
    return torch.device(kind, int(index)) if colon and kind == "cuda" else torch.device(kind)


def count_devices(device: torch.device) -> float:
    """How many ranks a node can hold. On a CPU they are just processes."""
    if device.type == "cuda" and device.index is None:
        return torch.cuda.device_count()
    return math.inf if device.type == "cpu" else 1


def native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Older releases lack get_capabilities.
    if hasattr(torch.cpu, "get_capabilities"):
        found = any(torch.cpu.get_capabilities().get(key) for key in ("avx512_bf16", "amx_bf16"))
    else:
        found = torch.cpu._is_avx512_bf16_supported()
    return device.type == "cpu" and found


def peak_flops(card: str) -> float | None:
    words = set(card.replace("-", " ").split())
    return next((peak * 1e12 for name, peak in PEAKS.items() if words >= set(name.split())), None)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(device: torch.device) -> Hardware:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return Hardware(
            "cuda",
            card.name,
            card.multi_processor_count,
            card.total_memory,
            native_bf16(device),
            compiler=has_compiler(device),
            peak=peak_flops(card.name),
        )
    known = hasattr(os, "sysconf")  # not on Windows
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else math.inf
    name = f"{cores()}-core CPU" if device.type == "cpu" else "Apple GPU"
    return Hardware(device.type, name, cores(), memory, native_bf16(device))


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, and faults them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def has_compiler(device: torch.device) -> bool:
    """Looks for what torch would use: asking torch would import its whole compiler."""
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if device.type == "cpu":
        usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        return headers and bool(shutil.which(os.environ.get("CXX", usual)))
    triton = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    c = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    return headers and triton and bool(c and importlib.util.find_spec("triton"))
