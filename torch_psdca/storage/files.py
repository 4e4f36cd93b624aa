"""Writes a file so that a crash cannot damage it, and reads one so that damage is noticed."""

import os
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch


def write(path: Path, content: dict[str, Any]) -> None:
    """Replace the file at `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.psdca-partial")
    had_checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)
        with draft.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, raised while handling the real one.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise cause or error from None
        message = f"{cause.strerror or cause}. The last checkpoint is intact"
        raise OSError(cause.errno, message, str(path)) from error
    finally:
        torch.serialization.set_crc32_options(had_checksums)
        draft.unlink(missing_ok=True)


def read(path: Path, keys: tuple[str, ...]) -> list[Any]:
    """What the file holds under these keys."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _require_checksums(archive)
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
            return [content[key] for key in keys]
        except (
            pickle.UnpicklingError,
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint written by fit. Choose another path"
            ) from error


def _require_checksums(archive: zipfile.ZipFile) -> None:
    """`torch.load` does not read them. A file that was saved without any has only zeros."""
    if any(entry.CRC for entry in archive.infolist()):
        damaged = archive.testzip()
        if damaged:
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
