from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilewright.operators as ops
from tilewright.operators import prepare, settings


def test_a_block_changes_this_thread_alone_and_nests():
    with ops.options(pdl=False, sm_limit=8), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), ops.options(sm_limit=None):
            assert (settings.current().pdl, settings.current().sm_limit) == (False, None)
            raise KeyError
        assert settings.current().sm_limit == 8
        assert pool.submit(settings.current).result().pdl
        assert ops.GlobalOptions().pdl
    assert settings.current().pdl


def test_global_options_are_one_for_all_threads_and_show_through_a_block():
    saved = ops.GlobalOptions().save()
    with ops.options(pdl=False), ThreadPoolExecutor(1) as pool:
        assert not settings.current().frozen
        ops.GlobalOptions().frozen = True
        assert settings.current().frozen
        assert pool.submit(settings.current).result().frozen
    ops.GlobalOptions().restore(saved)
    assert ops.GlobalOptions().save() == saved


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"fall_back": False}, "one of the options home, fallback"),
        ({"fallback": "false"}, "True or False"),
        ({"sm_limit": 0}, "positive integer"),
        ({"sm_limit": True}, "positive integer"),
        ({"home": 3}, "a path or None"),
    ],
)
def test_a_wrong_option_changes_none(wrong, message):
    with pytest.raises(ops.TilewrightError, match=message):
        ops.GlobalOptions().restore({"pdl": False, **wrong})
    with pytest.raises(ops.TilewrightError, match=message), ops.options(pdl=False, **wrong):
        pass
    assert settings.current().pdl


def test_the_environment_gives_the_defaults(monkeypatch):
    for name, text in {"HOME": "~/kernels", "FALLBACK": "0", "FROZEN": " True ", "SM_LIMIT": "120", "PDL": ""}.items():
        monkeypatch.setenv(f"TILEWRIGHT_{name}", text)
    settings.in_force.clear()
    changed = {"home": Path.home() / "kernels", "fallback": False, "frozen": True, "sm_limit": 120, "precompile": False}
    assert ops.GlobalOptions().save() == {"fast_launch": True, "pdl": True, "batch_invariant": False, **changed}


def test_a_wrong_variable_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TILEWRIGHT_FROZEN", "maybe")
        settings.in_force.clear()
        with pytest.raises(ops.ArgumentError, match="TILEWRIGHT_FROZEN to be true or false, but got 'maybe'"):
            settings.current()


@pytest.mark.usefixtures("both_launches")
def test_only_a_fast_launch_is_prepared_once(grids, x, weight):
    for _ in range(3):
        ops.linear(x, weight)
    assert len(grids) == (1 if ops.GlobalOptions().fast_launch else 3)


@pytest.mark.usefixtures("kernels_only")
def test_a_changed_option_reaches_a_launch_that_was_already_prepared(monkeypatch, x, weight):
    seen, bind = [], prepare.bind
    monkeypatch.setattr(prepare, "bind", lambda *given, **options: seen.append(options) or bind(*given, **options))
    ops.linear(x, weight)
    ops.GlobalOptions().pdl = False
    ops.linear(x, weight)
    with ops.options(sm_limit=2):
        ops.linear(x, weight)
    assert [(options["pdl"], options["sm_limit"]) for options in seen] == [(True, None), (False, None), (False, 2)]
