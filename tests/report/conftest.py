import pytest

from tests.report.pages import Page


@pytest.fixture
def report(ckpt, tmp_path):
    def write(path, *flags):
        output = tmp_path / "page.html"
        ckpt("report", path, "--output", output, "--force", *flags)
        return Page(output)

    return write
