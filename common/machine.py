"""What is known of the machine and the launcher without asking torch."""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Hardware:
    kind: str = "cpu"  # or cuda, or mps
    name: str = "CPU"
    cores: int = 2
    memory: float = math.inf
    bf16: bool = False  # natively: emulated, it is many times slower than fp32
    compiler: bool = False
    peak: float | None = None  # a GPU's dense 16-bit FLOP/s
    vector_bits: int = 512  # of a CPU


def precision(wanted: str, hardware: Hardware) -> str:
    """The wanted precision if the device computes in it natively, or else the best that it has."""
    native = {"bf16": hardware.bf16, "fp16": hardware.kind != "cpu", "fp32": True}
    if native.get(wanted):
        return wanted
    return "bf16" if hardware.bf16 else "fp16" if hardware.kind == "cuda" else "fp32"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Launcher(NamedTuple):
    name: str
    devices: int  # on each node
    nodes: int
    rank: int


def launcher() -> Launcher | None:
    """The program that has already started every rank, if there is one."""
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        return Launcher("torchrun", devices, int(env["WORLD_SIZE"]) // devices, int(env["RANK"]))
    # Not SLURM_NTASKS: sbatch sets that too, and starts only one process.
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        return Launcher("srun", tasks // nodes, nodes, int(env["SLURM_PROCID"]))
    return None


def is_leader() -> bool:
    """Is this rank 0, or the only process? Without a launcher, Lightning starts the others."""
    launched = launcher()
    return launched.rank == 0 if launched else os.environ.get("LOCAL_RANK", "0") == "0"
