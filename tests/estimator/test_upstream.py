"""scikit-learn's own installed tests of its three classes, with each class rebound to gpupca's."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import sklearn.decomposition
from threadpoolctl import threadpool_limits

import gpupca

# For each class, the tests that must fail, and the parameters of the failing cases if not all of them fail.
# docs/scikit-learn.md gives the reasons.
EXPECTED_FAILURES = {
    "PCA": {
        "test_sparse_pca_solver_error": {},
        "test_pca_validation": {},
        "test_n_components_none": {"solver": "arpack"},
        "test_n_components_mle_error": {},
        "test_pca_svd_solver_auto": {},
        "test_pca_score": {},
    },
    "IncrementalPCA": {
        "test_incremental_pca_sparse": {},
        "test_incremental_pca_validation": {},
        "test_incremental_pca_set_params": {},
        "test_incremental_pca_partial_fit_float_division": {},
    },
    "TruncatedSVD": {"test_too_many_components": {"n_components": 55}},
}


def load_upstream_tests(class_name, file_name):
    """A test class with the tests and fixtures of the file."""
    path = Path(sklearn.decomposition.__file__).parent / "tests" / file_name
    spec = importlib.util.spec_from_file_location(f"upstream_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sklearn.decomposition, class_name, getattr(gpupca, class_name))
        spec.loader.exec_module(module)
    tests = {name: staticmethod(test) for name, test in vars(module).items() if name.startswith("test_")}
    return type(class_name, (), tests | {"module": module})


TestPCA = load_upstream_tests("PCA", "test_pca.py")
TestIncrementalPCA = load_upstream_tests("IncrementalPCA", "test_incremental_pca.py")
TestTruncatedSVD = load_upstream_tests("TruncatedSVD", "test_truncated_svd.py")
X_sparse = TestTruncatedSVD.module.X_sparse


@pytest.fixture
def global_random_seed():
    return 42


@pytest.fixture(params=[np.float64, np.float32])
def global_dtype(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _limit_blas_threads():
    """The matrices are small, and BLAS threads only contend on a busy machine."""
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def _mark_expected_failures(request):
    parameters = request.cls and EXPECTED_FAILURES[request.cls.__name__].get(request.node.originalname)
    if parameters is not None and all(request.node.callspec.params[k] == v for k, v in parameters.items()):
        request.applymarker(pytest.mark.xfail(reason="a documented difference", strict=True))


@pytest.mark.parametrize("tests", [TestPCA, TestIncrementalPCA, TestTruncatedSVD])
def test_every_expected_failure_is_an_upstream_test_and_is_documented(tests):
    page = (Path(__file__).parents[2] / "docs" / "scikit-learn.md").read_text()
    assert getattr(tests.module, tests.__name__) is getattr(gpupca, tests.__name__)
    for name in EXPECTED_FAILURES[tests.__name__]:
        assert hasattr(tests, name)
        assert f"`{name}`" in page
