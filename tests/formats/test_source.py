"""Reading a file's bytes, with and without holding it open."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context

import numpy as np
import pytest
from safetensors.numpy import save_file

from ckpttool import DamageError, diff, verify
from ckpttool.formats.source import Source, holding_files

DATA = np.random.default_rng(0).bytes(1 << 16)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "file").write_bytes(DATA)
    return path


@pytest.fixture
def opened(monkeypatch):
    """Every stream that a path opens from now on."""
    streams, original = [], io.open

    def tracked(*arguments, **options):
        streams.append(original(*arguments, **options))
        return streams[-1]

    monkeypatch.setattr(io, "open", tracked)
    return streams


def streamed(source, offset, length):
    return b"".join(chunk.tobytes() for chunk in source.chunks(offset, length))


def test_a_held_file_keeps_its_bytes_when_it_is_replaced(file, tmp_path):
    (new := tmp_path / "new").write_bytes(b"another save")
    with holding_files():
        source = Source.at(file)
        with holding_files():
            assert source.read(0, 4) == DATA[:4]
        new.replace(file)
        assert streamed(source, 0, len(DATA)) == source.read(0, len(DATA) + 1) == DATA
        assert Source.at(file).read(0, 99) == b"another save"
    with pytest.raises(DamageError, match="changed while it was read"):
        source.read(0, 4)


@pytest.mark.parametrize("block", [holding_files, nullcontext])
@pytest.mark.parametrize("read", [streamed, Source.read])
def test_a_change_in_place_is_refused(file, block, read):
    with block():
        source = Source.at(file)
        assert read(source, 4, 4) == DATA[4:8]
        file.write_bytes(DATA[1:])
        with pytest.raises(DamageError, match="changed while it was read"):
            read(source, 4, 4)


@pytest.mark.parametrize("is_windows", [False, True])
def test_threads_share_one_descriptor(file, opened, monkeypatch, is_windows):
    if is_windows:
        monkeypatch.delattr(os, "preadv", raising=False)
    source, offsets = Source.at(file), range(0, len(DATA), 32)
    with holding_files(), ThreadPoolExecutor(4) as pool:
        pieces = [pool.submit(copy_context().run, streamed, source, offset, 32) for offset in offsets]
    assert b"".join(piece.result() for piece in pieces) == DATA
    assert [stream.closed for stream in opened] == [True]


def test_no_more_files_are_held_than_a_process_may_have(tmp_path, opened):
    for number in range(300):
        (tmp_path / str(number)).write_text(str(number))
    with holding_files():
        assert [int(Source.at(tmp_path / str(number)).read(0, 9)) for number in range(300)] == list(range(300))
        assert sum(not stream.closed for stream in opened) == 128
    assert all(stream.closed for stream in opened)


@pytest.mark.parametrize("size", [4, 40_000])
@pytest.mark.parametrize("command", [verify, lambda path: diff(path, path)])
def test_a_file_is_not_opened_again_for_each_tensor(tmp_path, opened, command, size):
    counts = []
    for tensors in (2, 20):
        save_file({str(n): np.ones(size, "f4") for n in range(tensors)}, path := tmp_path / f"{tensors}.safetensors")
        opened.clear()
        command(path)
        counts.append(len(opened))
        assert all(stream.closed for stream in opened)
    assert counts[0] == counts[1] > 0
