"""Real processes: kills, signals, ranks and W&B's client."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import heed
from checkpoints.run import Run
from tests.support import ROOT, TINY, finish, flags, logged, same_weights, start

pytestmark = pytest.mark.slow
LOOPBACK = os.environ | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and POSIX signals")


def wait_for_step(process, run, step):
    while not (run / "state.pt").exists() or Run(run).load_state().step < step:
        assert process.poll() is None, finish(process).stderr
        time.sleep(0.02)


def test_a_killed_run_resumes_from_anywhere_to_the_same_bits(book, tmp_path):
    settings, run = TINY | {"steps": 80, "save_every": 1}, tmp_path / "killed"
    process = start("train", book.name, "--out", run, *flags(settings), cwd=book.parent)
    while not (run / "config.yaml").exists() and process.poll() is None:
        time.sleep(0.02)
    process.kill()  # before its first save
    finish(process)
    for step in (5, 25):
        process = start("train", "--resume", "--out", run, cwd=tmp_path)
        wait_for_step(process, run, step)
        assert heed.load(run, step="last").generate("A", tokens=2, ignore_end=True)  # as it trains
        time.sleep(random.Random(step).random() / 20)
        process.kill()
        finish(process)
    heed.train(out=run, resume=True)
    heed.train(book, out=tmp_path / "whole", **settings)
    assert same_weights(run, tmp_path / "whole")
    assert logged(run, "loss") == logged(tmp_path / "whole", "loss")


@linux
def test_two_ranks_match_one_stop_together_and_resume_as_one(book, tmp_path):
    """As under sbatch with no srun, which sets SLURM's variables but starts no ranks."""
    settings, run = TINY | {"steps": 150, "eval_every": 10}, tmp_path / "runs" / "book"
    heed.train(book, out=tmp_path / "one", **settings)
    sbatch = LOOPBACK | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_PROCID": "0"}
    process = start("train", book, "--devices", 2, *flags(settings), env=sbatch, cwd=tmp_path)
    wait_for_step(process, run, 20)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_bytes().split()
    os.kill(int(children[0]), signal.SIGTERM)  # to rank 1 alone
    result = finish(process)
    assert result.returncode == 143 and result.stderr.count("plan:") == 1, result.stderr
    assert list(run.parent.iterdir()) == [run]
    heed.train(out=run, resume=True, devices=1)
    scores = [logged(folder, "val_loss")[10] for folder in (tmp_path / "one", run)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)  # the ranks shared the validation
    one, two = logged(tmp_path / "one", "loss"), logged(run, "loss")
    assert two[20] == pytest.approx(one[20], abs=1e-4) and two[150] == pytest.approx(
        one[150], abs=0.03
    )


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_srun_tasks_finish_a_run(book, tmp_path, port):
    env = LOOPBACK | {"MASTER_PORT": str(port), "SLURM_NODEID": "0", "SLURM_JOB_NAME": "heed"}
    env |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    tasks = [
        start(
            "train",
            book,
            "--out",
            tmp_path,
            *flags(TINY | {"val_tokens": 256}),
            env=env | {"SLURM_PROCID": n, "SLURM_LOCALID": n},
        )
        for n in "01"
    ]
    first, second = (finish(task) for task in tasks)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), (
        first.stderr + second.stderr
    )
    assert json.loads((tmp_path / "summary.json").read_bytes())["devices"] == 2


def test_two_torchrun_nodes_finish_a_run(book, tmp_path, port):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    train = [
        ROOT / "train.py",
        book,
        "--out",
        tmp_path / "run",
        "--nodes",
        "2",
        "--resume",
        *flags(TINY),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": LOOPBACK}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={rank}", *train], **pipes) for rank in (0, 1)
    ]
    first, second = (finish(node) for node in nodes)
    assert first.returncode == second.returncode == 0, first.stdout + second.stdout
    assert "bits per byte" in first.stdout and "bits per byte" not in second.stdout
    assert json.loads((tmp_path / "run" / "summary.json").read_bytes())["devices"] == 2


def test_wandb_offline_keeps_its_id_on_resume(book, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    run = tmp_path / "my-experiment"
    try:
        heed.train(book, out=run, wandb=True, **TINY)
        heed.train(out=run, resume=True, steps=20)
    finally:
        wandb.teardown()
    identity = (run / "wandb-id.txt").read_text("utf-8")
    logs = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert logs and {log.name for log in logs} == {f"run-{identity}.wandb"}
    content = b"".join(log.read_bytes() for log in logs)
    for word in (
        "my-experiment",
        "bits_per_byte",
        "tokens_per_second",
        "heads/induction",
        "sample",
        "kv_heads",
    ):
        assert word.encode() in content


def test_a_diverged_run_shows_as_failed_in_wandb(book, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    try:
        with pytest.raises(heed.HeedError, match="diverged"):
            heed.train(book, out=tmp_path, wandb=True, lr=1e4, **TINY)
    finally:
        wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/logs/debug.log")
    assert "exitcode: 1" in log.read_text("utf-8")


def test_a_name_that_wandb_refuses_gets_one_line_and_leaves_nothing(book, tmp_path):
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_PROJECT": "a/b"}
    result = finish(start("train", book, "--out", tmp_path / "run", "--wandb", env=env))
    assert result.returncode == 1 and "a/b" in result.stderr
    assert result.stderr.count("\n") == 1 and not list(tmp_path.iterdir())


def test_wandb_without_a_login_says_what_to_do(book, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    env |= {"HOME": str(tmp_path), "NETRC": str(tmp_path / "none")}
    with socket.create_server(("127.0.0.1", 0)) as server:  # stands in for W&B's
        env["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.getsockname()[1]}"
        result = finish(start("train", book, "--out", tmp_path / "run", "--wandb", env=env))
    assert result.returncode == 1 and "wandb login" in result.stderr
    assert "Traceback" not in result.stderr
