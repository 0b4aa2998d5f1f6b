"""Whole steps of transformers models with random weights, under `ops.enable` and `ops.patch`, beside unmodified torch.

`train` times training steps by the clock, in alternating rounds. `stalls` starts from an empty home, and times a first
`generate` and then prompts of new lengths. It needs peft.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import peft
import torch
import transformers

import tilewright.operators as ops
from tilewright.operators import settings
from tilewright.operators.native import build

ROUNDS, ROUND_S = 60, 0.02  # a host's speed drifts, so turns are short and many
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
BERT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}

Work = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def built(kind: type, config: transformers.PretrainedConfig) -> torch.nn.Module:
    with torch.device("cuda"):
        return kind._from_config(config, dtype=torch.bfloat16)


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.randint(1000, 30000, (batch, length), device="cuda"))


def llama(layers: int, widths: dict[str, int]) -> torch.nn.Module:
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=layers, num_key_value_heads=8, **widths)
    return built(transformers.LlamaForCausalLM, config)


def bert(batch: int, length: int, **sizes: int) -> Work:
    return built(transformers.BertForMaskedLM, transformers.BertConfig(**sizes)), tokens(batch, length)


def vit() -> Work:
    images = torch.randn(16, 3, 224, 224, dtype=torch.bfloat16, device="cuda")
    inputs = {"pixel_values": images, "labels": torch.randint(1000, (16,), device="cuda")}
    return built(transformers.ViTForImageClassification, transformers.ViTConfig(num_labels=1000)), inputs


def lora(layers: int) -> Work:
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(llama(layers, LLAMA_1B), config, autocast_adapter_dtype=False), tokens(1, 512)


STEPS: dict[str, Callable[[], Work]] = {
    "bert": partial(bert, 8, 128),
    "vit": vit,
    "lora": partial(lora, 16),
    "lora-4-layers": partial(lora, 4),
    "bert-large-4-layers": partial(bert, 32, 512, num_hidden_layers=4, **BERT_LARGE),
    "llama-8b-2-layers": lambda: (llama(2, LLAMA_8B), tokens(2, 2048)),
}


def time_ms(work: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def calls() -> tuple[int, int]:
    families = ops.stats().families
    return sum(families.values()) - families["torch"], families["torch"]


def train(name: str, compiled: bool, only: str | None = None) -> None:
    model, inputs = STEPS[name]()
    forward = torch.compile(model.train()) if compiled else model.train()
    ways = {"torch": nullcontext, "enable": ops.enable, "patch": partial(ops.patch, model)}
    ways = {way: ways[way] for way in ("torch", only)} if only else ways

    def step() -> torch.Tensor:
        model.zero_grad()
        (loss := forward(**inputs).loss).backward()
        return loss

    notes, times = {}, {way: [] for way in ways}
    for way, switch in ways.items():
        with switch():
            torch.manual_seed(0)
            loss, before = step().item(), calls()
            repeats = max(1, round(ROUND_S * 1e3 / time_ms(step)))
        ours, torchs = (after - earlier for after, earlier in zip(calls(), before, strict=True))
        notes[way] = f"loss {loss:.3f}, {ours} calls on our kernels and {torchs} left to torch"
    for _ in range(ROUNDS):
        for way in random.sample(list(ways), len(ways)):
            with ways[way]():
                step()
                times[way].append(time_ms(step, repeats))
    for way in ways:
        ratio = statistics.median(torchs / own for torchs, own in zip(times["torch"], times[way], strict=True))
        label = f"{name}{', compiled' * compiled}, {way}"
        print(f"{label}: {statistics.median(times[way]):.2f} ms, speed {ratio:.3f}; {notes[way]}")


def stalls(way: str, lengths: int) -> None:
    model = llama(32, LLAMA_8B).eval()
    switch = ops.enable if way == "enable" else partial(ops.patch, model)

    def generate(length: int) -> Callable[[], object]:
        prompt = tokens(1, length)["input_ids"]
        return partial(model.generate, prompt, max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)

    def both_ms(length: int) -> tuple[float, float]:
        """torch has seen the length once, so that its own first costs count on neither side."""
        (work := generate(length))()
        torch_ms = time_ms(work)
        with switch():
            return torch_ms, time_ms(work)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, ops.options(home=home):
        torch_ms, our_ms = both_ms(37)
        print(f"first generate, {way}: {our_ms:.0f} ms, torch {torch_ms:.0f}; {ops.stats().compiles} compiles awaited")
        if lengths:
            time.sleep(20)
            drawn = random.Random(0).sample(range(2, 512), lengths - lengths // 5)
            drawn += random.Random(1).sample(range(512, 4096), lengths // 5)
            delays = sorted(ours - torchs for torchs, ours in map(both_ms, drawn))
            worst = ", ".join(f"{delay:.1f}" for delay in delays[-3:])
            print(f"{lengths} new lengths, {way}: median {statistics.median(delays):.1f} ms later, worst {worst}")
            print(ops.stats())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    training, stalling = commands.add_parser("train"), commands.add_parser("stalls")
    training.add_argument("steps", nargs="+", choices=STEPS)
    training.add_argument("--compile", action="store_true")
    training.add_argument("--only", choices=["enable", "patch"])
    stalling.add_argument("way", choices=["enable", "patch"])
    stalling.add_argument("--lengths", type=int, default=50)
    given = parser.parse_args()
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    if given.command == "stalls":
        stalls(given.way, given.lengths)
    else:
        ops.GlobalOptions().precompile = False  # its workers would share the cores with a host-bound step
        build.load(settings.home())  # as in every process but a machine's first
        for name in given.steps:
            train(name, given.compile, given.only)


if __name__ == "__main__":
    main()
