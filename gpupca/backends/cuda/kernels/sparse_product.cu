// A CSR matrix times `dense` (d, width). Each row's entries are divided into `splits`, so that a few long rows
// still fill the device, and `out` is (splits, rows, width).
extern "C" __global__ void sparse_product(
    const In* __restrict__ values, const Index* __restrict__ indices, const Index* __restrict__ starts,
    long long rows, const Work* __restrict__ dense, long long width, long long splits, double* __restrict__ out) {
    const long long column = get_thread_index() % width, line = get_thread_index() / width;
    const long long split = line % splits, row = line / splits;
    if (row >= rows) return;
    double sum = 0;
    const auto read = [&](long long k) { return dense[indices[k] * width + column]; };
    for_each(starts[row] + split, starts[row + 1], splits, read, [&](long long k, Work stored) {
        sum += to_double(values[k]) * to_double(stored);
    });
    out[(split * rows + row) * width + column] = sum;
}
