"""What each kernel computes, in NumPy. Tests run the kernels' own source against the same references."""

import functools

import numpy as np
import scipy.sparse


def takes_block(kernel):
    """Replaces the arguments `BLOCK_PARAMETERS` by the centred float64 values and their weighted column sums."""

    @functools.wraps(kernel)
    def wrapper(constants, x, rows, d, row_step, column_step, shift, gain, offset, roots, *args):
        if constants["In"] == "BFloat16":
            x = (x.astype(np.uint32) << 16).view(np.float32)
        values = x.astype(np.float64, order="F")
        samples = values.T if constants["TRANSPOSED"] else values
        for part, ufunc in ((shift, np.subtract), (gain, np.multiply), (offset, np.subtract)):
            if part is not None:
                ufunc(samples, part, out=samples)
        if kernel.__name__ == "drop_rows":
            return kernel(constants, x, None, *args)
        if constants["CENTRING"] & 16:
            values[np.isnan(values)] = 0
        if roots is not None:
            samples *= roots[:, None]
        weighted = values if roots is None or constants["TRANSPOSED"] else values * roots[:, None]
        return kernel(constants, values, weighted.sum(axis=0), *args)

    return wrapper


@takes_block
def centre(constants, values, column_sums, lanes, out, sums):
    out[...] = values
    if sums is not None:
        sums[0] += column_sums


@takes_block
def moments(constants, values, column_sums, lanes, out):
    out[:, 0] += column_sums, (values * values).sum(axis=0)


@takes_block
def drop_rows(constants, values, column_sums, lanes, ignored, weights):
    weights[(np.isnan(values) & (True if ignored is None else ~ignored)).any(axis=1)] = 0


@takes_block
def narrow(constants, values, column_sums, out):
    groups, (rows, d) = constants["GROUPS"], values.shape
    padded, tile_rows = (
        np.pad(values, ((0, 0), (0, 4 * groups - d))),
        8 * (constants["THREADS"] // (4 * groups)),
    )
    first, second = np.tril_indices(groups)
    for totals, part in zip(out, np.array_split(padded, min(len(out), -(-rows // tile_rows))), strict=False):
        product = (part.T @ part).reshape(4, groups, 4, groups)
        totals[:16, : len(first)] += product[:, first, :, second].reshape(-1, 16).T
    out[0, 16, :d] += column_sums


def fold(constants, parts, count, d, total, peak):
    total += np.tril(parts.sum(axis=0, dtype=np.float64))
    np.fmax(peak, np.fmax.reduce(parts.diagonal(axis1=1, axis2=2)), out=peak)


def mirror(constants, total, d):
    np.copyto(total, total.T.copy(), where=~np.tri(d, dtype=bool))


def _choose_units(largest):
    return 2.0 ** (np.floor(np.log2(np.fmax(largest * 1.01, 1e-150))) - 22)


@takes_block
def cut(constants, values, column_sums, runs, run, side, digits, run_totals):
    slices, columns, d = constants["SLICES"], constants["COLUMNS"], values.shape[1]
    sample_size = 16 * constants["THREADS"] // columns
    for index in range(runs):
        part = values[index * run : (index + 1) * run]
        largest, units = np.fmax.reduce(np.abs(part), initial=0), np.ones(d)
        if slices > 1:
            sample = np.abs(part[np.arange(sample_size) * len(part) // sample_size])
            by_lane = np.fmax.reduce(sample.reshape(16, -1, d), initial=0)
            is_loose = (len(part) > 4096) & ((by_lane == by_lane.max(axis=0)).sum(axis=0) < 3)
            units = _choose_units(np.where(is_loose, 3, 1) * by_lane.max(axis=0))
            overflowed = np.logical_or.reduceat(largest > 0x7F0000 * units, np.arange(0, d, columns))
            units = np.where(overflowed.repeat(columns)[:d], _choose_units(largest), units)
        run_totals[index] = (
            column_sums * (index == 0),
            (part * part).sum(axis=0),
            np.where(largest > 0, units, 0),
        )
        whole = np.zeros((side, run), np.int32)
        whole[:d, : len(part)] = np.rint(part / units).T
        for digit_index in reversed(range(slices)):
            digits[digit_index * runs + index] = digit = whole.astype(np.int8)
            whole = (whole - digit) >> 8


def fold_slices(constants, parts, run_totals, runs, run, side, d, total, moments):
    units, multiplicity = run_totals[:, 2], np.tri(d) + np.tri(d, k=-1)
    weights = [2.0**32 * multiplicity, 2.0**16 * multiplicity, 2.0**25, 2.0**17]
    weights = [multiplicity] if constants["SLICES"] == 1 else weights
    for index, unit in enumerate(units):
        whole = sum(weight * part[:d, :d] for weight, part in zip(weights, parts[index::runs], strict=True))
        total += whole * unit[:, None] * unit
    moments += *run_totals[:, :2].sum(axis=0), run * (units**4).sum(axis=0)


def densify(constants, values, indices, starts, rows, d, out):
    out[np.repeat(np.arange(rows), np.diff(starts)), indices] = values


def sparse_product(constants, values, indices, starts, rows, dense, width, splits, out):
    matrix = scipy.sparse.csr_matrix((values.astype(np.float64), indices, starts), shape=(rows, len(dense)))
    out[...] = 0
    out[0] = matrix @ dense.astype(np.float64)
