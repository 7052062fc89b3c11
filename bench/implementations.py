"""The table of implementations: gpupca, each setting of its peers, and the floors."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

from bench import cases, peers
from bench.inputs import Inputs
from bench.workloads import Workload


@dataclass(frozen=True)
class Implementation:
    name: str
    prepare: Callable[..., cases.Case]  # not timed
    role: str = "peer"  # or "gpupca", "checkout", "floor" or "unranked"
    module: str = "numpy"  # it is reported as not installed without this
    is_viable: Callable[[Inputs], bool] = lambda inputs: True  # False where it cannot be the fastest peer
    fallback_for: str | None = None  # it runs only if that cheaper setting was fast enough but inaccurate

    def vary(self, label: str, /, **options: Any) -> Self:
        return replace(self, name=f"{self.name} {label}", prepare=partial(self.prepare, **options))

    def add_iterations(self, keyword: str, counts: tuple[int, ...] = (2, 4, 6, 9, 14)) -> list[Self]:
        """Return a chain of fallbacks, which ranks a randomized solver at its fewest accurate iterations."""
        chain = [self.vary(f"{keyword}={count}", **{keyword: count}) for count in counts]
        return chain[:1] + [replace(later, fallback_for=earlier.name) for earlier, later in pairwise(chain)]

    def add_float64(self) -> list[Self]:
        return [self, replace(self.vary("float64", dtype="float64"), fallback_for=self.name)]


# The rules that skip a setting by shape. README.md states them, and `--all-peers` turns them off.
def _suits_covariance(inputs: Inputs) -> bool:
    n, d = inputs.matrix.shape
    return d <= min(4096, max(1000, 2 * n)) and not (inputs.is_sparse and inputs.matrix.nnz**2 / n > 1e9)


def _suits_iteration(inputs: Inputs) -> bool:
    if inputs.is_sparse:
        return inputs.matrix.nnz <= 1e6
    n, d = inputs.matrix.shape
    return n * d <= 2e6 or 12 * n * d * (inputs.workload.k + 10) <= n * d**2 + 10 * d**3


def _suits_full_svd(inputs: Inputs) -> bool:
    return inputs.matrix.size <= 1e7 and inputs.matrix.size * min(inputs.matrix.shape) <= 2e9


def _suits_faiss(inputs: Inputs) -> bool:
    return min(inputs.matrix.shape) <= 1024


def _create_peer(
    name: str, model_class: Any, rule: Any = lambda inputs: True, **options: Any
) -> Implementation:
    module = model_class.partition(".")[0] if isinstance(model_class, str) else name.partition(".")[0]
    prepare = partial(cases.prepare_cpu_peer, model_class=model_class, **options)
    return Implementation(name, prepare, module=module, is_viable=rule)


def _create_sklearn(solver: str, rule: Any) -> Implementation:
    return _create_peer(f"scikit-learn {solver}", _PCA, rule, svd_solver=solver, random_state=0)


_PCA, _INTELEX = "sklearn.decomposition.PCA", "sklearnex.decomposition.PCA"
_DEFAULT = _create_peer("scikit-learn default", _PCA, dtype=None, random_state=0)
_COVARIANCE = _create_sklearn("covariance_eigh", _suits_covariance).add_float64()
_RANDOMIZED = _create_sklearn("randomized", _suits_iteration).add_iterations("iterated_power")
_ARPACK, _FULL = _create_sklearn("arpack", _suits_iteration), _create_sklearn("full", _suits_full_svd)
# With covariance_eigh intelex only reads the data, so it needs no copy.
_INTELEX_PCA = _create_peer("intelex", _INTELEX, _suits_covariance, svd_solver="covariance_eigh", copy=False)
_FAISS = _create_peer("faiss", peers.Faiss, _suits_faiss, dtype="float32")
_FAISS_SAMPLED = replace(_FAISS.vary("on sampled rows", sample_rows=True), role="unranked")
_TORCH = _create_peer("torch.pca_lowrank", peers.TorchLowRank, _suits_iteration).add_iterations("niter")
_INCREMENTAL = [
    _create_peer("scikit-learn IncrementalPCA", "sklearn.decomposition.IncrementalPCA"),
    _create_peer("intelex", "sklearnex.preview.decomposition.IncrementalPCA", _suits_covariance, copy=False),
]
_SVD = _create_peer("scikit-learn", "sklearn.decomposition.TruncatedSVD", random_state=0)
_TRUNCATED_SVD = [_SVD.vary("arpack", algorithm="arpack"), *_SVD.add_iterations("n_iter")]
_DASK = _create_peer("dask-ml", "dask_ml.decomposition.PCA", svd_solver="randomized", random_state=0)
_DASK_ML = [_DASK.vary("tsqr", svd_solver="tsqr"), *_DASK.add_iterations("iterated_power", (2, 4))]
_SCANPY = Implementation("scanpy", partial(cases.bind_task, model_class=peers.Scanpy), module="scanpy")
_EOFS = Implementation("eofs", cases.prepare_eofs, module="eofs")
_SCRIPT = Implementation("script with", cases.prepare_reduce)
_CUML_NAME = "cuML" if importlib.util.find_spec("cuml") else "cuML replica"
_CUML = Implementation(_CUML_NAME, cases.prepare_cuml, is_viable=_suits_covariance)
_SKLEARN_ON_TORCH = Implementation("scikit-learn on torch", cases.prepare_sklearn_on_torch, module="torch")
_GPU_TORCH = Implementation("torch", cases.prepare_torch, module="torch")
_PLAIN_GPUPCA = partial(cases.prepare_gpupca, plain=True)
_PRODUCT = Implementation("bare product", cases.prepare_product, "floor")
_UPLOAD = Implementation("pinned upload", cases.prepare_pinned_upload, "floor")
_HARD_INPUT = Implementation("scikit-learn", cases.prepare_hard_input, "unranked")
_PREPARE_BY_TASK = {
    "reduce": cases.prepare_reduce,
    "loadings": cases.prepare_reduce,
    "help": cases.prepare_help,
    "pytest": cases.prepare_tests,
    "accuracy": cases.prepare_hard_input,
}


def _list_pca_peers(inputs: Inputs) -> list[Implementation]:
    """List the likely fastest first, since the fastest so far decides which others are repeated."""
    task, k, is_dense = inputs.workload.task, inputs.workload.k, not inputs.is_sparse
    is_fit, is_count = task in ("fit", "fit_transform"), isinstance(k, int)
    has_faiss = is_dense and not isinstance(k, float) and task != "inverse_transform"
    groups = [
        ([_DEFAULT, *_COVARIANCE], True),
        (_INTELEX_PCA.add_float64(), is_dense),  # it passes sparse input to scikit-learn
        ([_FAISS], has_faiss),
        (
            [_FAISS_SAMPLED],
            has_faiss and task == "fit" and len(inputs.matrix) > 1000 * inputs.matrix.shape[1],
        ),
        (_TORCH, task == "fit" and is_count),
        ([*_RANDOMIZED, _ARPACK], is_dense and is_fit and is_count),  # ARPACK is the default for sparse input
        ([_FULL], is_dense and is_fit),
    ]
    return [implementation for group, is_supported in groups if is_supported for implementation in group]


def list_implementations(inputs: Inputs) -> list[Implementation]:
    """Return gpupca, then every other implementation that supports the workload."""
    workload = inputs.workload
    own = Implementation("gpupca", _PREPARE_BY_TASK.get(workload.task, cases.prepare_gpupca), "gpupca")
    match workload:
        case Workload(suite="host-time" | "profile") | Workload(dataset=None):
            others = []
        case Workload(task="accuracy"):
            others = [
                _HARD_INPUT.vary("default", svd_solver="auto"),
                _HARD_INPUT.vary("full", svd_solver="full"),
            ]
        case Workload(device="auto"):
            others = [replace(own.vary(f"on {name}", device=name), role="peer") for name in ("cpu", "cuda")]
        case Workload(suite="capped"):
            others = [Implementation("gpupca uncapped", _PLAIN_GPUPCA)]
        case Workload(is_command=True):
            libraries = {"npy": ["numpy"], "parquet": ["pyarrow"], "csv": ["pyarrow", "pandas"]}[
                workload.layout
            ]
            libraries = ["cupy"] if workload.device == "cuda" else [] if workload.memory_limit else libraries
            others = [_SCRIPT.vary(library, library=library) for library in libraries]
        case Workload(suite="gpu-everyday"):
            others = [_GPU_TORCH, *(_GPU_TORCH.add_iterations("niter") if inputs.is_sparse else [])]
        case Workload(suite="resident"):
            others = [_CUML, _SKLEARN_ON_TORCH, _PRODUCT]
        case Workload(suite="from-host"):  # the upload takes most of either peer's time, so one is enough
            others = [_CUML if _suits_covariance(inputs) else _SKLEARN_ON_TORCH, _UPLOAD]
        case Workload(layout="anndata"):
            others = [_SCANPY]
        case Workload(layout="grid"):
            others = [_DEFAULT, _EOFS]
        case Workload(layout="dask"):
            others = _DASK_ML
        case Workload(task="partial_fit"):
            others = _INCREMENTAL
        case Workload(option="uncentred"):
            others = _TRUNCATED_SVD
        case Workload(option="l2" | "lognorm"):
            others = [Implementation("gpupca without preprocess", _PLAIN_GPUPCA, "floor"), _DEFAULT]
        case _:
            others = [_PRODUCT, *_list_pca_peers(inputs)]
    return [own, *others]
