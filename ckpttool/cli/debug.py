"""`--debug`, which may stand before a command's name or after it."""

import click


def _note(context: click.Context, _parameter: click.Parameter, is_on: bool) -> None:
    context.meta["debug"] = is_on or context.meta.get("debug", False)


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_note, help="Show a traceback with an error."
)
