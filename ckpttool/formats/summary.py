"""The `summary.txt` beside a model: the only copy of its options once `data.dat` is lost."""

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.data_dat import stored_iteration
from ckpttool.formats.sink import Sink
from ckpttool.text import printable


def write_summary(checkpoint: Checkpoint, full_name: str, sink: Sink) -> None:
    heading = {"Model name": printable(full_name), "Current iteration": str(stored_iteration(checkpoint))}
    options = {printable(key): printable(str(value)) for key, value in checkpoint.options.items()}
    key_width = max(map(len, [*heading, *options])) + 1
    value_width = max(map(len, [*heading.values(), *options.values()])) + 1
    width = key_width + len(": ") + value_width

    def entries(section: dict[str, str]) -> list[str]:
        return [f"{key:>{key_width}}: {value}" for key, value in section.items()]

    name, iteration = entries(heading)
    body = ["", name, "", iteration, "", " Model Options ".center(width, "-"), "", *entries(options), ""]
    lines = [" Model Summary ".center(width, "="), *body, "=" * width]
    sink.write("\n".join(f"=={line:<{width}}==" for line in lines).encode())
