"""The `tilewright` command. Each subcommand is the function, or Typer app, of its own name in `commands/`."""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import typer

from tilewright.kernels.errors import ArgumentError, TilewrightError

COMMANDS = ("tune", "bench", "sweep", "shapes", "explain", "warmup", "store", "dashboard", "layout", "doctor")
USER_MISTAKE = 2
_UsageError: Any = typer.BadParameter.__base__  # click's, which some releases of typer import and others carry inside


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Autotuned GEMM operators for PyTorch.")(lambda: None)
    for name in names:
        command = getattr(import_module(f"tilewright.tuner.commands.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line and returns its exit status. Only the command that was named is imported."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # a source line tells a user nothing
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the terminal's character set
        sys.stdout.reconfigure(errors="backslashreplace")
    app = build_app(words[:1] if words[0] in COMMANDS else COMMANDS)
    try:
        return app(_without_stray_urls(words), prog_name="tilewright", standalone_mode=False) or 0
    except TilewrightError as error:
        return _refuse(str(error))
    except _UsageError as error:
        return _refuse(error.format_message())


def _without_stray_urls(words: list[str]) -> list[str]:
    """A URL may hold a password, which any other argument would repeat in an error or in the name of a file."""
    checked: list[str] = []
    for word in words:
        if word.startswith("--storage="):  # as one word, an option that lacks its value would take all of it
            checked += word.split("=", 1)
        elif "://" in word and checked[-1:] != ["--storage"]:
            raise ArgumentError("Expected a database only after --storage, but got a URL elsewhere.")
        else:
            checked.append(word)
    return checked


def _refuse(message: str) -> int:
    print("error:", " ".join(message.split()), file=sys.stderr)
    return USER_MISTAKE
