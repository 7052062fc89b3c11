"""A workload's data in the container, on the device or in the files that it specifies."""

import importlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench import reference
from bench.datasets import Synthetic, get_cache_path, load_cached
from bench.peers import to_tensor
from bench.probes import enter_double
from bench.workloads import FILE_LAYOUTS, Workload


@lru_cache(maxsize=1)
def _generate_on_device(dataset: Synthetic, cupy: Any) -> Any:
    """Generating gigabytes takes minutes on the host, and under a second on a GPU."""
    X = dataset.generate(cupy)
    return importlib.import_module("cupyx.scipy.sparse").csr_matrix(X) if dataset.density else X


@lru_cache(maxsize=1)
def _download(dataset: Synthetic, cupy: Any) -> np.ndarray:
    return _generate_on_device(dataset, cupy).get()


def _write_shard(path: Path, block: np.ndarray, ids: np.ndarray) -> None:
    import pyarrow.csv
    import pyarrow.parquet

    if path.suffix == ".npy":
        np.save(path, block)
    elif path.suffix == ".csv":
        columns = {f"x{j}": pyarrow.array(column, from_pandas=True) for j, column in enumerate(block.T)}
        pyarrow.csv.write_csv(pyarrow.table({"id": ids, **columns}), path)
    else:
        vectors = pyarrow.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1])
        pyarrow.parquet.write_table(
            pyarrow.table({"id": ids, "vector": vectors}), path, row_group_size=1 << 16
        )


class Inputs(ExitStack):
    """What the implementations of one workload share. Closing it stops clusters and deletes outputs."""

    def __init__(self, workload: Workload, cache_directory: Path, output_directory: Path) -> None:
        super().__init__()
        self.workload = workload
        self.cache_directory, self.output_directory = cache_directory, output_directory
        self.fake_device = enter_double(self) if workload.device == "double" else None
        self.xp: Any = np if workload.device == "cpu" else importlib.import_module("cupy")

    def _get_cache_path(self, *key: object) -> Path:
        # The GPU's random numbers differ from the host's.
        generator = "gpu" if self.workload.device in ("cuda", "auto") else "host"
        return get_cache_path(self.cache_directory, self.workload.dataset, generator, *key)

    @cached_property
    def matrix(self) -> Any:
        """The plain dense or CSR matrix."""
        workload = self.workload
        if self.xp is not np:
            return (_generate_on_device if workload.resident else _download)(workload.dataset, self.xp)
        if workload.task == "accuracy":
            return workload.dataset.generate()
        return load_cached(self._get_cache_path(), workload.dataset.generate)

    @cached_property
    def expected(self) -> np.ndarray:
        """The reference variances."""
        workload, xp = self.workload, self.xp

        def compute_expected() -> np.ndarray:
            X = self.matrix if xp is np else _generate_on_device(workload.dataset, xp)
            X = reference.apply_option(xp, X, workload.option)
            return reference.compute_variances(xp, X, workload.k, center=workload.option != "uncentred")

        if isinstance(workload.k, int) and workload.k > min(self.matrix.shape):
            raise ValueError(f"k={workload.k} exceeds min(n, d)={min(self.matrix.shape)}.")
        return load_cached(self._get_cache_path(workload.k, workload.option), compute_expected)

    def verify_variances(self, variances: Any) -> dict[str, Any]:
        return {"error": reference.compute_error(variances, self.expected)}

    def verify_scores(self, scores: Any) -> dict[str, Any]:
        return self.verify_variances(reference.compute_column_variances(self.xp, scores))

    @cached_property
    def weights(self) -> dict[str, Any]:
        """gpupca's weight argument for the workload's option, if any."""
        (n, d), option = self.matrix.shape, self.workload.option
        if option == "field":
            return {"feature_weight": reference.create_feature_weights(d).reshape(self.data.shape[1:])}
        if option == "weights":
            return {"sample_weight": self.xp.asarray(reference.create_row_weights(n))}
        return {}

    @property
    def is_sparse(self) -> bool:
        return hasattr(self.matrix, "nnz")

    @cached_property
    def scratch_directory(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory(dir=self.cache_directory)))

    @cached_property
    def data(self) -> Any:
        """`matrix` in the workload's layout."""
        X, workload = self.matrix, self.workload
        match workload.layout:
            case "F":
                return np.asfortranarray(X)
            case "strided":
                return np.repeat(X, 2, axis=1)[:, ::2]
            case "grid":
                latitude_count = max(size for size in range(1, 91) if X.shape[1] % size == 0)
                return X.reshape(len(X), latitude_count, -1)
            case "batches":
                return [X[i : i + workload.row_count] for i in range(0, len(X), workload.row_count)]
            case "bfloat16":
                return to_tensor(X).bfloat16()
            case "frame":
                frame = importlib.import_module("pandas").DataFrame(X).add_prefix("x")
                if workload.dataset.variant == "integer-column":
                    frame["x0"] = frame["x0"].astype(np.int64)
                return frame
            case "anndata":
                return importlib.import_module("anndata").AnnData(X)
            case "dask":
                return self._scatter_to_workers()
            case layout if layout in FILE_LAYOUTS:
                return self._write_files(layout, 1 if layout == "csv" else 4)
        return X

    def _write_files(self, suffix: str, file_count: int) -> list[Path]:
        """Return the paths of the cached shards."""
        directory = self._get_cache_path(suffix, file_count)
        names = [f"part{index}.{suffix}" for index in range(file_count)]
        if not directory.exists():
            (temporary_directory := self.scratch_directory / "input").mkdir()
            shards = (
                np.array_split(array, file_count) for array in (self.matrix, np.arange(len(self.matrix)))
            )
            with ThreadPoolExecutor() as pool:
                list(pool.map(_write_shard, [temporary_directory / name for name in names], *shards))
            temporary_directory.rename(directory)
            if self.xp is np:
                os.sync()  # otherwise writeback competes with the first implementation for few cores
        return [directory / name for name in names]

    def _scatter_to_workers(self) -> Any:
        """Return a Dask array in the memory of new single-threaded worker processes."""
        import dask.array
        from distributed import Client, LocalCluster, wait

        cluster = LocalCluster(
            n_workers=self.workload.worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            silence_logs=logging.CRITICAL,
            memory_limit=None,  # spilling to disk would slow only dask-ml
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        )
        client = self.enter_context(Client(self.enter_context(cluster)))
        blocks = np.array_split(self.matrix, 8)
        futures = zip(client.scatter(blocks), blocks, strict=True)
        arrays = [dask.array.from_delayed(future, block.shape, block.dtype) for future, block in futures]
        X = dask.array.concatenate(arrays).persist()
        wait(X)
        return X

    def describe_work(self) -> str:
        workload, X = self.workload, self.matrix
        (n, d), row_count = X.shape, workload.row_count
        parts = [f"{n:,} x {d:,} {'bfloat16' if workload.layout == 'bfloat16' else X.dtype}"]
        parts += [f"{100 * X.nnz / (n * d):.2g}% filled"] if self.is_sparse else []
        parts.append(f"k={workload.k or 'all'}")
        if workload.layout == "batches":
            parts.append(f"{-(-n // row_count)} batches")
        elif workload.layout not in ("C", "bfloat16"):
            parts.append(workload.layout + " order" * (workload.layout == "F"))
        parts += [workload.option] if workload.option else []
        parts += [f"limit {workload.memory_limit / 1e6:,.0f} MB"] if workload.memory_limit else []
        if workload.task not in ("fit", "accuracy", "profile"):
            parts.append(workload.task + f" of {row_count or n:,}" * (workload.task == "transform"))
        return ", ".join(parts + [workload.estimator] * bool(workload.estimator))
