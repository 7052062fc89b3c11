"""Turns a workload's inputs into a timed call and the check of its result, for each kind of implementation."""

import importlib.util
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpupca
from bench import peers, probes, reference
from bench.inputs import Inputs
from bench.script import preprocess_rows

ROOT = Path(__file__).parents[1]
_GPUPCA_OPTIONS = {
    "scale": {"scale": True},
    "missing": {"missing": "mean"},
    "l2": {"preprocess": "l2"},
    "lognorm": {"preprocess": "lognorm"},
    "field": {"missing": "mean", "n_feature_axes": 2},
}
_GPUPCA_FLAGS = {
    "scale": "--scale",
    "missing": "--missing mean",
    "l2": "--preprocess l2 --normalize-scores --dtype float16 --keep-columns id --vector-column vector",
}


class Case(NamedTuple):
    call: Callable[[], Any]  # timed
    verify: Callable[[Any], dict[str, Any]] = lambda result: {}  # maps the result to "error" and other fields


def bind_task(
    inputs: Inputs, model_class: Any, X: Any = None, convert: Any = lambda X: X, **options: Any
) -> Case:
    """Return the workload's task on a scikit-learn-like model. `convert` precedes it, and is timed."""
    workload, X = inputs.workload, inputs.data if X is None else X
    fit_options = {name: options.pop(name) for name in options.keys() & {"sample_weight"}}
    create_model = partial(model_class, n_components=workload.k, **options)

    def fit_model() -> Any:
        model = create_model()
        if workload.task == "partial_fit":
            for batch in X:
                model.partial_fit(convert(batch))
        else:
            model.fit(convert(X), **fit_options)
        return model

    match workload.task:
        case "fit_transform":
            deliver = (lambda scores: scores) if workload.resident else reference.to_numpy
            return Case(lambda: deliver(create_model().fit_transform(convert(X))), inputs.verify_scores)
        case "transform":
            apply, query = fit_model().transform, X[: workload.row_count] if workload.row_count else X
            return Case(lambda: apply(convert(query)), lambda _: inputs.verify_scores(apply(convert(X))))
        case "inverse_transform":
            model = fit_model()
            call = partial(model.inverse_transform, model.transform(convert(X)))
            return Case(call, lambda restored: inputs.verify_scores(model.transform(restored)))
    if workload.option == "uncentred":
        return Case(lambda: fit_model().singular_values_ ** 2 / (X.shape[0] - 1), inputs.verify_variances)
    return Case(lambda: fit_model().explained_variance_, inputs.verify_variances)


class _FunctionInterface:
    """`gpupca.fit` and its model, behind the estimator's method names."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def fit(self, X: Any, **fit_options: Any) -> None:
        model = gpupca.fit(X, **self.options, **fit_options)
        self.explained_variance_ = model.explained_variance
        self.transform, self.inverse_transform = model.transform, model.inverse_transform

    def fit_transform(self, X: Any) -> Any:
        if hasattr(X, "obsm"):
            options = dict(self.options)
            gpupca.pp.pca(X, options.pop("n_components"), **options)
            return X.obsm.pop("X_pca")
        return gpupca.fit_transform(X, **self.options)[1]


def prepare_gpupca(inputs: Inputs, *, plain: bool = False, device: str | None = None) -> Case:
    """`plain` omits the workload's option and memory limit, and the check."""
    workload = inputs.workload
    if workload.task == "eigh":
        covariance = inputs.xp.asarray(np.cov(inputs.matrix.get(), rowvar=False))
        return Case(lambda: gpupca.eigh(covariance)[0], inputs.verify_variances)
    options = {} if plain else _GPUPCA_OPTIONS.get(workload.option, {}) | inputs.weights
    model_class = getattr(gpupca, workload.estimator) if workload.estimator else _FunctionInterface
    options["device"] = device or workload.device.replace("double", "cuda")
    if inputs.fake_device and workload.dataset.n > workload.dataset.d:
        options["solver"] = "covariance"  # as for the millions of rows that the workload stands for
    case = bind_task(inputs, model_class, **options)
    if plain and workload.option:
        return Case(case.call)
    if workload.task == "profile":
        return Case(case.call, lambda _: {"kernels": probes.profile_kernels(case.call)})
    if workload.memory_limit and not plain:
        return Case(partial(_call_with_pool_limit, case.call, inputs), case.verify)
    return case


def _call_with_pool_limit(call: Callable[[], Any], inputs: Inputs) -> Any:
    pool = inputs.xp.get_default_memory_pool()
    limit = pool.used_bytes() + inputs.workload.memory_limit
    if pool.total_bytes() > limit:
        pool.free_all_blocks()
    pool.set_limit(size=limit)
    try:
        return call()
    finally:
        pool.set_limit(size=0)


def _correct_scaler(inputs: Inputs, variances: Any) -> Any:
    """StandardScaler divides by n, and the reference by n - 1."""
    return variances * (1 - 1 / len(inputs.matrix)) if inputs.workload.option == "scale" else variances


def prepare_cpu_peer(inputs: Inputs, model_class: Any, *, dtype: Any = "fastest", **options: Any) -> Case:
    """Time the peer with the concatenation, cast and preprocessing that its users need."""
    option, weights, source_dtype = inputs.workload.option, inputs.weights, inputs.matrix.dtype
    is_torch = model_class is peers.TorchLowRank
    if dtype == "fastest":  # scikit-learn itself would cast narrow types to float64
        dtype = np.result_type(source_dtype, np.float32) if is_torch or source_dtype.itemsize <= 2 else None

    def convert(X: Any) -> Any:
        if inputs.is_sparse:
            return X.astype(dtype) if dtype and not is_torch else X
        X = np.concatenate(X) if isinstance(X, list) else X
        if option == "field":
            valid = ~np.isnan(X[0])
            return X[:, valid] * np.sqrt(weights["feature_weight"][valid], dtype=X.dtype)
        if option == "weights":
            X = np.repeat(np.asarray(X), weights["sample_weight"], axis=0)
        return preprocess_rows(np.asarray(X, dtype) if dtype else X, option)

    if isinstance(model_class, str):
        model_class = peers.import_class(model_class)
    X = peers.to_tensor(inputs.data) if is_torch and inputs.is_sparse else None
    case = bind_task(inputs, model_class, X, convert, **options)
    return Case(case.call, lambda result: case.verify(_correct_scaler(inputs, result)))


def prepare_eofs(inputs: Inputs) -> Case:
    return bind_task(inputs, peers.Eofs, **inputs.weights)


def prepare_cuml(inputs: Inputs) -> Case:
    model_class = peers.CumlReplica
    if importlib.util.find_spec("cuml"):
        model_class = partial(pkgutil.resolve_name("cuml.PCA"), svd_solver="full", output_type="cupy")
    return bind_task(inputs, model_class, convert=inputs.xp.asarray)


def prepare_sklearn_on_torch(inputs: Inputs) -> Case:
    from sklearn import config_context
    from sklearn.decomposition import PCA

    solver = "covariance_eigh" if inputs.matrix.shape[0] > inputs.matrix.shape[1] else "randomized"
    model_class = partial(PCA, svd_solver=solver, power_iteration_normalizer="QR", random_state=0)
    case = bind_task(inputs, model_class, convert=lambda X: peers.to_tensor(inputs.xp.asarray(X)).float())
    return Case(config_context(array_api_dispatch=True)(case.call), case.verify)


def prepare_torch(inputs: Inputs, *, niter: int | None = None) -> Case:
    options = {"niter": niter} if niter else {"option": inputs.workload.option, **inputs.weights}
    model_class = peers.TorchLowRank if niter else peers.TorchCovariance
    return bind_task(inputs, model_class, peers.to_tensor(inputs.data), **options)


def prepare_product(inputs: Inputs) -> Case:
    """The product that the task rests on, without centring or checks, in a dtype that BLAS takes."""
    workload, (n, d) = inputs.workload, inputs.matrix.shape
    X = inputs.matrix.astype(np.result_type(inputs.matrix.dtype, np.float32), copy=False)
    V = inputs.xp.ones((d, len(inputs.expected)), X.dtype)
    if workload.task in ("transform", "inverse_transform"):
        left, right = (X[: workload.row_count], V) if workload.task == "transform" else (X @ V, V.T)
        return Case(lambda: left @ right)
    if inputs.is_sparse or min(n, d) > 4096:
        return Case(lambda: X.T @ (X @ V))
    return Case(lambda: X.T @ X if d <= n else X @ X.T)


def prepare_pinned_upload(inputs: Inputs) -> Case:
    """Upload as many bytes as the data has, from one pinned buffer."""
    import cupyx

    size = inputs.matrix.nbytes // 32
    source, target = cupyx.empty_pinned(size, np.uint8), inputs.xp.empty(size, np.uint8)
    return Case(lambda: [target.set(source) for _ in range(32)])


def _bind_process(arguments: list[Any], log_path: Path, **variables: str) -> Callable[[], int]:
    """Return a call of `python -m *arguments`, in the checkout that provides the module."""
    directory = Path(gpupca.__file__).parents[1] if arguments[0] == "gpupca" else ROOT
    environment = {name: value for name, value in os.environ.items() if name != "SCIPY_ARRAY_API"} | variables
    command = [sys.executable, "-m", *arguments]
    return partial(probes.run_process, command, log_path, cwd=directory, env=environment)


def prepare_help(inputs: Inputs) -> Case:
    return Case(_bind_process(["gpupca", "--help"], inputs.scratch_directory / "log"))


def prepare_tests(inputs: Inputs) -> Case:
    """Run the hardware tests in parallel, since most of their time is kernel compilation."""
    log_path = inputs.output_directory / f"{inputs.workload.name}.log"
    arguments = ["pytest", "--tb=short", "--require-gpu", "-k", "hardware", "--continue-on-collection-errors"]
    arguments += ["-n", 12, "--dist", "worksteal"] if importlib.util.find_spec("xdist") else []
    call = _bind_process([*arguments, "-v", *inputs.workload.arguments], log_path, OPENBLAS_NUM_THREADS="2")
    return Case(call, lambda _: {"note": probes.read_last_line(log_path)})


def prepare_reduce(inputs: Inputs, *, library: str | None = None, device: str | None = None) -> Case:
    """Time a whole process: the script with `library`, or else `gpupca reduce`."""
    workload, output = inputs.workload, inputs.scratch_directory / f"scores.{inputs.workload.layout}"
    if library:
        arguments = ["bench.script", library, workload.task, workload.option, workload.k, output]
        arguments += inputs.data
    else:
        arguments = ["gpupca", "reduce", *inputs.data, "-k", workload.k, "-o", output]
        arguments += ["--device", device or workload.device, *_GPUPCA_FLAGS.get(workload.option, "").split()]
        arguments += ["--memory", workload.memory_limit] if workload.memory_limit else []
        arguments += ["--loadings", output.with_stem("loadings")] if workload.task == "loadings" else []
        arguments += ["--model", output.with_suffix(".npz")] if workload.option == "l2" else []

    def verify_output(peak_bytes: int) -> dict[str, Any]:
        if workload.option == "l2":  # normalised scores no longer have the variances
            variances = np.load(output.with_suffix(".npz"))["explained_variance"]
        else:
            variances = reference.compute_column_variances(inputs.xp, _read_scores(output))
        output.unlink()  # the next implementation must write its own
        variances = _correct_scaler(inputs, variances) if library else variances
        return {"memory": peak_bytes} | inputs.verify_variances(variances)

    return Case(_bind_process(arguments, output.with_name("log")), verify_output)


def _read_scores(path: Path) -> np.ndarray:
    if path.suffix == ".npy":
        return np.load(path)
    from pyarrow import csv, parquet

    table = csv.read_csv(path) if path.suffix == ".csv" else parquet.read_table(path)
    return np.array([table[name].to_numpy() for name in table.column_names if name.startswith("PC")]).T


def prepare_hard_input(inputs: Inputs, *, svd_solver: str | None = None) -> Case:
    """Fit with scikit-learn's `svd_solver`, or else with gpupca, and record whether it warns."""
    from sklearn.decomposition import PCA

    X, k = inputs.matrix, inputs.workload.k

    def fit_model() -> tuple[np.ndarray, np.ndarray]:
        if not svd_solver:
            model = gpupca.fit(X, k)
            return model.explained_variance, model.components
        # Its float32 variances can underflow where its singular values do not.
        pca = PCA(k, svd_solver=svd_solver, random_state=0).fit(X.copy())
        return pca.singular_values_.astype(np.float64) ** 2 / (X.shape[0] - 1), pca.components_

    def verify_model(result: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit_model()
        return reference.compare_with_svd(X, *result) | {"note": "warns" * bool(caught)}

    return Case(fit_model, verify_model)
