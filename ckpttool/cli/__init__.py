"""The `ckpt` command line.

Each subcommand is a module in `commands/`, which calls a function in `ckpttool.jobs` and prints the result. Longer
output is formatted in `views/`. `command` has the shared flags and the exit codes, `terminal` does all the printing,
and `signals` handles Ctrl-C. `live_view` shows a run as it trains, with keys from `keyboard`, and `serving` has the
flag `--serve`.
"""

import atexit
import gc
import importlib

import click

from ckpttool import __version__
from ckpttool.errors import suggest

# The summaries are kept here, so that `ckpt --help` does not have to import the commands.
_SECTIONS = {
    "Any checkpoint": {
        "ls": "List every checkpoint under a folder, by run and step.",
        "inspect": "Show what a checkpoint holds.",
        "verify": "Check a checkpoint for damage.",
        "convert": "Convert to safetensors, PyTorch or DeepFaceLab's files.",
        "diff": "Show how two checkpoints differ.",
        "average": "Average the weights of several checkpoints.",
        "report": "Write an HTML report on a checkpoint.",
    },
    "Repair and history": {
        "repair": "Recover as much of a damaged model as possible.",
        "snapshot": "Save a verified copy in the model's history.",
        "log": "List snapshots, kept saves and autobackups.",
        "restore": "Go back to an entry in the history.",
        "prune": "Delete old history entries, or a run's old checkpoints.",
        "watch": "Check and back up each save while DeepFaceLab trains.",
    },
    "Training": {
        "resume-train": "Continue training a model from exactly where it stopped.",
        "init": "Create a new, untrained model.",
        "edit": "Change options, names or whole parts.",
        "grow": "Make a larger model from a trained one.",
        "devices": "Show the GPUs and what to install for them, or test one.",
        "demo": "Run the main commands on a tiny model.",
    },
    "Using a model": {
        "predict": "Run models on faces or arrays.",
        "eval": "Score models on held-out samples, and find the best.",
        "export": "Write a .dfm for DeepFaceLive, or ONNX.",
    },
}
_SUMMARIES = {name: summary for section in _SECTIONS.values() for name, summary in section.items()}


def _note_debug(context: click.Context, _parameter: click.Parameter, is_on: bool) -> None:
    """Record --debug, which may come before or after the command's name."""
    context.meta["debug"] = is_on or context.meta.get("debug", False)


debug_option = click.option(
    "--debug",
    is_flag=True,
    expose_value=False,
    callback=_note_debug,
    help="Show a traceback with an error, and the engine's log.",
)


class _Commands(click.Group):
    """The group of subcommands. It imports only the one that runs."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name in _SUMMARIES:
            command: click.Command = importlib.import_module(f"{__name__}.commands.{name.replace('-', '_')}").command
            command.short_help = _SUMMARIES[name]  # for zsh and fish, which show it while completing
            return command
        if context.resilient_parsing or name.startswith("-"):
            return None
        raise click.UsageError(f"There is no command {name!r}. {suggest(name, _SUMMARIES)}", context)

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _SUMMARIES))
        for title, summaries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="ckpt")
@debug_option
def main() -> None:
    """Inspect, convert and check model checkpoints. Repair, train and export DeepFaceLab's models.

    `ckpt COMMAND --help` has examples, and `ckpt demo` shows it at work.
    """


def run() -> None:
    """Run `ckpt` with the process's arguments. This is the entry point of the installed program."""
    # Imports and graph building create many objects and little garbage. By default, the garbage collector would spend
    # a tenth of a short command's time on scanning them.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # On Windows, click would expand wildcards in every argument, even that of --match. `command.PATH` expands paths.
    main(prog_name="ckpt", windows_expand_args=False)
