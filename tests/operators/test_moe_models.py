"""transformers' models give the logits and gradients of their own eager experts."""

import pytest
import torch

import tilewright.operators as ops

transformers = pytest.importorskip("transformers")

SMALL = {
    **{"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_experts_per_tok": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 0, "n_group": 2},
        **{"topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
    },
    "olmoe": {"num_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "swiglu_limit": 1.5},
}
TOKENS = torch.tensor([[1, 7, 3, 30, 9], [4, 4, 21, 8, 2]])


def build(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="tilewright_moe")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


def step(model):
    out, parameters = model(TOKENS, labels=TOKENS), dict(model.named_parameters())
    return out.logits, dict(zip(parameters, torch.autograd.grad(out.loss, list(parameters.values())), strict=True))


def products():
    return sum(ops.stats().calls.values())


@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_gradients(kind):
    model, before = build(kind), products()
    found = step(model)
    assert products() - before == (8 if kind == "gpt_oss" else 6)
    model.set_experts_implementation("eager")
    torch.testing.assert_close(found, step(model), rtol=1e-4, atol=1e-4)
    assert products() - before == (8 if kind == "gpt_oss" else 6)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_quantised_experts_compile_whole(kind):
    model = build(kind)
    ops.quantize(model, "mxfp4")
    experts = model.model.layers[0].mlp.experts
    given = torch.randn(5, 32), TOKENS.T % 8, torch.rand(5, 2)
    with torch.no_grad():
        expected = experts(*given)
        model.set_experts_implementation("tilewright_moe")
        found = torch.compile(experts, backend="eager", fullgraph=True)(*given)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"act_fn": torch.nn.Mish()}, "the activation Mish"),
        ({"_apply_gate": lambda both: both[:, ::2]}, "a gate of its own"),
        ({"has_gate": False}, "no gate"),
        ({"has_post_expert_norm": True}, "a norm after each expert"),
    ],
)
def test_other_experts_are_refused(change, message):
    model = build("mixtral")
    for name, value in change.items():
        setattr(model.model.layers[0].mlp.experts, name, value)
    with pytest.raises(ops.UnsupportedError, match=f"MixtralExperts has {message}"):
        model(TOKENS)
