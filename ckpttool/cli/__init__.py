"""The `ckpt` command. Each subcommand is a module in `commands`, and what they show is in `views`."""

import importlib
import pkgutil

import click

from ckpttool import __version__
from ckpttool.cli import commands
from ckpttool.cli.command import debug_option


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, context: click.Context) -> list[str]:
        return [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(context):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="ckpt")
@debug_option
def main() -> None:
    """Inspect, convert and resume-train model checkpoints. To see it work, run `ckpt demo`."""
