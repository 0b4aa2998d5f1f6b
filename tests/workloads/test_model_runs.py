"""What a config gives, beside a recording of the transformers model that it describes."""

import json
from collections import Counter

import pytest
import torch
import transformers

import tilewright.operators as ops
from tilewright import tuner
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime import driver
from tilewright.operators import devices
from tilewright.operators.experts import is_experts
from tilewright.tuner.commands.warmup import with_every_m
from tilewright.tuner.workloads import read_workloads
from tilewright.tuner.workloads.warmup import warm

SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 136, "pad_token_id": 0}
DENSE = SMALL | {"num_key_value_heads": 2, "intermediate_size": 160, "head_dim": 32}
EXPERTS = DENSE | {"moe_intermediate_size": 48, "num_experts_per_tok": 2}
# Values are as wide as keys, or else attention on a CPU would not be fused as it is on a GPU.
LATENT = SMALL | {
    **{"q_lora_rank": 40, "kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24},
    **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    **{"moe_intermediate_size": 48, "num_experts_per_tok": 2, "intermediate_size": 160, "n_shared_experts": 1},
}
DECODERS = {
    "llama": DENSE,
    "gpt2": SMALL,
    "qwen3_moe": EXPERTS | {"num_experts": 8, "mlp_only_layers": [0]},
    "deepseek_v3": LATENT,
    "llama4_text": EXPERTS | {"num_local_experts": 8, "intermediate_size_mlp": 96},
    **dict.fromkeys(("qwen2", "gemma3_text", "olmo3", "phi3"), DENSE),
    "qwen2_moe": EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 96},
    "gpt_neox": SMALL | {"intermediate_size": 160},
}
TOKENS = 24


def built(kind, fields, auto_class="AutoModelForCausalLM"):
    config = transformers.AutoConfig.for_model(kind, **fields)
    torch.manual_seed(0)
    return config.to_json_string(), getattr(transformers, auto_class).from_config(config, dtype=torch.bfloat16).eval()


def counts(entries):
    return Counter(entry.problem for entry in entries for _ in range(entry.count))


def without_rotations(workload):
    """Some releases of transformers compute rotary angles by an outer product."""
    return [entry for entry in workload if entry.problem.k > 1]


def either_way(model, **inputs):
    """The products of a forward pass, on transformers' own experts or on ours."""
    found = Counter()
    for implementation in ("grouped_mm", "tilewright") if any(map(is_experts, model.modules())) else (None,):
        model.config._experts_implementation = implementation
        with tuner.record() as recorded, torch.no_grad():
            model(**inputs)
        found |= counts(without_rotations(recorded))
    return found


@pytest.mark.parametrize("kind", DECODERS)
def test_a_config_gives_exactly_the_products_of_a_forward_pass(read, kind):
    config, model = built(kind, DECODERS[kind])
    recorded = either_way(model, input_ids=torch.zeros(2, TOKENS // 2, dtype=torch.long))
    assert counts(read(config, tokens=(TOKENS,), transformers=True)) == recorded


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_config_gives_the_products_of_training_its_experts(read, kind, tmp_path):
    config, model = built(kind, EXPERTS | {"num_experts": 8, "num_local_experts": 8, "num_hidden_layers": 1})
    block, x = model.model.layers[0].mlp, torch.ones(1, TOKENS, 64, dtype=torch.bfloat16, requires_grad=True)
    with ops.patch(block), tuner.record() as recorded:
        with torch.no_grad():
            block(x)
        block(x)[0].square().sum().backward()
    read_back = read(config, tokens=(TOKENS,), backward=True, groups=("expert_gate_up", "expert_down"))
    grouped = counts(entry for entry in recorded if entry.problem.batch > 1)  # which leaves out the router's
    by_down_bias = Counter({Problem.of(TOKENS, 8, 64): kind == "gpt_oss"})
    assert counts(read_back) == grouped + by_down_bias <= counts(recorded)
    assert {problem.gather for problem in read_back.problems} == {"", "a", "b"}
    read_back.save(tmp_path / "saved.json")
    assert list(read_workloads(tmp_path / "saved.json")) == list(read_back)


def test_every_m_covers_wide_experts_whose_tokens_are_copied_only_when_they_are_many(read):
    config = json.dumps({"model_type": "mixtral", "num_hidden_layers": 1})
    few, many = (read(config, tokens=each, groups=("expert_gate_up",)).problems for each in ((1, 1023), (1024,)))
    assert ({it.gather for it in few}, {it.gather for it in many}) == ({"a"}, {""})
    assert set(few) <= set(with_every_m(many))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_server_of_experts_starts_frozen(read, kind, monkeypatch):
    sizes = {"moe_intermediate_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config, model = built(kind, EXPERTS | {"num_experts": 8, "num_local_experts": 8} | sizes)
    problems = read(config, tokens=(TOKENS,), groups=("expert_gate_up", "expert_down")).problems
    fresh = driver.Device(0)  # which has loaded no kernel
    monkeypatch.setattr(devices, "open_device", lambda index: fresh)
    with ops.patch(model.cuda().model.layers[0].mlp.experts), ops.options(frozen=True, fallback=False):
        warm(with_every_m(problems), fresh.gpu)
        before = ops.stats().families["hopper"]
        model.generate(torch.ones(3, 5, dtype=torch.long, device="cuda"), min_new_tokens=2, max_new_tokens=2)
    assert ops.stats().families["hopper"] - before == 4


@pytest.mark.parametrize("patched", [False, True], ids=["every product", "patched"])
@pytest.mark.parametrize("kind", list(DECODERS)[:5])
def test_the_serving_recipe_covers_what_generation_runs(read, kind, patched):
    """A batch has at most TOKENS with its context, all of which latent attention expands at each step."""
    config, model = built(kind, DECODERS[kind])
    if patched:
        ops.patch(model)
    with tuner.record() as recorded:
        for batch, length in [(1, TOKENS - 1), (3, 5)]:
            model.generate(torch.ones(batch, length, dtype=torch.long), min_new_tokens=2, max_new_tokens=2)
    run = set(counts(without_rotations(recorded)))
    assert {1, 3, 15, TOKENS - 1} <= {problem.m for problem in run}
    assert run - set(with_every_m(read(config, tokens=(TOKENS,), transformers=True).problems)) == set()


IDS = torch.ones(1, TOKENS, dtype=torch.long)
STACKS = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 160}
STACKS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_source_positions": TOKENS}
OTHERS = {
    "gpt_oss": (EXPERTS | {"num_local_experts": 8}, "AutoModelForCausalLM", {"input_ids": IDS}),
    "bert": (SMALL, "AutoModelForMaskedLM", {"input_ids": IDS}),
    "t5": (
        {"d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4, "vocab_size": 136},
        "AutoModelForSeq2SeqLM",
        {"input_ids": IDS, "decoder_input_ids": IDS},
    ),
    "whisper": (
        STACKS,
        "AutoModelForSpeechSeq2Seq",
        {"input_features": torch.ones(1, 80, 2 * TOKENS, dtype=torch.bfloat16), "decoder_input_ids": IDS},
    ),
    "vit": (
        SMALL | {"image_size": [16, 16 * (TOKENS - 1)]},
        "AutoModel",
        {"pixel_values": torch.ones(1, 3, 16, 16 * (TOKENS - 1), dtype=torch.bfloat16)},
    ),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_models_give_the_products_that_have_a_weight(read, kind):
    fields, auto_class, inputs = OTHERS[kind]
    config, model = built(kind, fields, auto_class)
    layers = [it for it in either_way(model, **inputs).elements() if it.batch != fields.get("num_attention_heads", 4)]
    read_back = read(config, tokens=(TOKENS,), transformers=True)

    def weights(problems):
        """A pooler sees one token."""
        return Counter(problem.with_m(max(problem.m, TOKENS)) for problem in problems)

    assert weights(counts(read_back).elements()) == weights(layers)
