"""Read a large text file as consecutive pieces, in memory that does not grow with its length."""

import csv
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.header import TOP_ROW_COUNT
from tsdiff_runtime.io.tables.model_input import build_options
from tsdiff_runtime.io.tables.observed import read_observed
from tsdiff_runtime.io.tables.text import propose_layout
from tsdiff_runtime.observed import ObservedRecording

PIECE_BYTES = 4 * 2**20
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


class UnsplittableFileError(Exception):
    """The pieces of a file cannot be read separately, so it must be read whole."""


def read_observed_pieces(
    source: Any, schema: Schema, report_note: Callable[[str], object]
) -> Iterator[list[ObservedRecording]]:
    """Yield what `read_observed` returns for each piece of `source`. Only a large text file has several.

    A machine's rows may continue in the next piece. The caller checks that they do so in order of time.
    """
    header = _read_header_bytes(Path(source), schema) if isinstance(source, str | os.PathLike) else None
    if header is None:
        yield read_observed(source, schema, report_note=report_note)
        return
    path = Path(source)
    body_size = path.stat().st_size - len(header)
    piece_size = math.ceil(body_size / math.ceil(body_size / PIECE_BYTES))  # so that the last is not tiny
    try:
        with path.open("rb") as file, tempfile.TemporaryDirectory() as directory:
            piece_path = Path(directory, path.name)
            file.seek(len(header))
            while content := file.read(piece_size) + file.readline():
                if content.count(b'"') % 2:
                    raise UnsplittableFileError  # within a quoted cell
                piece_path.write_bytes(header + content)
                del content
                yield read_observed(
                    piece_path,
                    schema,
                    report_note=lambda note: report_note(note.replace(str(piece_path), str(path))),
                )
    except (TsdiffError, OSError) as error:  # the whole file may be readable, or give the true row number
        raise UnsplittableFileError from error


def _read_header_bytes(path: Path, schema: Schema) -> bytes | None:
    """Return the lines above the data, or None if the file is small or needs to be read whole."""
    # Resampling holds a reading until the next one, which may be in another piece.
    if (schema.layout and schema.layout.resampled) or path.suffix.lower() not in TEXT_SUFFIXES:
        return None
    options = build_options(schema)
    try:
        if not path.is_file() or path.stat().st_size <= PIECE_BYTES:
            return None
        with path.open("rb") as file:
            lines = list(
                islice(iter(lambda: file.readline(PIECE_BYTES // TOP_ROW_COUNT), b""), TOP_ROW_COUNT)
            )
        texts = [line.decode(options.encoding or "utf-8").lstrip("\ufeff") for line in lines]
        line_count = propose_layout(str(path), texts, options, schema, False)[2].data_start
    except (TsdiffError, OSError, UnicodeError, csv.Error):  # reading the whole file reports the cause
        return None
    is_regular = all(text.endswith("\n") and text.count('"') % 2 == 0 for text in texts)
    return b"".join(lines[:line_count]) if is_regular and line_count < len(lines) else None
