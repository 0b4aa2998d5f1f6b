"""`patch` never changes what a model computes."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import partial, wraps

import pytest
import torch
from calling import assert_right, on_our_kernels
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewright.operators as ops
from tilewright.operators import layers, torch_estimate

pytestmark = pytest.mark.filterwarnings("ignore:Patched")


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(64, 48), nn.ReLU()).to(device, torch.bfloat16).requires_grad_(False)


@pytest.fixture
def ours_are_faster(kernels_only, monkeypatch):
    """The default options, on a card where dispatch never prefers torch."""
    ops.GlobalOptions().fallback = True
    monkeypatch.setattr(torch_estimate, "why_torch_is_faster", lambda *_: None)


def calls_by_torch():
    return ops.stats().families["torch"]


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


class Tripled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 3 * result if function is functional.linear else result


@pytest.mark.usefixtures("ours_are_faster")
class TestByDefault:
    def test_a_patch_is_undone_and_a_second_one_changes_nothing(self, model, x):
        names = list(model.state_dict())
        with ops.patch(model):
            with ops.patch(model) as second:
                assert (dict(second.layers), second.skipped) == ({}, {"0": "it is patched already"})
            assert (list(model.state_dict()), type(model[0])) == (names, nn.Linear)
            with on_our_kernels(calls=1):
                model(x)
        with on_our_kernels(calls=0):
            model(x)

    def test_another_model_is_left_alone(self, model, x):
        other = copy.deepcopy(model)
        ops.patch(model)
        with on_our_kernels(calls=0):
            other(x)

    def test_hooks_run_and_a_new_weight_is_used(self, model, x, weight):
        ops.patch(model)
        model[0].register_forward_hook(lambda layer, inputs, out: -out)
        model[0].weight, model[0].bias = nn.Parameter(weight, requires_grad=False), None
        with on_our_kernels(calls=1):
            assert_right(model(x), (-x.double() @ weight.double().T).relu())

    @pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, nn.Module._replicate_for_data_parallel])
    def test_a_copy_uses_its_own_weights(self, model, x, weight, duplicate):
        ops.patch(model)
        copied = duplicate(model[0])
        copied._parameters = {"weight": weight, "bias": None}
        with on_our_kernels(calls=1):
            assert_right(copied(x), x.double() @ weight.double().T)

    def test_a_copy_can_be_unpatched(self, model, x):
        ops.patch(model)
        ops.patch(copied := copy.deepcopy(model)).undo()
        with on_our_kernels(calls=1):
            model(x), copied(x)

    @pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (functional, "linear")])
    def test_a_function_that_the_program_has_replaced_still_runs(self, model, x, monkeypatch, owner, name):
        original = inspect.unwrap(getattr(owner, name))
        monkeypatch.setattr(owner, name, wraps(original)(lambda *given: 3 * original(*given)))
        expected = model(x)
        with ops.patch(model):
            assert torch.equal(model(x), expected)

    def test_under_autocast_an_input_is_cast_for_a_weight_that_needs_none(self, model, device, x):
        with ops.patch(model), torch.autocast(device.type, torch.bfloat16), on_our_kernels(calls=2):
            assert torch.equal(model(x.float()), model(x))

    def test_a_pickle_loads_unpatched_and_can_be_patched_again(self, model, x):
        ops.patch(model)
        stored = pickle.dumps(model)
        assert b"tilewright." not in stored
        loaded = pickle.loads(stored)
        with on_our_kernels(calls=0):
            expected = loaded(x)
        with ops.patch(loaded) as again, on_our_kernels(calls=1):
            torch.testing.assert_close(loaded(x), expected)
        assert list(again.layers) == ["0"]

    def test_a_deleted_model_is_freed_at_once(self, device, x):
        model = nn.Linear(64, 48, device=device, dtype=torch.bfloat16).requires_grad_(False)
        patch, storage = ops.patch(model), weakref.ref(model.weight.untyped_storage())
        gc.disable()
        try:
            model(x)
            del model
            assert storage() is None
        finally:
            gc.enable()
        patch.undo()

    def test_a_model_with_the_hooks_of_accelerate_is_patched_and_undone(self, model, device, x):
        hooks = pytest.importorskip("accelerate.hooks")
        expected = model(x)
        hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook(execution_device=device))
        with ops.patch(model) as patch, on_our_kernels(calls=1):
            torch.testing.assert_close(model(x), expected)
        with on_our_kernels(calls=0):
            model(x)
        assert list(patch.layers) == ["0"]

    @pytest.mark.parametrize("early", [True, False], ids=["before the patch", "after it"])
    def test_a_weight_whose_subclass_defines_linear_gives_that_result(self, model, x, weight, early):
        model[0].bias = None
        patch = None if early else ops.patch(model)
        model[0]._parameters["weight"] = weight.as_subclass(Tripled)
        patch = patch or ops.patch(model)
        assert_right(model[0](x), 3 * x.double() @ weight.double().T, roundings=2)
        assert ("Tripled" in patch.skipped.get("0", "")) == early

    def test_a_function_mode_sees_linear_but_the_default_device_hides_nothing(self, model, device, x):
        class Zeroing(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                return function(*args, **kwargs or {}) * (function is not functional.linear)

        ops.patch(model)
        with Zeroing():
            out = model[0](x)
        assert not out.any()
        with torch.device(device), on_our_kernels(calls=1):
            model(x)

    def test_a_parametrised_weight_is_computed_once(self, model, x):
        calls = []

        class Counted(nn.Module):
            def forward(self, weight):
                return calls.append(1) or weight

        nn.utils.parametrize.register_parametrization(model[0].requires_grad_(), "weight", Counted())
        calls.clear()
        ops.patch(model)
        model(x)
        assert calls == [1]

    def test_selective_checkpointing_saves_its_products(self, device, x, monkeypatch):
        monkeypatch.setattr(layers, "LEAST_FLOPS_WITH_GRADIENTS", 0)
        model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(64, 64, bias=False), nn.Tanh())))
        ops.patch(model.to(device, torch.bfloat16))
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        with Seen() as seen:
            checkpoint(model, x.requires_grad_(), use_reentrant=False, context_fn=contexts).sum().backward()
        assert seen.names.count("mm") + seen.names.count("gemm") == 9

    def test_under_autocast_a_layer_called_twice_casts_its_weight_once(self, device, x, monkeypatch):
        monkeypatch.setattr(layers, "LEAST_FLOPS_WITH_GRADIENTS", 0)
        ops.patch(layer := nn.Linear(64, 48, bias=False, device=device))
        with torch.profiler.profile() as profile, torch.autocast(device.type, torch.bfloat16):
            assert (layer(x) + layer(x)).dtype is torch.bfloat16
        assert sum(event.name == "aten::_to_copy" for event in profile.events()) == 1

    def test_only_a_large_unaligned_layer_trains_on_our_kernels(self, model, x, monkeypatch):
        ops.patch(unaligned := nn.Linear(64, 47).to(x))
        ops.patch(model.requires_grad_())
        before = calls_by_torch()
        assert "Addmm" in unaligned(x).grad_fn.name() and calls_by_torch() == before + 1
        monkeypatch.setattr(layers, "LEAST_FLOPS_WITH_GRADIENTS", 2 * 12 * 47 * 64)
        assert "Addmm" in model[0](x).grad_fn.name()
        with on_our_kernels(calls=2):
            unaligned(x[:12]).sum().backward()
        assert_right(unaligned.weight.grad, x[:12].double().sum(0).expand(47, 64))

    def test_a_compiled_training_step_has_torchs_own_operators(self, model, x):
        graphs = []
        ops.patch(model.requires_grad_())
        torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(x)
        assert "linear" in graphs[0] and "tilewright" not in graphs[0]

    @pytest.mark.parametrize("wrong", [torch.Tensor.half, lambda x: x[:, :32], lambda x: x[0, 0]])
    def test_errors_are_torchs_own(self, model, x, wrong):
        with pytest.raises(RuntimeError) as expected:
            model(wrong(x))
        ops.patch(model)
        with pytest.raises(RuntimeError) as raised:
            model(wrong(x))
        assert str(raised.value) == str(expected.value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_and_fx_still_take_linear_layers():
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4)
    ops.patch(model)
    for convert in (torch.jit.script, torch.fx.symbolic_trace, partial(torch.jit.trace, example_inputs=x)):
        assert torch.equal(convert(model)(x), model(x))


def test_a_patch_tells_what_it_skipped_and_how_much_it_reaches():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    experts = nn.ParameterDict({"up": torch.ones(8, 4, 4)})
    modules = {"own": Doubled(4, 4, False), "plain": nn.Linear(4, 4, False), "experts": experts, "act": nn.ReLU()}
    model = nn.ModuleDict(modules | {"attention": nn.MultiheadAttention(4, 1, bias=False)})
    with pytest.warns(UserWarning, match=r"(?s)7% of the parameters.*Skipped experts: .*ops\.enable"):
        patch = ops.patch(model)
    assert (list(patch.layers), patch.share) == (["plain"], 16 / 224)
    assert patch.skipped == {
        "own": "it has a forward of its own",
        "experts": "a ParameterDict is no linear layer",
        "attention": "a MultiheadAttention is no linear layer",
        "attention.out_proj": "its parent uses its weight without calling it",
    }
    with pytest.raises(ops.ArgumentTypeError, match="Module to patch, but got Tensor"):
        ops.patch(torch.ones(2))


@pytest.mark.filterwarnings("error")
def test_embeddings_and_lazy_layers_are_no_cause_for_a_warning():
    assert len(ops.patch(nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 4), nn.LazyLinear(2))).layers) == 2


@pytest.mark.filterwarnings("error")
def test_a_model_that_we_quantised_is_no_cause_for_a_warning():
    ops.quantize(model := nn.Sequential(nn.Linear(128, 64, dtype=torch.bfloat16)), "int8")
    assert list(ops.patch(model).skipped) == ["0"]
