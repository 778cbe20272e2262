"""The command line. A command's module imports the library only when the command runs."""

import signal
import sys
import threading
from importlib import import_module
from typing import Any, NoReturn

import click

from patchfold import __version__
from patchfold.cli.messages import ARGUMENTS_KEY, rewrite_parameters_as_flags
from patchfold.errors import PatchfoldError, UsageError

#: Each command is defined by the function of that name in the module of that name.
COMMANDS = (
    *("embed", "append", "update", "delete", "apply", "export", "info", "schema", "verify"),
    *("explore", "groups", "report", "tune", "graph", "align", "demo"),
)
INTERRUPTED_MESSAGE = "Interrupted. Run the same command again to resume."


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which is handled like Ctrl-C."""


def _raise_terminated(*_: object) -> NoReturn:
    raise _Terminated


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS_KEY] = tuple(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, _raise_terminated)
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, previous_handler))
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _exit_with_error(error.format_message(), 2)
        except PatchfoldError as error:
            message = rewrite_parameters_as_flags(
                str(error), ctx.invoked_subcommand or "", ctx.meta[ARGUMENTS_KEY]
            )
            _exit_with_error(message, 2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            _exit_with_error(
                "Out of memory. Lower --memory, --workers or --landmarks, or use a larger machine.", 1
            )
        except KeyboardInterrupt as error:
            signal_number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
            _exit_with_error(INTERRUPTED_MESSAGE, 128 + signal_number)


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_code)


@click.group(
    cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="patchfold")
def main() -> None:
    """Out-of-core dimensionality reduction: manifold learning on data larger than memory.

    Start with `patchfold demo`, or `patchfold embed INPUT -o STORE`.
    """
