"""`patch`, on real models with random weights."""

import copy
import pickle

import pytest
import torch
from calling import assert_right, on_our_kernels
from torch import nn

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
    for name, wanted in exact.items():
        error, torchs_error = ((found[name] - wanted).norm() for found in (patched, unpatched))
        assert error <= 1.5 * torchs_error + 2**-9 * wanted.norm(), name
    with torch.inference_mode(), on_our_kernels(calls=layers):
        assert torch.equal(model(tokens).logits, patched["logits"])


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(64, 48), nn.ReLU()).to(device, torch.bfloat16)


@pytest.mark.usefixtures("kernels_only")
class TestOnKernels:
    def test_a_patch_is_undone_and_a_second_one_changes_nothing(self, model, x):
        names = list(model.state_dict())
        with ops.patch(model):
            with ops.patch(model) as second:
                assert not second.layers
            assert (list(model.state_dict()), type(model[0])) == (names, nn.Linear)
            with on_our_kernels(calls=1):
                model(x)
        with on_our_kernels(calls=0):
            model(x)

    def test_hooks_run_and_a_new_weight_is_used(self, model, draw, x, weight):
        ops.patch(model)
        model[0].register_forward_hook(lambda layer, inputs, out: -out)
        model[0].weight, model[0].bias = nn.Parameter(weight), None
        assert_right(model(x), (-x.double() @ weight.double().T).relu())

    def test_a_copy_uses_its_own_weights_and_a_pickle_loads_unpatched(self, model, x):
        ops.patch(model)
        copied, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        for parameter in copied.parameters():
            nn.init.zeros_(parameter)
        with on_our_kernels(calls=2):
            assert not copied(x).any()
            torch.testing.assert_close(loaded(x), model(x))


def test_a_layer_with_a_forward_of_its_own_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert list(ops.patch(nn.ModuleDict({"own": Doubled(2, 2), "plain": nn.Linear(2, 2)})).layers) == ["plain"]
    with pytest.raises(ops.ArgumentTypeError, match="Module to patch, but got Tensor"):
        ops.patch(torch.ones(2))


def test_a_patched_llama_compiles_whole():
    model, tokens = llama()[0].eval(), torch.randint(64, (2, 12))
    expected, before = model(tokens, use_cache=False).logits, ops.stats().calls["fallback"]
    layers = ops.patch(model).layers
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(tokens, use_cache=False).logits, expected)
    assert ops.stats().calls["fallback"] == before + len(layers)
