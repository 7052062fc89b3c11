// Writes a CSR matrix with no duplicate entries into `out` (rows, d), which holds zeros. 32 threads share a row.
extern "C" __global__ void densify(
    const In* __restrict__ values, const Index* __restrict__ indices, const Index* __restrict__ starts,
    long long rows, long long d, In* __restrict__ out) {
    const long long row = get_thread_index() / 32;
    if (row >= rows) return;
    for (long long k = starts[row] + get_thread_index() % 32; k < starts[row + 1]; k += 32)
        out[row * d + indices[k]] = values[k];
}
