"""scikit-learn's estimator checks, with those that it runs only on its own estimators."""

import pytest
from sklearn.utils import estimator_checks

from gpupca import PCA, IncrementalPCA, TruncatedSVD

ESTIMATORS = [PCA(), PCA(2, whiten=True), PCA(scale=True, missing="mean"), PCA(0.9, center=False)]
ESTIMATORS += [IncrementalPCA(), TruncatedSVD(1)]


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
        "check_inplace_ensure_writeable",
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("cls", [PCA, IncrementalPCA, TruncatedSVD])
def test_further_check(cls, name):
    getattr(estimator_checks, name)(cls.__name__, cls())
