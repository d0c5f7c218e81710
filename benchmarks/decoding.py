"""Decoding speed on random weights, beside transformers and, if it is installed, llama.cpp."""

import argparse
import copy
import functools
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from model.loaded import LanguageModel

from benchmarks.common import race, verdict
from checkpoints.export import their_weights
from checkpoints.huggingface import SETTINGS
from configs.plan import matrix_parameters
from configs.settings import Loading, ModelConfig
from data.tokenizer import BytePairs
from model.gpt import GPT
from sampling.verify import randomise

SHAPES: dict[str, dict[str, Any]] = {
    "1M": {"layers": 4, "width": 128, "heads": 4, "feed_forward": 352, "vocab": 1024},
    "14M": {"layers": 6, "width": 384, "heads": 6, "vocab": 4096},
    "40M": {"layers": 8, "width": 512, "heads": 8, "kv_heads": 4, "vocab": 16384},
    "135M": {"layers": 30, "width": 576, "heads": 9, "kv_heads": 3, "vocab": 49152, "tied": True},
}
TARGETS = {"1M": (10, 4), "14M": (6, 2), "135M": (2.5, 1.2)}  # over transformers: compiled, default
BYTES = {"fp32": 4, "bf16": 2, "int8": 1, "F32": 4, "BF16": 2, "Q8_0": 34 / 32}
PROMPT, TOKENS = "Once upon", 128


def ours(model: GPT, kind: str, **loading: Any) -> Callable[..., object]:
    how = Loading(**loading | ({"int8": True} if kind == "int8" else {"precision": kind}))
    single = {bytes([byte]): byte for byte in range(256)}
    tokenizer = BytePairs(single, end=model.config.vocab - 1)  # so that every logit takes part
    lm = LanguageModel(copy.deepcopy(model), tokenizer, how)
    return functools.partial(
        lm.generate, prompt=PROMPT, tokens=TOKENS, temperature=0, ignore_end=True
    )


def with_transformers(model: GPT, dtype: torch.dtype, device: str = "cpu") -> Callable[..., object]:
    import transformers

    transformers.logging.set_verbosity_error()
    settings = {theirs: getattr(model.config, name) for name, theirs in SETTINGS.items()}
    peer: Any = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**settings, eos_token_id=None)
    )
    peer.load_state_dict(their_weights(model), strict=False)
    peer.to(device, dtype).eval()

    def generate(prompt: str = PROMPT, tokens: int = TOKENS) -> object:
        ids = torch.tensor([list(prompt.encode())], device=device)
        return peer.generate(ids, max_new_tokens=tokens, do_sample=False)

    return generate


def with_llama_cpp(model: GPT, kind: str, folder: Path) -> Callable[..., object]:
    """Through its C interface, greedily, with no Python sampler in the way."""
    import gguf
    import llama_cpp
    import numpy as np

    config, path = model.config, str(folder / f"{kind}.gguf")
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": config.context, "embedding_length": config.width}
    sizes |= {"block_count": config.layers, "feed_forward_length": config.feed_forward}
    sizes |= {
        "head_count": config.heads,
        "head_count_kv": config.kv_heads,
        "vocab_size": config.vocab,
    }
    for name, size in sizes.items():
        getattr(writer, f"add_{name}")(size)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, weight in their_weights(model).items():
        form = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(weight.numpy(), form), raw_dtype=form
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    threads = torch.get_num_threads()
    peer = llama_cpp.Llama(
        path, n_ctx=config.context, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def generate(prompt: str = PROMPT, tokens: int = TOKENS) -> None:
        peer.reset()
        ids = list(prompt.encode())
        for _ in range(tokens):
            peer.eval(ids)
            logits = np.ctypeslib.as_array(
                llama_cpp.llama_get_logits_ith(peer.ctx, -1), [config.vocab]
            )
            ids = [int(logits.argmax())]

    return generate


def measure(name: str, folder: Path) -> None:
    model = randomise(GPT(ModelConfig(**SHAPES[name], context=1024, qk_norm=False)))
    runners = {"Heed default fp32": ours(model, "fp32", device="cpu")}
    runners |= {
        f"Heed compiled {k}": ours(model, k, device="cpu", compile=True) for k in ("bf16", "int8")
    }
    runners["transformers fp32"] = with_transformers(model, torch.float32)
    runners["transformers bf16"] = with_transformers(model, torch.bfloat16)
    if importlib.util.find_spec("llama_cpp"):
        runners |= {
            f"llama.cpp {kind}": with_llama_cpp(model, kind, folder) for kind in ("BF16", "Q8_0")
        }
    seconds = race(dict(runners), rounds=3)
    prefills = race(
        {k: functools.partial(run, prompt="x" * 512, tokens=1) for k, run in runners.items()}, 1
    )
    print(f"\n{name}: tokens/s, GB/s of weights, and tokens/s for a prompt of 512")
    for runner, value in seconds.items():
        read = matrix_parameters(model.config) * BYTES[runner.split()[-1]] * TOKENS / value / 1e9
        print(f"  {runner:20} {TOKENS / value:7,.0f} {read:6.1f} {512 / prefills[runner]:8,.0f}")
    best = min(seconds["transformers fp32"], seconds["transformers bf16"])
    for runner, target in zip(
        ("Heed compiled bf16", "Heed default fp32"), TARGETS.get(name, (1, 1)), strict=True
    ):
        verdict(f"{runner} over transformers", best / seconds[runner], target)
    for kind, form, target in (("bf16", "BF16", 1), ("int8", "Q8_0", 0.7)):
        if f"llama.cpp {form}" in seconds and name != "1M":
            verdict(
                f"{kind} over llama.cpp",
                seconds[f"llama.cpp {form}"] / seconds[f"Heed compiled {kind}"],
                target,
            )
    if name == "14M":
        for runner in ("Heed default fp32", "Heed compiled bf16"):
            both = race({str(n): functools.partial(runners[runner], samples=n) for n in (1, 16)}, 3)
            verdict(f"16 samples over one, {runner}", 16 * both["1"] / both["16"], 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    for name in parser.parse_args().shapes:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder))


if __name__ == "__main__":
    main()
