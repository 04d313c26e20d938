"""The flag `--serve`, which `resume-train` and `watch` share."""

from typing import TYPE_CHECKING

import click

from ckpttool.cli.terminal import err

if TYPE_CHECKING:
    from ckpttool.web.server import PageServer

serve_option = click.option(
    "--serve", metavar="[HOST:]PORT", help="Show previews and loss curves in a browser. Port 0 takes a free one."
)


def open_server(address: str | None) -> "PageServer | None":
    """Take the port until the command ends, if `--serve` was given."""
    if address is None:
        return None
    from ckpttool.web.server import PageServer  # imports Starlette and Uvicorn

    return click.get_current_context().with_resource(PageServer(address))


def announce(server: "PageServer | None") -> None:
    """Print the page's address on one line, so that it can be clicked."""
    if server and server.url:
        err.print(f"Follow it at {server.url}", soft_wrap=True)
