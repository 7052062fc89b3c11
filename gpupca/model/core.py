"""The fitted model."""

from __future__ import annotations

import numbers
import os
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpupca.errors import InputError, InputTypeError
from gpupca.execution import Executor, create_executor
from gpupca.model import display, shapes, storage
from gpupca.model.parameters import ModelParameters
from gpupca.model.projection import Projection, compute_score_matrix, get_projection
from gpupca.options import Options, format_value
from gpupca.sources import Source, open_source
from gpupca.sources.base import match_names
from gpupca.sources.description import preprocess_source
from gpupca.sources.labels import matches_by_name


@dataclass(frozen=True, eq=False, repr=False)
class Model(ModelParameters):
    """The rotation R and stretch S in `X = R S D + mean`. Immutable; arrays are float64 NumPy arrays.

    The methods that take data take whatever `gpupca.fit` does, or one sample, and the keywords `missing`,
    `device`, `memory` and `progress`. Results are dense, in the input's array library and on its device.
    """

    def transform(
        self, X: Any, whiten: bool | None = None, missing: str | None = None, **keywords: Any
    ) -> Any:
        """(n, k) scores. None follows the fit. Rows that `missing="drop"` leaves out are NaN."""
        return self._open_and_apply("transform", X, {"whiten": whiten, "missing": missing, **keywords})

    def inverse_transform(self, Z: Any, whiten: bool | None = None, **keywords: Any) -> Any:
        """(n, d) rows from their scores. It undoes all but `preprocess` and `normalize_scores`.

        Features that the mask left out, or that were missing in every fitted row, are NaN.
        """
        return self._open_and_apply("inverse_transform", Z, {"whiten": whiten, **keywords})

    def whiten(self, X: Any, **keywords: Any) -> Any:
        """(n, k) white data D: scores of variance 1, and 0 along null directions."""
        return self.transform(X, True, **keywords)

    def color(self, D: Any, **keywords: Any) -> Any:
        """(n, d) `R S D + mean`."""
        return self.inverse_transform(D, True, **keywords)

    def denoise(self, X: Any, **keywords: Any) -> Any:
        """(n, d) rows with all but the kept components removed."""
        return self._open_and_apply("denoise", X, keywords)

    def whiten_zca(self, X: Any, epsilon: float = 0.0, **keywords: Any) -> Any:
        """(n, d) `(X - mean) R (L + epsilon)^(-1/2) Rᵀ`: white data that is as close to `X` as it can be."""
        if not (isinstance(epsilon, numbers.Real) and 0 <= float(epsilon) < np.inf):
            raise InputError(f"epsilon={format_value(epsilon)} is not valid; give a finite number from 0 up.")
        return self._open_and_apply("whiten_zca", X, keywords, float(epsilon))

    def affine(self, *, whiten: bool | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A (k, d) matrix and a (k,) bias with `scores = X @ matrix.T + bias`, for use in other libraries.

        With a mask, d counts all the features of the input.
        """
        if self.preprocess or self.normalize_scores:
            raise InputError(
                "A model with preprocess or normalize_scores is not an affine map; apply it with transform, or fit "
                "without those options."
            )
        matrix = np.ascontiguousarray(
            compute_score_matrix(self, self.whiten_scores if whiten is None else whiten).T
        )
        return self.expand_features(matrix), -(matrix @ self.mean)

    def expand_features(self, values: np.ndarray) -> np.ndarray:
        """`values`, whose last axis has the fitted features, with zeros for those that the mask left out."""
        if self.feature_mask is None:
            return values
        expanded = np.zeros((*values.shape[:-1], len(self.feature_mask)), values.dtype)
        expanded[..., self.feature_mask] = values
        return expanded

    def truncate_components(self, k: int) -> Self:
        """The model of the first k components, with no refit."""
        if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 0 <= int(k) <= self.n_components:
            raise InputError(
                f"k={format_value(k)} must be an integer from 0 to the model's {self.n_components} components; "
                "fit again for more."
            )
        names = ("components", "stretch", "explained_variance_ratio", "error_estimate")
        residual_stretch = float(np.hypot.reduce(self.stretch[k:], initial=self.residual_stretch))
        return replace(
            self, residual_stretch=residual_stretch, **{name: getattr(self, name)[:k] for name in names}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned `.npz`, which `gpupca.load` and plain NumPy read."""
        storage.save_model(self, path)

    def __repr__(self) -> str:
        return display.format_text(self)

    def _repr_html_(self) -> str:
        return display.format_html(self)

    def get_open_options(self) -> dict[str, Any]:
        """The keywords of `open_source` and `open_files` that read an input as the fit did."""
        return {
            "features": self.features,
            "names": self.feature_names
            if self.feature_mask is None
            else None,  # "lognorm" needs every feature
            "n_feature_axes": len(self.feature_shape) if self.feature_shape else 1,
            "mask": "none",
            "fitted_key": self.plan.key,
            "fitted_options": self.input_options,
        }

    def open_input(self, data: Any, memory: int | str | None = None) -> Source:
        """`data`, read as the fit's was, before preprocessing. An array may have its feature axes flattened."""
        options = self.get_open_options()
        if len(getattr(data, "shape", ())) == 2:
            options |= {"n_feature_axes": None, "mask": None if isinstance(data, np.ndarray) else "none"}
        feature_count = self.n_features if self.feature_mask is None else len(self.feature_mask)
        return open_source(data, memory=memory, fitted_feature_count=feature_count, **options)

    def preprocess_input(self, source: Source) -> Source:
        """`source` after the model's preprocessing and mask. Refuses data with other features."""
        mask, columns = self.feature_mask, None
        names, labels = self.feature_names, source.feature_names
        if mask is not None and names and labels and matches_by_name(labels, names):
            columns = np.array(match_names(labels, names, "The input"))
        elif mask is not None:
            columns = np.flatnonzero(mask)
            shapes.check_width(self, source, len(mask), "features")
        else:
            shapes.check_width(self, source, self.n_features, "features")
        shapes.check_feature_shape(self, source)
        if source.column_ranges:  # a fitted feature near the value must vary by far more than it is rounded
            source.check_rounded_constants(
                lambda value: not (np.hypot(self.shift - value, self.deviation) < abs(value) * 2.0**-24).any()
            )
        return preprocess_source(source, self.preprocess, columns)

    def create_executor(
        self,
        source: Source,
        device: str | None = None,
        memory: int | str | None = None,
        progress: bool = False,
    ) -> Executor:
        return create_executor(source, device, memory, progress, flops_per_row=2 * self.components.size)

    def get_projection(
        self,
        method: str,
        source: Source,
        whiten: bool | None = None,
        missing: str | None = None,
        epsilon: float = 0.0,
    ) -> Projection:
        """The step that applies the named method to each chunk of `source`, which is not preprocessed."""
        shapes.check_detached(source)
        if method == "inverse_transform":
            shapes.check_width(self, source, self.n_components or 1, "components")
        else:
            source = self.preprocess_input(source)
        whiten = self.whiten_scores if whiten is None else whiten
        return get_projection(self, method, source, whiten, missing or self.missing, epsilon)

    def apply_method(self, method: str, source: Source, executor: Executor, **overrides: Any) -> Any:
        """The named method on an open source, with the `overrides` that `get_projection` takes."""
        step = self.get_projection(method, source, **overrides)
        if method != "transform" and self.feature_mask is not None:
            step = step.expand_result(self.feature_mask)
        result = executor.map_blocks(source, step, step.width, step.dtype, method)
        return source.restore_result(shapes.restore_axes(self, result, source, method != "transform"))

    def _open_and_apply(self, method: str, data: Any, keywords: dict[str, Any], epsilon: float = 0.0) -> Any:
        whiten = keywords.pop("whiten") if method.endswith("transform") else None
        missing = keywords.pop("missing", None)
        if whiten is not None or missing is not None:
            Options(whiten=False if whiten is None else whiten, missing=missing or "error")
        if unknown := keywords.keys() - {"device", "memory", "progress"}:
            raise InputTypeError(f"{method}() has no option {min(unknown)!r}; see help(gpupca.Model).")
        is_inverse = method == "inverse_transform"
        data, is_single = shapes.add_sample_axis(self, data, is_inverse)
        memory = keywords.get("memory")
        source = shapes.open_scores(self, data, memory) if is_inverse else self.open_input(data, memory)
        executor = self.create_executor(source, **keywords)
        with executor.backend.open_scope():
            result = self.apply_method(
                method, source, executor, whiten=whiten, missing=missing, epsilon=epsilon
            )
        return (result[..., 0] if self.features == "rows" else result[0]) if is_single else result
