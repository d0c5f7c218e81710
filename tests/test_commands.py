import io
import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import ARABIC, ROOT, TINY, finish, flags, start

pytestmark = pytest.mark.slow


def imported(*arguments):
    """The top-level modules that a command loads."""
    log = finish(start(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}))
    assert log.returncode == 0, log.stderr[-500:]
    return {line.split("|")[-1].strip() for line in log.stderr.splitlines()}


@pytest.mark.parametrize("command", ["train", "sample", "inspect", "eval", "compare", "export"])
def test_help_imports_no_torch(command):
    assert {"argparse", "torch"} & imported(command, "--help") == {"argparse"}


@pytest.mark.parametrize("command", ["sample", "inspect"])
def test_using_a_run_imports_nothing_heavy(command, run):
    heavy = {"torch", "lightning", "datasets", "wandb", "torch._dynamo", "matplotlib"}
    assert heavy & imported(command, run) == {"torch"}


def test_training_in_the_c_locale_prints_only_heeds_own_lines(tmp_path):
    (tmp_path / "كتاب.txt").write_bytes(f"{ARABIC}\n".encode() * 200)
    env = os.environ | {"LC_ALL": "C", "PYTHONPROFILEIMPORTTIME": "1"}
    result = finish(start("train", "كتاب.txt", *flags(TINY), cwd=tmp_path, env=env))
    said = [
        line.split()[0] for line in result.stderr.splitlines() if not line.startswith("import time")
    ]
    assert set(said) == {"100%", "the", "text:", "model:", "plan:", "aids:", "time:", "step"}, said
    assert "cannot fill" in result.stderr and "| wandb\n" not in result.stderr
    assert result.returncode == 0 and "كتاب" in result.stdout.splitlines()[-1]


def test_bad_input_gets_one_line(tmp_path):
    result = finish(start("train", tmp_path / "absent.txt", "--out", tmp_path / "run"))
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1


def test_a_closed_pipe_ends_quietly(run):
    process = start("sample", run, "--tokens", 50_000, "--ignore-end")
    process.stdout.read(5)
    process.stdout.close()
    assert (process.stderr.read(), process.wait(60)) == ("", 0)


def test_sample_prints_json_for_each_line_of_a_file(run, lm, tmp_path, cli):
    (tmp_path / "prompts.txt").write_bytes("\ufeffnull\r\n\r\nمرحبا\r\n".encode())
    out = cli(
        "sample",
        run,
        "--prompts",
        tmp_path / "prompts.txt",
        "--json",
        "--verify",
        "--tokens",
        9,
        "--samples",
        2,
    ).out
    rows = [json.loads(line) for line in out.splitlines()]
    assert [row["prompt"] for row in rows] == ["null", "null", "مرحبا", "مرحبا"]
    assert all(
        lm.decode(row["ids"]).endswith(row["text"]) and row["difference"] < row["tolerance"]
        for row in rows
    )


def test_interactive_answers_each_line(run, lm, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    out = cli("sample", run, "--interactive", "--tokens", 5, "--seed", 0, "--device", "cpu").out
    assert out == "".join(
        f"{word}{lm.generate(word, tokens=5, seed=0)}\n" for word in ("one", "two")
    )


def test_prepare_only_fills_the_data_folder_and_makes_no_run(book, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("train", book, "--prepare-only", "--data-dir", "tokens", *flags(TINY))
    assert [path.name for path in tmp_path.iterdir()] == ["tokens"]
    monkeypatch.setattr("data.tokenizer.BytePairs.trained", None)
    assert "bits per byte" in cli("train", book, "--data-dir", "tokens", *flags(TINY)).out


def test_the_wheel_works_beside_a_users_own_model_and_data(book, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("_")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "heed"
    }
    site, home = tmp_path / "site", tmp_path / "home"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--target",
        site,
        wheel,
    ]
    subprocess.run(install, check=True, capture_output=True)
    home.mkdir()
    for name in ("model", "data", "configs", "common", "training", "tuning", "train", "sample"):
        (home / f"{name}.py").write_bytes(b"raise SystemExit('imported the user file')")
    script = (
        f"import heed; assert 'site' in heed.__file__\n"
        f"for out in 'ab': lm = heed.train({str(book)!r}, config='demo', out=out, **{TINY!r})\n"
        "lm.attention('The').save('page.html'); heed.check(context=8)"
    )
    for command in (
        [sys.executable, "-c", script],
        [next(site.glob("*/heed*")), "sample", "b", "--verify"],
    ):
        result = subprocess.run(
            command, cwd=home, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True
        )
        assert result.returncode == 0, result.stderr
