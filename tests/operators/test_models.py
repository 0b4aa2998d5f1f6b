"""`enable` and `patch`, on real models with random weights."""

import copy

import pytest
import torch
from calling import on_our_kernels

import tilewright.operators as ops


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)), 2 * 7 + 1


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_head": 4, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_layer=2, **sizes)), 2 * 4 + 1


def logits_and_gradients(model, tokens):
    model.zero_grad()
    result = model(tokens, labels=tokens)
    result.loss.backward()
    return {"logits": result.logits, **{name: parameter.grad for name, parameter in model.named_parameters()}}


@pytest.mark.usefixtures("both_launches")
@pytest.mark.parametrize("build", [llama, gpt2])
def test_every_layer_runs_on_our_kernels_and_is_as_accurate_as_before(device, build):
    model, layers = build()
    model, tokens = model.to(device, torch.bfloat16).eval(), torch.randint(64, (2, 12), device=device)
    exact = logits_and_gradients(copy.deepcopy(model).double(), tokens)
    unpatched = logits_and_gradients(model, tokens)
    assert len(ops.patch(model).layers) == layers
    with on_our_kernels(calls=3 * layers):
        patched = logits_and_gradients(model, tokens)
    assert_as_accurate(patched, unpatched, exact)
    with torch.inference_mode(), on_our_kernels(calls=layers):
        assert torch.equal(model(tokens).logits, patched["logits"])


def assert_as_accurate(found, torchs, exact):
    for name, wanted in exact.items():
        error, torchs_error = ((each[name] - wanted).norm() for each in (found, torchs))
        assert error <= 1.5 * torchs_error + 2**-9 * wanted.norm(), name


@pytest.mark.usefixtures("kernels_only")
def test_a_model_trains_and_generates_under_enable(device):
    model, layers = llama()
    model, tokens = model.to(device, torch.bfloat16).eval(), torch.randint(64, (2, 12), device=device)
    exact = logits_and_gradients(copy.deepcopy(model).double(), tokens)
    torchs, before = logits_and_gradients(model, tokens), ops.stats().families
    with ops.enable():
        found = logits_and_gradients(model, tokens)
        generated = model.generate(tokens, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    after = ops.stats().families
    assert after["torch"] == before["torch"] and sum(after.values()) - sum(before.values()) >= 5 * layers
    assert_as_accurate(found, torchs, exact)
    last = exact["logits"][:, -1]
    torch.testing.assert_close(last.gather(1, generated[:, 12:13])[:, 0], last.max(-1).values, atol=0.01, rtol=0)


@pytest.mark.usefixtures("kernels_only")
def test_a_patched_llama_compiles_whole(device):
    model, layers = llama()
    model, tokens = model.to(device, torch.bfloat16).eval(), torch.randint(64, (2, 12), device=device)
    ops.patch(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad(), on_our_kernels(calls=2 * layers):
        assert torch.equal(compiled(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits)
