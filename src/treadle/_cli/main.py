"""The entry point of `treadle`: the global options, signals, error messages and exit codes."""

import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import typer

from treadle._cli import explain_command, inspection_commands, model_commands, track_command, training_commands
from treadle._cli.arguments import downloads
from treadle._cli.failures import describe_machine_failure
from treadle._cli.user_recipe import import_recipe
from treadle._commands import command_clock
from treadle._output import fill_closed_descriptors, guard_stream, guarded_streams, print_to_stderr
from treadle._run.text import printable
from treadle._version import __version__
from treadle.errors import (
    MismatchError,
    NonFiniteError,
    PeerError,
    RunError,
    TreadleError,
    TreadleWarning,
    is_launched,
    is_rank_zero,
)

_COMMANDS_THAT_WRITE_FILES = ("train", "resume", "sweep", "slim", "predict", "track", "explain", "export", "report")
"""These commands need no terminal. The result of any other is what it prints."""

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"treadle {__version__}")
        raise typer.Exit


@app.callback()
def treadle(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
    recipe: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            envvar="TREADLE_RECIPE",
            help="Your own recipe: a Python file, or a folder with a recipe.py.",
        ),
    ] = None,
) -> None:
    """Train a model from your own files, in a run that you can kill.

    Try `treadle train classify digits`. `treadle train --help` lists every setting.
    """
    if context.invoked_subcommand in _COMMANDS_THAT_WRITE_FILES:
        guard_stream(sys.stdout).waits_for_reader = False
        if hasattr(signal, "SIGHUP") and not is_launched():  # `torchrun` passes it on, and then kills its ranks
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
    elif sys.stdout is None:
        raise RunError("Standard output is closed, so the result would be lost.")
    if recipe:
        import_recipe(recipe)


for group in (training_commands, model_commands, track_command, explain_command, inspection_commands):
    app.add_typer(group.app)


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _checking_printed_result() -> Iterator[None]:
    """A command whose result is its standard output must not end well if that was lost."""
    stdout = guard_stream(sys.stdout)
    stdout.failure = None
    stdout.waits_for_reader = True
    try:
        yield
    except SystemExit as ending:  # which is how typer always ends
        stdout.flush()
        if not ending.code and stdout.waits_for_reader and stdout.failure:
            raise RunError(f"Cannot write the result to standard output: {stdout.failure}.") from None
        raise
    finally:
        stdout.waits_for_reader = False


def _shorten_warnings() -> None:
    """Show Treadle's warnings without a file and a line number."""
    default_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *rest: Any) -> str:
        if category is TreadleWarning:
            return f"Warning: {printable(str(message))}\n"
        return default_format(message, category, *rest)

    warnings.formatwarning = format_warning  # type: ignore[assignment]


def main() -> None:
    """Run the command. It exits with 1 if training or `verify` failed, and with 2 for a problem with its input."""
    command_clock.start()
    # The loader's workers are the parallelism, and OpenCV's pool does not survive a fork.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what matters is raised
    _shorten_warnings()
    for name in ("SIGTERM", "SIGUSR1"):  # outside the loop, which has handlers of its own, there is nothing to save
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _exit_on_signal)
    fill_closed_descriptors()
    try:
        with guarded_streams(), _checking_printed_result(), downloads:
            app(prog_name="treadle")
    except Exception as error:
        cause = str(error) if isinstance(error, TreadleError) else describe_machine_failure(error)
        if cause is None:
            raise
        if not is_rank_zero():
            time.sleep(3)  # if rank 0 has the same to say, `torchrun` ends this one first
        print_to_stderr(f"Error: {printable(cause)}")
        sys.exit(1 if isinstance(error, (MismatchError, NonFiniteError, PeerError)) else 2)
