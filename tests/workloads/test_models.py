"""Hugging Face configs."""

import json
from collections import Counter

import pytest
import torch

from tilewright import tuner
from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Grouping
from tilewright.tuner.workloads import ReadSettings, read_workloads

LLAMA = {
    **{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32},
}
QWEN_MOE = {
    **{"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 48},
    **{"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
}
DEEPSEEK = {
    **{"model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432, "vocab_size": 129280},
    **{"num_attention_heads": 128, "num_hidden_layers": 61, "first_k_dense_replace": 3, "q_lora_rank": 1536},
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8},
}


def weights(workload):
    return [(entry.problem.n, entry.problem.k) for entry in workload]


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        (LLAMA, 1, [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]),
        (LLAMA, 8, [(768, 4096), (4096, 512), (3584, 4096), (4096, 1792), (16032, 4096)]),
        (LLAMA, 16, [(512, 4096), (4096, 256), (1792, 4096), (4096, 896), (8016, 4096)]),
        (QWEN_MOE, 1, [(5120, 2048), (2048, 4096), (128, 2048), (1536, 2048), (2048, 768), (151936, 2048)]),
    ],
)
def test_the_fused_layers_of_one_rank(read, config, tp, expected):
    assert weights(read(json.dumps(config), tokens=(16,), tp=(tp,))) == expected


def test_latent_attention_and_experts(read):
    workload = read(json.dumps(DEEPSEEK), tokens=(16,))
    assert weights(workload)[:5] == [(1536, 7168), (24576, 1536), (576, 7168), (32768, 512), (7168, 16384)]
    experts = [(e.problem, e.count) for e in workload if e.problem.grouping is Grouping.M]
    assert [(p.batch, p.m, p.n, p.k, count) for p, count in experts] == [
        (256, 128, 4096, 7168, 58),
        (256, 128, 7168, 2048, 58),
    ]


def test_a_multimodal_config_is_read_from_its_text_part(read):
    workload = read(json.dumps({"model_type": "llava", "torch_dtype": "float16", "text_config": LLAMA}), tokens=(1, 2))
    assert Counter((p.m, p.dtype) for p in workload.problems) == {(1, "fp16"): 5, (2, "fp16"): 5}
    assert workload.notes == ["Only the model's text_config was read."]


def test_a_folder_stands_for_its_config_and_agrees_with_the_trace(data):
    predicted = read_workloads(data / "llama", settings=ReadSettings(tokens=(144,), fused=False, backward=True))
    traced = read_workloads(data / "llama/trace.json.gz")
    assert {e.problem: e.count for e in predicted.merged()} == {
        e.problem: e.count for e in traced if e.problem.batch == 1 and 144 in (e.problem.m, e.problem.k)
    }


SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 136, "pad_token_id": 0}
GROUPED_QUERY = {"num_key_value_heads": 2, "intermediate_size": 160}
EXPERTS = GROUPED_QUERY | {"moe_intermediate_size": 48, "num_experts": 8, "num_experts_per_tok": 2}
LATENT = {
    **{"q_lora_rank": 40, "kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 32},
    **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    **{"moe_intermediate_size": 48, "num_experts_per_tok": 2, "intermediate_size": 160, "n_shared_experts": 1},
}
ARCHITECTURES = {
    "llama": GROUPED_QUERY,
    "gpt2": {},
    "qwen3_moe": EXPERTS | {"head_dim": 32, "mlp_only_layers": [0]},
    **dict.fromkeys(("mistral", "granite", "olmo", "olmo2", "smollm3", "qwen2", "phi3"), GROUPED_QUERY),
    **dict.fromkeys(("qwen3", "gemma", "gemma2", "gemma3_text"), GROUPED_QUERY | {"head_dim": 32}),
    "mixtral": GROUPED_QUERY | {"num_local_experts": 8},
    "olmoe": GROUPED_QUERY | {"num_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 96},
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LATENT),
    "gpt_neox": {"intermediate_size": 160},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_config_gives_the_layers_that_transformers_runs(read, kind, level):
    if kind not in level.pick(("llama", "gpt2", "qwen3_moe", "deepseek_v3"), ARCHITECTURES, ARCHITECTURES):
        pytest.skip("L0 takes one architecture of each sort.")
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SMALL | ARCHITECTURES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tuner.record() as recorded, torch.no_grad():
        model(torch.zeros(2, 12, dtype=torch.long))
    predicted = read(config.to_json_string(use_diff=False), tokens=(24,), fused=False)

    def layers(workload):
        """Routers may run in fp32."""
        return Counter(
            (p.batch, p.m, p.n, p.k, p.b_major, p.epilogue)
            for entry in workload
            for p in [entry.problem] * entry.count
            if p.grouping is Grouping.M or (p.m, p.batch) == (24, 1)
        )

    assert layers(predicted) == layers(recorded)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"model_type": "mamba"}, {}, "got mamba.*tuner.record"),
        ({"hidden_size": None}, {}, "hidden_size to be a whole number.*tuner.record"),
        ({"model_type": "qwen3"}, {}, "head_dim"),
        ({}, {"tokens": ()}, "--tokens 1,16,4096"),
        ({}, {"tp": (3,)}, "--tp to divide the attention heads"),
    ],
)
def test_nothing_is_guessed(read, changes, settings, message):
    with pytest.raises(ArgumentError, match=message):
        read(json.dumps(LLAMA | changes), **{"tokens": (1,)} | settings)
