"""Matrix Market files, and 10x directories, which hold one with its genes and barcodes.

pyarrow parses the entries: SciPy's parser reads `2,75` as 2 and `1e+05` as 1, and crashes on a NUL byte.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import csv

from gpupca.errors import InputError
from gpupca.sources.files.arrow import from_strings, to_numpy
from gpupca.sources.files.genes import BARCODE, name_genes
from gpupca.sources.files.matrix import MatrixShard, RowReader
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import (
    OpenOptions,
    ReadContext,
    Shard,
    check_memory_budget,
    select_member,
    wrap_read_errors,
)
from gpupca.sources.files.sparse import Entries, get_entries_per_run, sort_by_sample
from gpupca.sources.files.tables.lines import Text, collapse_spaces, read_line_batches

_DTYPES = {
    "real": np.float64,
    "double": np.float64,
    "pattern": np.float64,
    "integer": np.int64,
    "unsigned-integer": np.uint64,
    "complex": np.complex128,
}
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_BANNER = re.compile(
    rf"%?%matrixmarket\s+matrix\s+(coordinate|array)\s+({'|'.join(_DTYPES)})\s+({'|'.join(_MIRROR_SIGNS)})"
)
_MAX_GZIP_RATIO = 1032


def open_shard(file: File, options: OpenOptions) -> Shard:
    return MatrixMarketShard(file, options)


class MatrixMarketShard(MatrixShard):
    expensive_to_parse = True

    def __init__(self, file: File, options: OpenOptions) -> None:
        children = file.list_children() if file.is_directory() else [file]
        matrices = {child.name: child for child in children if child.format == "mtx"}
        self._matrix = matrix = matrices[select_member(file, "matrix", matrices, options.key)]
        genes, self._barcodes = _find_sibling(matrix, "features|genes"), _find_sibling(matrix, "barcodes")
        self._members = [member for member in (matrix, genes, self._barcodes) if member]
        is_10x = self._read_header() or len(self._members) > 1
        super().__init__(file, self._shape, np.dtype(_DTYPES[self._field]), is_10x or options.transposed)
        if self._is_dense:
            rows, columns = self._shape
            subject = f"{matrix}, of {rows:,} x {columns:,} values,"
            check_memory_budget(
                subject, 8 * rows * columns * (1 + abs(self._mirror_sign)), options.budget, "save it as .npy"
            )
        else:
            max_text_bytes = matrix.get_size() * (_MAX_GZIP_RATIO if matrix.compressed else 1)
            if len("1 1\n") * self._entry_count > max_text_bytes:
                raise self._make_count_error(f"only {matrix.get_size():,} bytes")
            self.mark_sparse(self._entry_count * (1 + abs(self._mirror_sign)), options.budget)
        if genes:
            fields = [line.split("\t") for line in _read_names(genes, self.width, "rows")]
            columns_by_index = list(zip(*fields, strict=False))  # id, symbol and type, or the first of these
            ids, symbols, kinds = (*columns_by_index, (), ())[:3]
            name_genes(self, symbols or ids, kinds, ids if symbols else ())
        if self._barcodes:
            self.extra_label_types = {BARCODE: pa.string()}
        if not self.transposed:
            self.notes.append(
                f"The rows of {matrix} are the samples; if it is genes by cells, use --features rows."
            )

    def _read_header(self) -> bool:
        """Parse the banner and the size line, and return whether Cell Ranger wrote them."""
        with self._matrix.open_decompressed() as stream:
            line = stream.readline(1024).decode("utf-8-sig", "replace")
            if not (banner := _BANNER.fullmatch(line.strip().lower())):
                raise InputError(
                    f"{self._matrix}, line 1: {line[:60]!r} is not a Matrix Market banner such as "
                    "'%%MatrixMarket matrix coordinate real general'; copy or save it again."
                )
            self._first_line, is_10x = 3, False
            while (sizes := stream.readline(1 << 20)).lstrip().startswith(b"%") or sizes.isspace():
                self._first_line, is_10x = self._first_line + 1, is_10x or sizes.startswith(b"%metadata_json")
        self._is_dense, self._field, self._mirror_sign = (
            banner[1] == "array",
            banner[2],
            _MIRROR_SIGNS[banner[3]],
        )
        numbers = [int(word) if word.isdigit() and len(word) < 19 else -1 for word in sizes.split()]
        if (
            len(numbers) != 3 - self._is_dense
            or min(numbers) < 0
            or (self._mirror_sign and numbers[0] != numbers[1])
        ):
            raise InputError(
                f"{self._matrix}, line {self._first_line - 1}: {sizes[:60].decode(errors='replace')!r} is not the "
                f"size of a {banner[3]} {banner[1]} matrix; copy or save it again."
            )
        self._shape = rows, columns = numbers[0], numbers[1]
        dense_count = rows * (rows + self._mirror_sign) // 2 if self._mirror_sign else rows * columns
        self._entry_count = dense_count if self._is_dense else numbers[2]
        return is_10x

    def get_member_files(self) -> list[File]:
        return self._members

    def compute_fingerprint(self) -> list[object]:
        return [[member.name, member.compute_fingerprint()] for member in self._members]

    def _make_count_error(self, actual: str) -> InputError:
        return InputError(
            f"{self._matrix} is truncated or damaged: its header promises {self._entry_count:,} entries, and "
            f"it has {actual}; copy or save it again."
        )

    @contextlib.contextmanager
    def open_rows(self, context: ReadContext) -> Iterator[RowReader]:
        barcodes = self._barcodes and from_strings(_read_names(self._barcodes, self.n_rows, "columns"))

        def read_labels(start: int, stop: int) -> dict[str, pa.Array]:
            return {BARCODE: barcodes[start:stop]} if barcodes else {}

        if self._is_dense:
            values = self._read_dense(context)
            yield RowReader(
                self.get_dense_boundaries(context), lambda start, stop: values[start:stop], read_labels
            )
        else:
            with sort_by_sample(self, self._iter_entries(context), context) as reader:
                yield replace(reader, read_labels=read_labels)

    def _read_dense(self, context: ReadContext) -> np.ndarray:
        """(n, d) values. The file lists them by column, and only the lower triangle if it is symmetric."""
        stored, count = np.empty(self._entry_count, self.dtype), 0
        for (values,) in self._iter_fields(context):
            stored[count : count + len(values)] = values
            count += len(values)
        if self._mirror_sign:
            is_stored = ~np.tri(self.width, k=-1 if self._mirror_sign > 0 else 0, dtype=bool)
            triangle, stored = stored, np.zeros(self._shape, self.dtype)
            stored[is_stored] = triangle
            triangle *= self._mirror_sign
            stored.T[is_stored] = triangle
        by_column = stored.reshape(self._shape[::-1])
        return by_column if self.transposed else by_column.T

    def _iter_entries(self, context: ReadContext) -> Iterator[Entries]:
        for rows, columns, *stored in self._iter_fields(context):
            samples, features = (columns - 1, rows - 1) if self.transposed else (rows - 1, columns - 1)
            values = stored[0] if stored else np.ones(len(rows))
            yield samples, features, values
            if self._mirror_sign:
                is_mirrored = samples != features
                yield features[is_mirrored], samples[is_mirrored], self._mirror_sign * values[is_mirrored]

    def _iter_fields(self, context: ReadContext) -> Iterator[list[np.ndarray]]:
        """For each batch of lines, one array per field."""
        count, size = 0, 8 * get_entries_per_run(context)
        with self._matrix.open_decompressed() as stream:
            for line, text in read_line_batches(self._matrix, stream, size, self._first_line):
                context.raise_if_cancelled()
                fields = self._parse_batch(line, text)
                count += len(fields[0])
                if count <= self._entry_count:
                    yield fields
        if count != self._entry_count:
            raise self._make_count_error(f"{count:,}")

    def _parse_batch(self, line: int, text: Text) -> list[np.ndarray]:
        """The fields of `text`, which starts at `line`. If it is invalid, bisect it to find the first such line."""
        with contextlib.suppress(ValueError):
            return self._parse_fields(text)
        lines = text.splitlines(keepends=True)
        while len(lines) > 1:
            half = len(lines) // 2
            try:
                self._parse_fields(b"".join(lines[:half]))
                line, lines = line + half, lines[half:]
            except ValueError:
                lines = lines[:half]
        indices = "" if self._is_dense else "a row up to {:,}, a column up to {:,} and ".format(*self._shape)
        value = "no value" if self._field == "pattern" else f"one {self._field} value"
        raise InputError(
            f"{self._matrix}, line {line}: {lines[0].strip()[:60].decode(errors='replace')!r} is not "
            f"{indices}{value}, as the header declares; correct the line or the header, or copy the file "
            "again if it is truncated."
        )

    def _parse_fields(self, text: Text) -> list[np.ndarray]:
        """Raises ValueError unless every line is an entry, a comment or empty."""
        dtypes = [] if self._is_dense else [np.dtype(np.int64)] * 2
        dtypes += [self.dtype] if self._is_dense or self._field != "pattern" else []
        try:
            fields = _read_columns(text, dtypes)
        except pa.ArrowInvalid:  # aligned columns, comments, Fortran's 2.5D+02, or integers such as R's 1e+05
            text = collapse_spaces(re.sub(rb"(?m)^[ \t]*%.*", b"", text)).translate(
                bytes.maketrans(b"dD", b"ee")
            )
            try:
                fields = _read_columns(text, dtypes)
            except pa.ArrowInvalid:
                fields = list(
                    map(_cast_exactly, _read_columns(text, [np.dtype(np.float64)] * len(dtypes)), dtypes)
                )
        for indices, size in zip(fields, () if self._is_dense else self._shape, strict=False):
            if len(indices) and not 1 <= indices.min() <= indices.max() <= size:
                raise ValueError("index out of range")
        return fields


def _read_columns(text: Text, dtypes: list[np.dtype]) -> list[np.ndarray]:
    if not text or text.isspace():
        return [np.empty(0, dtype) for dtype in dtypes]
    types = {str(index): pa.from_numpy_dtype(dtype) for index, dtype in enumerate(dtypes)}
    table = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(column_names=list(types)),
        csv.ParseOptions(delimiter=" ", quote_char=False),
        csv.ConvertOptions(column_types=types, null_values=["NA"] if dtypes[-1].kind == "f" else []),
        pa.system_memory_pool(),
    )
    if len(dtypes) > 1 and table[0].null_count + table[1].null_count:
        raise ValueError("missing index")
    return [np.concatenate(list(map(to_numpy, column.chunks))) for column in table.columns]


def _cast_exactly(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        in_range = (abs(values) < 2**53) & ((values >= 0) | (dtype.kind == "i"))
        if not in_range.all() or (values % 1).any():
            raise ValueError("not an integer")
    return values.astype(dtype, copy=False)


def _find_sibling(matrix: File, kind: str) -> File | None:
    """For a `matrix` named PREFIXmatrix.mtx, the file PREFIXbarcodes.tsv, or that of another `kind`."""
    match = re.fullmatch(r"(.*)matrix\.mtx(\.gz)?", matrix.name, re.IGNORECASE)
    if match is None:
        return None
    pattern = re.compile(rf"{re.escape(match[1])}({kind})\.tsv(\.gz)?", re.IGNORECASE)
    return next((file for file in matrix.get_parent().list_children() if pattern.fullmatch(file.name)), None)


def _read_names(file: File, expected_count: int, axis: str) -> list[str]:
    with wrap_read_errors(file), file.open_decompressed() as stream:
        lines = stream.read().decode("utf-8-sig").rstrip().splitlines()
    if len(lines) != expected_count:
        raise InputError(
            f"{file} has {len(lines):,} lines and the matrix beside it has {expected_count:,} {axis}. They "
            "should agree, with genes in rows and cells in columns; check that the files belong together."
        )
    return lines
