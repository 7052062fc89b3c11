"""The table of workloads. Each is one row of the report."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bench import datasets
from bench.datasets import Loaded, Synthetic

FILE_LAYOUTS = ("npy", "parquet", "csv")


@dataclass(frozen=True)
class Workload:
    name: str
    dataset: Synthetic | Loaded | None = None
    k: float | None = None  # a count, a variance fraction, or None for all components
    # An estimator method; or "reduce", "loadings", "help" or "pytest", which are whole processes;
    # or "eigh", "accuracy" or "profile".
    task: str = "fit"
    option: str | None = None  # "uncentred" or a case of `reference.apply_option`
    layout: str = "C"  # one of FILE_LAYOUTS, or a case of `Inputs.data`
    estimator: str | None = None  # the name of gpupca's class, or None for the function
    row_count: int | None = None  # in one batch, or in the input of `transform`
    worker_count: int = 0  # of the Dask cluster
    device: str = "cpu"  # or "cuda", "auto", or "double" for the tests' CuPy double
    resident: bool = False  # whether the data is already on the GPU
    memory_limit: int | None = None  # bytes: `--memory` on the CPU, the pool limit on a GPU
    arguments: tuple[str, ...] = ()  # of pytest
    suite: str = ""

    @property
    def is_command(self) -> bool:
        return self.task in ("reduce", "loadings", "help", "pytest")

    @property
    def peer_tolerance(self) -> float:
        """Scripts and incremental peers are ranked whatever their error, as their users have no other setting."""
        return np.inf if self.is_command or self.task == "partial_fit" else 0.01

    def shrink(self, max_values: float) -> Self:
        if (
            not isinstance(self.dataset, Synthetic)
            or (dataset := self.dataset.shrink(max_values)) == self.dataset
        ):
            return self
        k = min(self.k, min(dataset.n, dataset.d) // 4) if isinstance(self.k, int) else self.k
        return replace(
            self, dataset=dataset, k=k, row_count=self.row_count and min(self.row_count, dataset.n // 2)
        )


class Suite(NamedTuple):
    title: str
    goal: str


CPU_SUITES = {
    "large": Suite("Large jobs", "a geometric mean of 3, and no row below 1"),
    "everyday": Suite("Everyday jobs", "a geometric mean of 1.5, and no row below 1"),
    "random": Suite("Random shapes", "no row below 1"),
    "files": Suite("File to file", "2 for each row"),
    "jobs": Suite(
        "Whole jobs", "2 for the first five rows and 1 for the others; a floor ratio of 1.3 or less"
    ),
    "dask": Suite("Dask", ""),
    "accuracy": Suite("Accuracy on hard inputs", ""),
    "host-time": Suite("Host time on the CuPy double", ""),
    "own-file": Suite("Your files", ""),
}
GPU_SUITES = {
    "parity": Suite("Parity tests", ""),
    "resident": Suite(
        "Data on the GPU", "3 against cuML's steps, 2 against the fastest peer, no row below 1"
    ),
    "from-host": Suite("Data in host memory", "4; a floor ratio of 1.43 or less where the link is the limit"),
    "gpu-everyday": Suite("Everyday jobs on the GPU", "no row below 1, single rows aside"),
    "capped": Suite("Memory pool capped at a quarter of the data", "0.9 for each row"),
    "profile": Suite("Kernel profiles", ""),
    "auto": Suite('`device="auto"` against the faster device', "0.83 for each row"),
    "gpu-files": Suite("File to file on the GPU", "2 for each row"),
    "gpu-tests": Suite("Other tests on the GPU", ""),
}

_W, _S = Workload, Synthetic
_MEDIUM, _VECTORS, _TALL = _S(20_000, 300), _S(200_000, 384), _S(1_000_000, 128)
_NARROW, _CSV, _TFIDF = _S(2_000_000, 32, "float64"), _S(400_000, 50, "float64"), Loaded(datasets.load_tfidf)
_BATCHES: dict[str, Any] = {"layout": "batches"}
_STREAM: dict[str, Any] = {"task": "partial_fit", "layout": "batches", "estimator": "PCA"}
_INCREMENTAL = _STREAM | {"estimator": "IncrementalPCA"}
_SVD: dict[str, Any] = {"option": "uncentred", "estimator": "TruncatedSVD"}

_LARGE = [
    _W("narrow32", _S(4_000_000, 16), 4),
    _W("narrow64", _NARROW, 8),
    _W("tall", _TALL, 16),
    _W("embeddings", _S(200_000, 768), 64),
    _W("large-d", _S(50_000, 2048), 128),
    _W("wide", _S(1000, 100_000), 20),
    _W("both-large", _S(20_000, 8000), 20),
    _W("sparse", _S(100_000, 2000, density=0.09), 50),
    _W("sparse-large-d", _S(30_000, 20_000, density=0.04), 50),
    _W("standardised", _TALL, 16, option="scale"),
    _W("float16", _S(200_000, 384, "float16"), 32),
    _W("uint8", _S(200_000, 384, "uint8"), 32),
    _W("transform", _NARROW, 8, "transform"),
    _W("small", _S(2000, 50, "float64")),
]
_EVERYDAY = [
    _W("batches", _S(8000, 600), 20, row_count=100, **_BATCHES),
    _W("wide-batches", _S(2000, 2000), 20, row_count=40, **_BATCHES),
    _W("wide-stream", _S(1000, 3000), 20, row_count=100, **_STREAM),
    _W("all-components", _MEDIUM, estimator="PCA"),
    _W("fraction", _MEDIUM, 0.95, estimator="PCA"),
    _W("digits", Loaded(datasets.load_digits), 10, estimator="PCA"),
    _W("medium", _S(6000, 500), 50, estimator="PCA"),
    _W("minilm", Loaded(datasets.load_embeddings, (5000,)), 64),
    _W("mnist", Loaded(datasets.load_mnist), 50),
    _W("square", _S(3000, 1500), 20),
    _W("small-sparse", _S(5000, 3000, density=0.02), 20),
    _W("narrow-sparse", _S(20_000, 200, "float64", density=0.05), 10),
    _W("tfidf", _TFIDF, 80),
    _W("frame", _S(150_000, 40, "float64"), 10, layout="frame", estimator="PCA"),
    _W(
        "wide-frame",
        _S(200, 50_001, "float64", variant="integer-column"),
        10,
        layout="frame",
        estimator="PCA",
    ),
    _W("transform-1", _MEDIUM, 50, "transform", estimator="PCA", row_count=1),
    _W("transform-100", _MEDIUM, 50, "transform", estimator="PCA", row_count=100),
    _W("transform-20k", _MEDIUM, 50, "transform", estimator="PCA"),
    _W("transform-1m", _S(1_000_000, 32), 8, "transform", estimator="PCA"),
    _W("inverse", _MEDIUM, 50, "inverse_transform", estimator="PCA"),
]
_FILES = [
    _W("npy", _S(800_000, 384), 32, "reduce", layout="npy"),
    _W("parquet", _VECTORS, 32, "reduce", layout="parquet"),
    _W("csv", _CSV, 5, "reduce", layout="csv"),
    _W("budget-1x", _S(200_000, 128), 16, "reduce", layout="npy", memory_limit=10**8),
    _W("budget-10x", _S(2_000_000, 128), 16, "reduce", layout="npy", memory_limit=10**8),
    _W("help", task="help"),
]
_JOBS = [
    _W("search", _VECTORS, 64, "reduce", "l2", "parquet"),
    _W("single-cell", _S(20_000, 2000, density=0.09), 50, "fit_transform", "lognorm", "anndata"),
    _W("field", _S(600, 16_200, variant="missing-columns"), 10, "fit_transform", "field", "grid"),
    _W("loadings", _S(5000, 20, "float64"), 5, "loadings", "scale", "csv"),
    _W("lsa", _S(20_000, 10_000, density=0.01), 100, **_SVD),
    _W("truncated-svd-small", _S(2000, 200), 10, **_SVD),
    _W("truncated-svd-dense", _S(100_000, 256), 32, **_SVD),
    _W("incremental-small", _S(2000, 50), 10, row_count=200, **_INCREMENTAL),
    _W("incremental-large", _VECTORS, 32, row_count=5000, **_INCREMENTAL),
    _W("preprocess-l2", _VECTORS, 32, option="l2"),
    _W("preprocess-lognorm", _S(200_000, 384, variant="nonnegative"), 32, option="lognorm"),
]
_DASK = [_W(f"dask-{count}", _S(200_000, 256), 32, layout="dask", worker_count=count) for count in (1, 2)]
# Host time hardly depends on the number of rows, and the double is slow.
_HOST_TIME = [
    _W("host-768", _S(8000, 768), 64),
    _W("host-4096", _S(4500, 4096), 128),
    _W("host-500k", _S(100, 500_000), 20),
    _W("host-stream-2048", _S(20 * 2048, 768), 64, row_count=2048, **_STREAM),
    _W("host-stream-256", _S(32 * 256, 768), 64, row_count=256, **_STREAM),
    _W("host-batches", _S(8000, 768), 64, row_count=100, **_BATCHES),
    _W("host-transform-1", _S(2000, 768), 64, "transform", row_count=1),
    _W("host-eigh", _S(2000, 768), None, "eigh"),
]
_HEADLINE = [
    _W("narrow", _S(10_000_000, 64), 16),
    _W("embeddings", _S(2_000_000, 768), 64),
    _W("float16", _S(2_000_000, 768, "float16"), 64),
    _W("large-d", _S(500_000, 4096), 128),
    _W("wide", _S(2000, 500_000), 20),
]
_GPU_MEDIUM = _S(100_000, 768)
_GPU_EVERYDAY = [
    _W("small", _S(10_000, 256), 32),
    _W("medium", _GPU_MEDIUM, 64),
    _W("all-components", _GPU_MEDIUM),
    _W("weights", _GPU_MEDIUM, 64, option="weights"),
    _W("scale", _GPU_MEDIUM, 64, option="scale"),
    _W("stream", _GPU_MEDIUM, 64, row_count=2048, **_STREAM),
    _W("batches", _GPU_MEDIUM, 64, row_count=1250, **_BATCHES),
    _W("transform-1", _GPU_MEDIUM, 64, "transform", row_count=1),
    _W("transform-1k", _GPU_MEDIUM, 64, "transform", row_count=1000),
    _W("transform-1m", _S(1_000_000, 768), 64, "transform"),
    _W("missing", _S(100_000, 768, variant="missing"), 64, option="missing"),
    _W("bfloat16", _S(100_000, 768, variant="bfloat16"), 64, layout="bfloat16"),
    _W("sparse", _S(1_000_000, 2000, density=0.03), 50),
]
_AUTO = [_W("tiny", _S(1000, 10, "float64"), 2), _W("medium", _S(200_000, 768), 64), _HEADLINE[1]]


def draw_workloads(seed: int, count: int = 24) -> list[Workload]:
    """Draw shapes, dtypes, layouts and options for the function, the estimator and the command line in turn."""
    generator, workloads = np.random.default_rng(seed), []

    def choose(*choices: Any) -> Any:
        return choices[generator.integers(len(choices))]

    for index in range(count):
        d = int(10 ** generator.uniform(0.6, 3.6))
        n = max(50, int(10 ** generator.uniform(4.5, 7.2) / d))
        k = int(generator.integers(1, min(n, d, 200) // 2 + 1))
        dtype = choose("float32", "float32", "float64", "float64", "float16", "uint8", "int32")
        task = choose("fit", "fit", "fit_transform", "transform", "inverse_transform")
        layout = choose("C", "C", "F", "strided", "frame", "batches" if task == "fit" else "C")
        option = choose(None, None, "scale", "missing", "weights") if task == "fit" else None
        density, estimator = None, (None, "PCA", None)[index % 3]
        if index % 3 == 2:
            task, layout, option = "reduce", choose(*FILE_LAYOUTS), choose(None, None, "scale", "missing")
            dtype = "float64" if layout == "csv" else choose("float32", "float64")
        elif d >= 100 and generator.random() < 0.3:
            dtype, layout, option, density = choose("float32", "float64"), "C", None, choose(0.02, 0.1)
        if option == "missing" and not dtype.startswith("float"):
            option = None
        dataset = _S(n, d, dtype, density, "missing" if option == "missing" else None, seed)
        row_count = max(10, n // 40) if layout == "batches" else None
        workloads.append(_W(f"random-{seed}-{index}", dataset, k, task, option, layout, estimator, row_count))
    return workloads


def _tag(suite: str, workloads: list[Workload], prefix: str = "", **changes: Any) -> list[Workload]:
    return [replace(workload, suite=suite, name=prefix + workload.name, **changes) for workload in workloads]


def list_cpu_workloads(seed: int = 0) -> list[Workload]:
    from tests.hard_inputs import CASES

    hard_inputs = [_W(name, Loaded(datasets.load_hard_input, (name,)), k) for name, (_, k) in CASES.items()]
    return [
        *_tag("large", _LARGE),
        *_tag("everyday", _EVERYDAY),
        *_tag("random", draw_workloads(seed)),
        *_tag("files", _FILES),
        *_tag("jobs", _JOBS),
        *_tag("dask", _DASK),
        *_tag("accuracy", hard_inputs, task="accuracy"),
        *_tag("host-time", _HOST_TIME, device="double", resident=True),
    ]


def list_gpu_workloads() -> list[Workload]:
    """Return the rows by priority. Adjacent rows on one dataset share its copy in memory."""
    gpu: dict[str, Any] = {"device": "cuda"}
    resident, from_host = gpu | {"resident": True}, []
    for workload in _HEADLINE:
        from_host += _tag("from-host", [workload], "fit-", **gpu)
        from_host += _tag("from-host", [workload], "fit-transform-", task="fit_transform", **gpu)
        if workload.name in ("embeddings", "large-d"):
            from_host += _tag(
                "capped", [workload], "capped-", memory_limit=workload.dataset.n * workload.dataset.d, **gpu
            )
        if workload.name == "narrow":
            from_host += _tag("auto", [workload], "warm-", device="auto")
    other_tests = ("tests/core", "tests/estimator")
    return [
        *_tag("parity", [_W("parity-tests", task="pytest", arguments=("tests/cuda",))], **gpu),
        *_tag("resident", _HEADLINE, **resident),
        *_tag("gpu-everyday", _GPU_EVERYDAY, "everyday-", **resident),
        *from_host,
        *_tag("auto", _AUTO[:2], "warm-", device="auto"),
        # After the profiler has run, kernel launches in that process may stay slower.
        *_tag("profile", _HEADLINE + _GPU_EVERYDAY[:3], "profile-", task="profile", **resident),
        *_tag("gpu-files", [_HEADLINE[1]], "npy-", task="reduce", layout="npy", **gpu),
        *_tag("auto", _AUTO[::-1], "cold-", task="reduce", layout="npy", device="auto"),
        *_tag("gpu-files", [_W("parquet", _S(1_000_000, 768), 64, "reduce", layout="parquet")], **gpu),
        *_tag("gpu-tests", [_W("other-tests", task="pytest", arguments=other_tests)], **gpu),
    ]
