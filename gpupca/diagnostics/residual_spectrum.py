"""The variances of the components that a model did not keep, computed in a pass over its fitted rows."""

from __future__ import annotations

import numpy as np

from gpupca.backends import Array
from gpupca.backends.dtypes import FLOAT64
from gpupca.diagnostics.components import VARIANCE_TARGETS, VarianceProfile, get_variance_profile
from gpupca.diagnostics.distances import DistanceCalculator
from gpupca.diagnostics.neighbours import compute_inner_products
from gpupca.sources import Chunk
from gpupca.stats.numerics import add_outer_product

_MAX_FEATURES = 4096
_MIN_RELATIVE_VARIANCE = 1e-9  # below it, a float64 product leaves fewer than six digits


class ResidualSpectrum:
    """Computes the whole spectrum from the d x d scatter matrix or, for few rows, their n x n Gram matrix."""

    def __init__(self, calculator: DistanceCalculator, use_gram: bool) -> None:
        self.calculator, self.backend, self.use_gram = calculator, calculator.executor.backend, use_gram
        self.scatter: Array = 0.0

    def add_chunk(self, chunk: Chunk) -> None:
        if not self.use_gram:
            sums = self.backend.compute_scatter(chunk.data, self.calculator.centring, None, FLOAT64)
            self.scatter += sums.products

    def compute_profile(self, rows: Array) -> VarianceProfile:
        """The model's own variances, then the others. With `use_gram`, `rows` holds all the fitted rows."""
        calculator, model = self.calculator, self.calculator.model
        if self.use_gram:
            shifted = calculator.shift_rows(rows)
            products = compute_inner_products(shifted, shifted, calculator.origin)
        else:
            products = self.backend.to_host(self.scatter)
            if calculator.bias is not None:
                products = add_outer_product(products, np.sqrt(model.n_samples) * calculator.bias)
        kept = get_variance_profile(model)
        variances = np.linalg.eigvalsh(products)[::-1] / (model.n_samples - 1)
        variances = variances[variances > _MIN_RELATIVE_VARIANCE * variances[0]][len(kept.stretch) :]
        stretch = np.sqrt(variances) * calculator.unit
        fractions = (stretch / kept.stretch[0]) ** 2 * kept.fractions[0]
        return VarianceProfile(np.r_[kept.stretch, stretch], np.r_[kept.fractions, fractions])


def plan_residual_spectrum(calculator: DistanceCalculator, max_rows: int) -> ResidualSpectrum | None:
    """None if the model reaches every variance target, if the input has another row count than the fit, or if
    neither matrix fits the budget. `max_rows` is the number of rows that the caller can keep in memory."""
    model, source, executor = calculator.model, calculator.source, calculator.executor
    n, d = model.n_samples, model.n_features
    use_gram = n <= min(max_rows, d) and 48 * n * n <= executor.budget
    capacity = min(executor.budget, executor.backend.get_capacity(executor.budget))
    if (
        get_variance_profile(model).count_components(VARIANCE_TARGETS[-1]) is None
        and source.n_rows in (None, n + model.n_dropped)
        and (use_gram or (d <= _MAX_FEATURES and 64 * d * d <= capacity))
    ):
        return ResidualSpectrum(calculator, use_gram)
    return None
