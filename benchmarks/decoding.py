"""Decoding speed on random weights, beside transformers, llama.cpp and an earlier checkout."""

import argparse
import functools
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import safetensors.torch
import tokenizers
import torch

import heed
from benchmarks.common import race, verdict
from checkpoints.huggingface import SETTINGS
from data.tokenizer import END, SPELLING, BytePairs
from export import convert, their_weights, write_gguf
from model.config import ModelConfig
from model.gpt import GPT
from sampling.verify import randomise

SHAPES: dict[str, dict[str, Any]] = {
    "1M": {"layers": 4, "width": 128, "heads": 4, "feed_forward": 352, "vocab": 1024},
    "14M": {"layers": 6, "width": 384, "heads": 6, "vocab": 4096},
    "7x448": {"layers": 7, "width": 448, "heads": 7, "vocab": 8192},
    "40M": {"layers": 8, "width": 512, "heads": 8, "kv_heads": 4, "vocab": 16384},
    "135M": {"layers": 30, "width": 576, "heads": 9, "kv_heads": 3, "vocab": 49152, "tied": True},
}
KINDS: dict[str, dict[str, Any]] = {
    "fp32": {"precision": "fp32"},
    "bf16": {"precision": "bf16"},
    "int8": {"int8": True},
}
TARGETS = {"1M": (10, 4), "14M": (6, 2), "135M": (2.5, 1.2)}  # over transformers: compiled, default
BYTES = {"fp32": 4, "bf16": 2, "int8": 1, "BF16": 2, "Q8_0": 34 / 32}
PROMPT, TOKENS = "Once upon", 128
REQUEST: dict[str, Any] = {"prompt": PROMPT, "tokens": TOKENS, "temperature": 0, "ignore_end": True}
# Two checkouts cannot share a process. This is the other one, asked through a pipe.
SERVER = """
import json, sys, heed
lm = heed.load(sys.argv[1], **json.loads(sys.argv[2]))
for request in sys.stdin:
    lm.generate(**json.loads(request))
    print(flush=True)
"""

Runner = Callable[..., object]


def save(model: GPT, folder: str) -> None:
    """As a Hugging Face model, which every release opens. Every logit takes part in the choice."""
    end = model.config.vocab - 1
    vocabulary = {name: byte for byte, name in SPELLING.items()} | {END: end}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    settings = {theirs: getattr(model.config, name) for name, theirs in SETTINGS.items()}
    settings |= {"model_type": "llama", "eos_token_id": end}
    Path(folder, "config.json").write_text(json.dumps(settings), "utf-8")
    weights = {name: weight.clone() for name, weight in their_weights(model).items()}
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors")


def ours(model: GPT, kind: str, **loading: Any) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        return functools.partial(heed.load(folder, **KINDS[kind] | loading).generate, **REQUEST)


def with_checkout(checkout: Path, folder: str, loading: dict[str, Any], stack: ExitStack) -> Runner:
    command = [sys.executable, "-c", SERVER, folder, json.dumps(loading)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = stack.enter_context(subprocess.Popen(command, cwd=checkout, text=True, **pipes))

    def generate(**request: Any) -> None:
        print(json.dumps(REQUEST | request), file=server.stdin, flush=True)
        if not server.stdout or not server.stdout.readline():
            sys.exit(f"{checkout} failed")

    return generate


def with_transformers(model: GPT, dtype: torch.dtype, device: str = "cpu") -> Runner:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        peer: Any = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    peer.to(device).generation_config.eos_token_id = None

    def generate(prompt: str = PROMPT, tokens: int = TOKENS) -> None:
        ids = torch.tensor([list(prompt.encode())], device=device)
        assert (
            peer.generate(ids, max_new_tokens=tokens, do_sample=False).size(1)
            == ids.size(1) + tokens
        )

    return generate


def write_gguf_as(path: Path, model: GPT, kind: str) -> None:
    """The export, with its matrices in another of llama.cpp's formats, such as BF16 or Q8_0."""
    add_tensor = gguf.GGUFWriter.add_tensor

    def add_converted(writer: gguf.GGUFWriter, name: str, weight: np.ndarray) -> None:
        dtype = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        add_tensor(writer, name, gguf.quantize(weight.astype(np.float32), dtype), raw_dtype=dtype)

    with mock.patch.object(gguf.GGUFWriter, "add_tensor", add_converted):
        write_gguf(path, model, convert(BytePairs.named("bytes")))


def with_llama_cpp(model: GPT, kind: str, folder: str) -> Runner:
    """Through its C interface, greedily, with no Python sampler in the way."""
    import llama_cpp

    config, path, threads = model.config, Path(folder, f"{kind}.gguf"), torch.get_num_threads()
    write_gguf_as(path, model, kind)
    peer = llama_cpp.Llama(
        str(path), n_ctx=config.context, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def generate(prompt: str = PROMPT, tokens: int = TOKENS) -> None:
        peer.reset()
        ids = list(prompt.encode())
        for _ in range(tokens):
            peer.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(peer.ctx, -1)
            ids = [int(np.ctypeslib.as_array(logits, [config.vocab]).argmax())]

    return generate


def measure(name: str, flags: argparse.Namespace, folder: str, stack: ExitStack) -> None:
    model = randomise(GPT(ModelConfig(**SHAPES[name], context=1024, qk_norm=False)))
    ways = {f"plain {kind}": (kind, False) for kind in KINDS}
    ways |= {f"compiled {kind}": (kind, True) for kind in ("bf16", "int8") if flags.compile}
    save(model, folder)
    runners = {}
    for way, (kind, compile) in ways.items():
        runners[f"Heed {way}"] = ours(model, kind, device="cpu", compile=compile)
        if flags.earlier:
            loading = KINDS[kind] | {"device": "cpu", "compile": compile}
            runners[f"earlier {way}"] = with_checkout(flags.earlier, folder, loading, stack)
    if "transformers" in flags.peers:
        runners["transformers fp32"] = with_transformers(model, torch.float32)
        runners["transformers bf16"] = with_transformers(model, torch.bfloat16)
    if "llama_cpp" in flags.peers:
        runners |= {f"llama.cpp {k}": with_llama_cpp(model, k, folder) for k in ("BF16", "Q8_0")}

    def timed(names: list[str], **request: Any) -> dict[str, float]:
        return race({n: functools.partial(runners[n], **request) for n in names}, flags.rounds)

    seconds = timed(list(runners))
    prefills = timed([n for n in runners if "compiled" not in n], prompt="x" * 512, tokens=1)
    weights = sum(
        layer.weight.numel() for layer in model.modules() if type(layer) is torch.nn.Linear
    )
    print(f"\n{name}: tokens/s, GB/s of weights, and tokens/s for a prompt of 512")
    for runner, value in seconds.items():
        read = weights * BYTES[runner.split()[-1]] * TOKENS / value / 1e9
        prefill = f"{512 / prefills[runner]:8,.0f}" if runner in prefills else ""
        print(f"  {runner:22} {TOKENS / value:7,.0f} {read:6.1f} {prefill}")

    seconds["transformers"] = min((s for n, s in seconds.items() if "transformers" in n), default=0)
    compiled, default = TARGETS.get(name, (1, 1))
    goals = [("compiled bf16", "transformers", compiled), ("plain fp32", "transformers", default)]
    goals += [("compiled bf16", "llama.cpp BF16", 1), ("compiled int8", "llama.cpp Q8_0", 0.7)]
    goals += [(way, f"earlier {way}", 0.95) for way in ways]
    for way, peer, target in goals:
        if way in ways and seconds.get(peer):
            verdict(f"{way} over {peer}", seconds[peer] / seconds[f"Heed {way}"], target)
    if name == "14M":
        batched = [n for n in runners if n.endswith(("plain fp32", "compiled bf16"))]
        for runner, value in timed(batched, samples=16).items():
            print(f"  16 samples, {runner:22} {16 * TOKENS / value:7,.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, peers = parser.add_argument, ["transformers", "llama_cpp"]
    add("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    add("--earlier", type=Path, help="a checkout of an earlier release")
    add("--peers", nargs="*", choices=peers, default=[*filter(importlib.util.find_spec, peers)])
    add(
        "--no-compile",
        dest="compile",
        action="store_false",
        help="compiling takes most of the time",
    )
    add("--rounds", type=int, default=3, help="timed runs, of which the median counts")
    flags = parser.parse_args()
    for name in flags.shapes:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            measure(name, flags, folder, stack)


if __name__ == "__main__":
    main()
