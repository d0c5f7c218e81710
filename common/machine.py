"""What is known of the machine and the launcher without asking torch."""

import math
import os
from typing import NamedTuple


class Hardware(NamedTuple):
    kind: str = "cpu"  # or cuda, or mps
    name: str = "CPU"
    flops: float = 290e9  # in a second: what a CPU sustains, or a GPU's peak in 16 bits
    memory: float = math.inf
    bf16: bool = False  # natively: emulated, it is many times slower than fp32
    compiler: bool = False


def precision(wanted: str, hardware: Hardware) -> str:
    """The wanted precision if the device computes in it natively, or else the best that it has."""
    if wanted == "fp32" or (wanted == "fp16" and hardware.kind != "cpu"):
        return wanted
    if hardware.bf16:
        return "bf16"
    return "fp16" if hardware.kind == "cuda" else "fp32"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Launcher(NamedTuple):
    name: str  # empty if there is none, and Lightning is to start the other ranks
    rank: int
    devices: int = 1  # on each node
    nodes: int = 1


def launcher() -> Launcher:
    """The program that has already started every rank."""
    env = os.environ
    if devices := int(env.get("LOCAL_WORLD_SIZE", 0)):
        return Launcher("torchrun", int(env["RANK"]), devices, int(env["WORLD_SIZE"]) // devices)
    # Not SLURM_NTASKS: sbatch sets that too, and starts only one process.
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        return Launcher("srun", int(env["SLURM_PROCID"]), tasks // nodes, nodes)
    return Launcher("", int(env.get("LOCAL_RANK", 0)))


def is_leader() -> bool:
    return launcher().rank == 0
