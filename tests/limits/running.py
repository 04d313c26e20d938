from click.testing import CliRunner

from ckpttool.cli import main


def run(*arguments):
    """As the `ckpt` fixture, but another process can call it, and any exit code will do."""
    result = CliRunner().invoke(main, list(map(str, arguments)))
    return result.exit_code, result.stdout, result.stderr
