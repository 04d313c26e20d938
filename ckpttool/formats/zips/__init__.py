"""Zip archives, read in place. Nothing is ever unpacked to disk.

`archive.py` reads the directory, and `member.py` one file. `writer.py` writes a zip as a stream.
"""

from ckpttool.formats.zips.archive import Archive, ZipPath, open_archive

__all__ = ["Archive", "ZipPath", "open_archive"]
