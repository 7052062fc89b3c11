"""The scikit-learn estimators. Only this package imports scikit-learn."""

from gpupca.estimator.incremental_pca import IncrementalPCA
from gpupca.estimator.pca import PCA
from gpupca.estimator.truncated_svd import TruncatedSVD

__all__ = ["PCA", "IncrementalPCA", "TruncatedSVD"]
