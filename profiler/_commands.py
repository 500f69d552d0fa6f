"""The `shoehorn` command. Its subcommands join through entry points, so it imports none of them."""

import io
import sys
from importlib.metadata import entry_points
from typing import Any

import click

from ._errors import UnsupportedError

_GROUP = "shoehorn.commands"


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # A pipe on Windows has the locale's encoding, which may lack a name's letters.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")
        # On Windows click expands patterns and variables, but a script's arguments are its own.
        return super().main(*args, windows_expand_args=sys.argv[1:2] != ["run"], **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(entry_points(group=_GROUP).names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return next((point.load() for point in entry_points(group=_GROUP, name=cmd_name)), None)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ValueError, MemoryError, UnsupportedError) as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{where}{error.strerror or error}.") from None


@click.group(cls=_Commands)
@click.version_option(package_name="jax-shoehorn")
def main() -> None:
    """Train within a memory budget, and see where the bytes go."""
