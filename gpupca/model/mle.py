"""The number of components by Minka, "Automatic choice of dimensionality for PCA" (NIPS 2000)."""

import math

import numpy as np


def choose_likeliest_count(variances: np.ndarray, n: float) -> int:
    """The k in 1 .. d - 1 with the most evidence, from all d variances (largest first, in any unit)."""
    d, rank = len(variances), int(np.count_nonzero(variances))
    if rank < d or d == 1:  # noise of variance 0 has infinite likelihood
        return max(rank, 1)
    spectrum = variances / variances[0]
    logs, tails = np.log(spectrum), np.cumsum(spectrum[::-1])[::-1]

    def compute_log_gap(larger: np.ndarray | float, smaller: np.ndarray | float) -> np.ndarray:
        """log(1 - smaller / larger). Laplace's approximation fails at a tie, so that gets a neutral gap."""
        gap = 1 - np.asarray(smaller) / larger
        return np.log(np.where(gap > 1e-9, gap, n**-0.5))

    evidence, prior, among_kept = [], 0.0, 0.0
    for k in range(1, d):
        last, rest, noise = spectrum[k - 1], d - k, tails[k] / (d - k)
        prior += math.lgamma((rest + 1) / 2) - (rest + 1) / 2 * math.log(math.pi) - math.log(2)
        # The Hessian has a factor n (λi - λj)(1/μj - 1/μi) for each kept i and later j, with μ the model's λ.
        among_kept += (compute_log_gap(last, spectrum[k:]) + logs[k - 1]).sum()
        among_kept += (compute_log_gap(spectrum[: k - 1], last) - logs[k - 1]).sum()
        pairs = d * k - k * (k + 1) / 2
        hessian = (
            among_kept
            + rest * (compute_log_gap(spectrum[:k], noise) - math.log(noise)).sum()
            + pairs * math.log(n)
        )
        likelihood = -n / 2 * (logs[:k].sum() + rest * math.log(noise))
        evidence.append(
            prior + likelihood + (pairs + k) / 2 * math.log(2 * math.pi) - hessian / 2 - k / 2 * math.log(n)
        )
    return int(np.argmax(evidence)) + 1
