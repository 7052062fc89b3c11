// Adds products of slices to `total` (d, d). For slices a, b and c, `parts` is (4, runs, side, side) and holds a'a,
// b'b, b'a and c'a; for one slice it holds a'a alone. Only the lower triangles of a'a and b'b are read. Entries count
// twice, in place of their transposes, so the caller must average `total` with its transpose.
// `moments` (3, d) accumulates the sums, the squares and `run` times unit^4, from `run_totals` (see cut.cu).
extern "C" __global__ void fold_slices(
    const int* __restrict__ parts, const double* __restrict__ run_totals, long long runs, long long run, long long side,
    long long d, double* __restrict__ total, double* __restrict__ moments) {
    const long long entry = get_thread_index(), i = entry / d, j = entry % d, size = runs * side * side;
    if (i >= d) return;
    double sum = 0;
#pragma unroll 4
    for (long long index = 0; index < runs; ++index) {
        const long long from = (index * side + i) * side + j, units = (index * 3 + 2) * d;
        long long whole = j > i ? 0 : parts[from];
        if (SLICES > 1 && j <= i) whole = whole * 65536 + parts[size + from];
        if (j < i) whole *= 2;
        if (SLICES > 1) whole += parts[2 * size + from] * 512LL + parts[3 * size + from] * 2LL;
        sum += whole * run_totals[units + i] * run_totals[units + j];
    }
    total[entry] += sum * (SLICES > 1 ? 65536 : 1);
    if (entry >= d) return;
    for (long long index = 0; index < runs; ++index) {
        const double unit = run_totals[(index * 3 + 2) * d + j];
        moments[j] += run_totals[index * 3 * d + j];
        moments[d + j] += run_totals[(index * 3 + 1) * d + j];
        moments[2 * d + j] += run * (unit * unit) * (unit * unit);
    }
}
