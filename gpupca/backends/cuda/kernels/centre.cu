// Writes the centred block to `out` (rows, d), in the block's memory order.
// Unless `sums` (lanes, d) is null, each thread adds its weighted column sum to its own entry.
extern "C" __global__ void centre(BLOCK_PARAMETERS, long long lanes, Work* __restrict__ out, double* __restrict__ sums) {
    if (get_thread_index() >= lanes * d) return;
    DECLARE_BLOCK(block);
    const ThreadPosition at(get_thread_index(), d, lanes, COLUMN_MAJOR);
    const Factors of_column = block.get_column_factors(at.column);
    double sum = 0;
    const auto read = [&](long long row) { return block.read(row, at.column); };
    for_each(at.lane, rows, lanes, read, [&](long long row, In stored) {
        const Factors of_row = block.get_row_factors(row);
        const double value = block.centre(stored, of_row, of_column);
        round_to(value, out[COLUMN_MAJOR ? at.column * rows + row : row * d + at.column]);
        sum += value * of_row.root;
    });
    if (sums) sums[at.lane * d + at.column] += sum;
}
