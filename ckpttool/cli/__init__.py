"""The `ckpt` command: one thin module a command, with what they show in `views`."""

import click

from ckpttool import __version__
from ckpttool.cli import convert, demo, init, inspect, resume_train
from ckpttool.cli.command import debug_option


@click.group(
    commands=[inspect.command, convert.command, resume_train.command, init.command, demo.command],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="ckpt")
@debug_option
def main() -> None:
    """Inspect, convert and resume-train model checkpoints. To see it work, run `ckpt demo`."""
