"""What every command shares. Here: this process, its cores, and its rank among others."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def no_collection() -> Iterator[None]:
    """Pause the garbage collector."""
    restore = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        restore()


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
