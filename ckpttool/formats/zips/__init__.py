"""Zip archives, read where they are. Nothing is ever unpacked to disk."""

from ckpttool.formats.zips.archive import Archive, open_archive
from ckpttool.formats.zips.paths import ZipPath

__all__ = ["Archive", "ZipPath", "open_archive"]
