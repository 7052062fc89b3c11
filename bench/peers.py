"""Peers that lack scikit-learn's interface, adapted to it. Each imports its library on first use."""

import math
import pkgutil
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


def import_class(name: str) -> Any:
    from sklearn.utils import extmath

    # scikit-learn-intelex 2026.2 imports this function, which scikit-learn 1.10 removed.
    vars(extmath).setdefault("stable_cumsum", np.cumsum)
    return pkgutil.resolve_name(name)


def to_tensor(X: Any) -> Any:
    """Return a torch tensor on the device of `X`. Dense data is not copied."""
    import torch

    if hasattr(X, "nnz"):
        indptr, indices, values = (to_tensor(array) for array in (X.indptr, X.indices, X.data))
        return torch.sparse_csr_tensor(indptr.long(), indices.long(), values, X.shape).to_sparse_coo()
    if isinstance(X, list):
        return [to_tensor(block) for block in X]
    return torch.as_tensor(X) if isinstance(X, np.ndarray | torch.Tensor) else torch.from_dlpack(X)


@dataclass
class _Estimator:
    n_components: int | None

    def fit_transform(self, X: Any) -> Any:
        return self.fit(X).transform(X)


@dataclass
class Faiss(_Estimator):
    sample_rows: bool = False

    def fit(self, X: np.ndarray) -> Self:
        import faiss

        (n, d), k = X.shape, self.n_components or min(X.shape)
        self.matrix = faiss.PCAMatrix(d, k)
        if not self.sample_rows:
            self.matrix.max_points_per_d = n
        self.matrix.train(X)
        used_row_count = min(n, self.matrix.max_points_per_d * d)
        self.explained_variance_ = faiss.vector_to_array(self.matrix.eigenvalues)[:k] / (used_row_count - 1)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return self.matrix.apply(X)


@dataclass
class TorchLowRank(_Estimator):
    niter: int

    def fit(self, X: Any) -> Self:
        import torch

        torch.manual_seed(0)
        singular_values = torch.pca_lowrank(
            to_tensor(X), q=min(self.n_components + 10, *X.shape), niter=self.niter
        )[1]
        self.explained_variance_ = singular_values[: self.n_components].double() ** 2 / (X.shape[0] - 1)
        return self


@dataclass
class TorchCovariance(_Estimator):
    """The few lines of float32 torch that do each everyday job on a GPU."""

    option: str | None
    row_count = column_sums = scatter = 0

    def fit(self, X: Any, sample_weight: Any = None) -> Self:
        import torch

        X = (torch.cat(X) if isinstance(X, list) else X.to_dense()).float()
        if self.option == "missing":
            X = torch.where(X.isnan(), X.nanmean(0), X)
        elif self.option == "scale":
            X = X / X.std(0)
        if sample_weight is None:
            self.row_count, self.mean = len(X), X.mean(0)
            weighted = centred = X - self.mean
        else:
            weights = to_tensor(sample_weight).float()
            self.row_count, self.mean = weights.sum(), weights @ X / weights.sum()
            centred = X - self.mean
            weighted = centred * weights[:, None]
        self._solve(weighted.T @ centred)
        return self

    def partial_fit(self, X: Any) -> None:
        self.row_count += len(X)
        self.column_sums += X.sum(0)
        self.scatter += X.T @ X

    def _solve(self, scatter: Any) -> None:
        import torch

        values, vectors = torch.linalg.eigh(scatter / (self.row_count - 1))
        self.variances, self.rotation = (
            values.flip(0)[: self.n_components],
            vectors.flip(1)[:, : self.n_components],
        )

    @property
    def explained_variance_(self) -> Any:
        if not hasattr(self, "variances"):
            self._solve(self.scatter - self.column_sums.outer(self.column_sums) / self.row_count)
        return self.variances

    def transform(self, X: Any) -> Any:
        return (X - self.mean) @ self.rotation


class CumlReplica(_Estimator):
    """cuML's steps in CuPy: Fortran order, a finiteness check, centring in place, gemm, eigh, uncentring."""

    def fit(self, X: Any) -> Self:
        self.fit_transform(X, compute_scores=False)
        return self

    def fit_transform(self, X: Any, *, compute_scores: bool = True) -> Any:
        import cupy

        n, d = X.shape
        # CuPy's reductions are fastest in C order, and in two stages where sums are few and long.
        columns = cupy.asfortranarray(X.astype(np.float32, copy=False)).T
        if not np.isfinite(float(columns.sum())):
            raise ValueError("X is not finite.")
        mean = columns.reshape(d, math.gcd(n, 100), -1).sum(axis=2).sum(axis=1)[:, None] / n
        columns -= mean
        values, vectors = cupy.linalg.eigh(columns @ columns.T / (n - 1))
        self.explained_variance_ = values[::-1][: self.n_components]
        scores = columns.T @ vectors[:, ::-1][:, : self.n_components] if compute_scores else None
        columns += mean
        return scores


class Scanpy(_Estimator):
    def fit_transform(self, adata: Any) -> np.ndarray:
        import scanpy

        adata = adata.copy()  # keep the raw counts
        scanpy.pp.normalize_total(adata, target_sum=1e4)
        scanpy.pp.log1p(adata)
        scanpy.pp.pca(adata, self.n_components)
        return adata.obsm["X_pca"]


@dataclass
class Eofs(_Estimator):
    feature_weight: np.ndarray

    def fit_transform(self, X: np.ndarray) -> np.ndarray:
        from eofs.standard import Eof

        return Eof(X, weights=np.sqrt(self.feature_weight, dtype=X.dtype)).pcs(npcs=self.n_components)
