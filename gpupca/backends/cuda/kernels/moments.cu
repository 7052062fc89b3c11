// Adds each thread's weighted sum and sum of squares of centred values to `out` (2, lanes, d).
extern "C" __global__ void moments(BLOCK_PARAMETERS, long long lanes, double* __restrict__ out) {
    if (get_thread_index() >= lanes * d) return;
    DECLARE_BLOCK(block);
    const ThreadPosition at(get_thread_index(), d, lanes, COLUMN_MAJOR);
    const Factors of_column = block.get_column_factors(at.column);
    double sum = 0, squares = 0;
    const auto read = [&](long long row) { return block.read(row, at.column); };
    for_each(at.lane, rows, lanes, read, [&](long long row, In stored) {
        const Factors of_row = block.get_row_factors(row);
        const double value = block.centre(stored, of_row, of_column);
        sum += value * of_row.root;
        squares += value * value;
    });
    out[at.lane * d + at.column] += sum;
    out[(lanes + at.lane) * d + at.column] += squares;
}
