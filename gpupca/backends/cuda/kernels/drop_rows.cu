// Sets `weights[row]` to 0 for each row that has a NaN in a column not marked in `ignored`, which may be null.
extern "C" __global__ void drop_rows(
    BLOCK_PARAMETERS, long long lanes, const bool* __restrict__ ignored, double* __restrict__ weights) {
    if (get_thread_index() >= lanes * d) return;
    DECLARE_BLOCK(block);
    const ThreadPosition at(get_thread_index(), d, lanes, COLUMN_MAJOR);
    if (ignored && ignored[at.column]) return;
    const auto read = [&](long long row) { return block.read(row, at.column); };
    for_each(at.lane, rows, lanes, read, [&](long long row, In stored) {
        if (to_double(stored) != to_double(stored)) weights[row] = 0;
    });
}
