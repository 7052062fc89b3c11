"""Writers for every format, each through the library that users write it with."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
import scipy.sparse

from tests.reference import make_gaussian, to_numpy

# Eighths survive every format exactly, and the zeros give sparse formats something to leave out.
X = np.where(make_gaussian(300, 6, 1) > 0, np.round(make_gaussian(300, 6) * 40) / 8, 0).astype(np.float32)
NAMES = list("abcdef")


def read_matrix(source, max_bytes=1 << 20):
    return np.concatenate([to_numpy(chunk.data) for chunk in source.iter_chunks(max_bytes)])


def read_labels(source, max_bytes=1 << 20):
    return pa.concat_tables(chunk.labels for chunk in source.iter_chunks(max_bytes)).to_pydict()


def write_content(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def format_table(data, separator=",", names=NAMES):
    return "".join(separator.join(map(str, row)) + "\n" for row in [names, *data.tolist()])


def make_list_array(data):
    return pa.ListArray.from_arrays(np.arange(len(data) + 1, dtype="i4") * data.shape[1], data.ravel())


def write_hdf5(path, data, **options):
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("group/vectors", data=data, **options)


def write_zarr(path, data):
    import zarr

    zarr.create_array(str(path), data=data, chunks=(max(64, len(data) // 100), 4 * data.shape[1] // 5))


def write_h5ad(path, data):
    import anndata

    anndata.AnnData(data).write_h5ad(path)


def write_safetensors(path, data):
    from safetensors.numpy import save_file

    save_file({"vectors": data}, path)


def write_xlsx(path, sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def write_fvecs(path, data):
    np.c_[np.full(len(data), data.shape[1], "<i4").view("<f4"), data].tofile(path)


def write_10x(path, data, kinds=None):
    n, d = data.shape
    path.mkdir()
    with gzip.open(path / "matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.csc_array(data.T), symmetry="general")
    genes = "".join(f"ENSG{j}\tG{j // 2}\t{kinds[j] if kinds else 'Gene Expression'}\n" for j in range(d))
    write_content(path / "features.tsv.gz", gzip.compress(genes.encode()))
    write_content(path / "barcodes.tsv", "".join(f"cell{i}\n" for i in range(n)))


def write_columns(path, data, **options):
    pq.write_table(pa.table({f"x{j}": column for j, column in enumerate(data.T)}), path, **options)


def write_ipc(path, table, open_writer, compression=None):
    with open_writer(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max(64, len(table) // 100))


def write_netcdf(path, data, format):
    import netCDF4

    with netCDF4.Dataset(path, "w", format=format) as file:
        axes = [file.createDimension(f"axis{axis}", length) for axis, length in enumerate(data.shape)]
        file.createVariable("field", data.dtype, axes)[:] = data


WRITERS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, data: np.save(path, np.asfortranarray(data)),
    "swapped.npy": lambda path, data: np.save(path, data.astype(">f4")),
    "a.fvecs": write_fvecs,
    "a.safetensors": write_safetensors,
    "list.parquet": lambda path, data: pq.write_table(pa.table({"v": make_list_array(data)}), path),
    "groups.parquet": lambda path, data: pq.write_table(
        pa.table({"v": make_list_array(data)}), path, len(data) // 40
    ),
    "columns.parquet": write_columns,
    "file.arrow": lambda path, data: write_ipc(
        path, pa.table({"v": make_list_array(data)}), pa.ipc.new_file, "lz4"
    ),
    "stream.arrow": lambda path, data: write_ipc(
        path, pa.table({"v": make_list_array(data)}), pa.ipc.new_stream
    ),
    "a.nc": lambda path, data: write_netcdf(path, data, "NETCDF4"),
    "classic.nc": lambda path, data: write_netcdf(path, data, "NETCDF3_64BIT_OFFSET"),
    "plain.h5": write_hdf5,
    "packed.hdf5": lambda path, data: write_hdf5(path, data, compression="lzf"),
    "a.zarr": write_zarr,
    "dense.h5ad": write_h5ad,
    "csr.h5ad": lambda path, data: write_h5ad(path, scipy.sparse.csr_matrix(data)),
    "csc.h5ad": lambda path, data: write_h5ad(path, scipy.sparse.csc_matrix(data)),
    "sparse.mtx": lambda path, data: scipy.io.mmwrite(path, scipy.sparse.csc_array(data)),
    "dense.mtx": scipy.io.mmwrite,
    "counts": write_10x,
    "a.csv": lambda path, data: write_content(path, format_table(data, names=range(data.shape[1]))),
    "a.tsv.gz": lambda path, data: write_content(
        path, gzip.compress(format_table(data, "\t", range(data.shape[1])).encode(), 1)
    ),
    "a.txt": lambda path, data: np.savetxt(path, data, "%12.3f"),
    "a.xlsx": lambda path, data: write_xlsx(path, {"one": [NAMES, *data.tolist()]}),
}
SPARSE = {"csr.h5ad", "csc.h5ad", "sparse.mtx", "counts"}


def write_format(directory, name, data=X):
    path = Path(directory) / name
    WRITERS[name](path, data)
    return path
