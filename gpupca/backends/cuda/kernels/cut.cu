// Rounds each centred value to a multiple of a power of two, its unit, and cuts that integer into SLICES signed
// base-256 digits, the leading one first. `digits` is int8 (SLICES, runs, side, run): transposed, as the tensor cores
// require, and padded with zeros. Rows are permuted within a run, alike in all columns, so that accesses coalesce.
//
// A thread block converts COLUMNS columns of one run. It estimates their units from a sample, and converts the run a
// second time only if a value then exceeds the digits' range. With one slice the unit is 1.
// `run_totals` (runs, 3, d) receives the weighted sums, the sums of squares and the units (0 for a column of zeros).
constexpr int LANES = THREADS / COLUMNS, STEP = 16 * LANES;
constexpr double HEADROOM = 3, LARGEST_INTEGER = 0x7f0000;
constexpr double ROUNDING_BIAS = 6755399441055744.0 + 0x808080;  // 1.5 * 2^52, plus 128 for each digit

__device__ inline double choose_unit(double largest) {
    const long long exponent = __double_as_longlong(fmax(largest * 1.01, 1e-150)) & 0x7ff0000000000000LL;
    return __longlong_as_double(exponent) / (1 << 22);
}

// One thread's totals. `high_word` is the upper half of the largest magnitude, as integer maxima are cheap.
struct Totals {
    double sum = 0, squares = 0;
    int high_word = 0;
};

// Converts rows `row`, `row` + LANES, ... of one column: all 16 if IS_WHOLE, else those below `row` + `count`.
template <bool IS_WHOLE, class Source>
__device__ inline void convert_rows(
    const Source& block, long long row, int count, long long column, const Factors& of_column, double scale,
    Totals& totals, Bytes16 (&packed)[SLICES]) {
    auto from = block.x + (row * block.row_step + column * block.column_step);
    const long long step = prevent_hoisting(LANES * block.row_step);
    In stored[16] = {};  // all read before any is used, so that the reads are in flight together
#pragma unroll
    for (int k = 0; k < 16; ++k, from = from + step)
        if (IS_WHOLE || k * LANES < count) stored[k] = from[0];
#pragma unroll
    for (int k = 0; k < 16; ++k) {
        if (!IS_WHOLE && k * LANES >= count) continue;
        const Factors of_row = block.get_row_factors(row + k * LANES);
        const double value = block.centre(stored[k], of_row, of_column);
        const int high_word = __double_as_longlong(value) >> 32 & 0x7fffffff;
        totals.sum += value * of_row.root;
        totals.squares += value * value;
        totals.high_word = high_word > totals.high_word ? high_word : totals.high_word;
        // With 128 added to each digit they are plain bytes; flipping a byte's top bit subtracts it again.
        const unsigned int bytes = (unsigned int)__double_as_longlong(value * scale + ROUNDING_BIAS) ^ 0x808080u;
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice)
            packed[slice].words[k / 4] |= (bytes >> 8 * (SLICES - 1 - slice) & 255u) << 8 * (k % 4);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) cut(
    BLOCK_PARAMETERS, long long runs, long long run, long long side, Bytes16* __restrict__ digits,
    double* __restrict__ run_totals) {
    DECLARE_BLOCK(block);
    __shared__ double partial[3][COLUMNS][LANES + 1], excess[THREADS];
    const ThreadPosition at(threadIdx.x, COLUMNS, LANES, COLUMN_MAJOR);
    const int lane = at.lane, own = at.column, run_index = blockIdx.x / (side / COLUMNS);
    const long long column = blockIdx.x % (side / COLUMNS) * COLUMNS + own, start = run_index * run;
    const int length = column < d ? clamp_count(rows - start, run) : 0;
    const Factors of_column = block.get_column_factors(column < d ? column : 0);
    double unit = 1, largest = 0, sum = 0, squares = 0;

    if (SLICES > 1) {
#pragma unroll 8
        for (int k = 0; k < (length ? 16 : 0); ++k) {
            const long long row = start + (lane + k * LANES) * length / STEP;
            largest = fmax(largest, fabs(block.centre(block.read(row, column), block.get_row_factors(row), of_column)));
        }
        partial[2][own][lane] = largest;
        __syncthreads();
        for (int other = 0; other < LANES; ++other) largest = fmax(largest, partial[2][own][other]);
        // Headroom costs precision. That matters in short runs, where errors do not average out, and for repeated
        // values, whose errors add up; a maximum that recurs in the sample is probably the true one anyway.
        int recurrences = 0;
        for (int other = 0; other < LANES; ++other) recurrences += partial[2][own][other] == largest;
        unit = choose_unit(length > 4096 && recurrences < 3 ? HEADROOM * largest : largest);
    }

#pragma unroll 1
    for (int attempt = 0; attempt < 2; ++attempt) {
        const double scale = 1 / unit;
        Totals totals;
#pragma unroll 1
        for (int first = lane; first < run; first += STEP) {
            Bytes16 packed[SLICES] = {};
            if (first + 15 * LANES < length)
                convert_rows<true>(block, start + first, 0, column, of_column, scale, totals, packed);
            else
                convert_rows<false>(block, start + first, length - first, column, of_column, scale, totals, packed);
#pragma unroll
            for (int slice = 0; slice < SLICES; ++slice)
                digits[((slice * runs + run_index) * side + column) * (run / 16) + first / STEP * LANES + lane] = packed[slice];
        }
        sum = totals.sum, squares = totals.squares, largest = __longlong_as_double((long long)totals.high_word << 32);
        __syncthreads();
        partial[0][own][lane] = sum, partial[1][own][lane] = squares, partial[2][own][lane] = largest;
        excess[threadIdx.x] = largest - LARGEST_INTEGER * unit;
        __syncthreads();
        bool overflowed = false;
        for (int thread = 0; thread < THREADS; ++thread) overflowed |= excess[thread] > 0;
        for (int other = 0; other < LANES; ++other) largest = fmax(largest, partial[2][own][other]);
        if (SLICES == 1 || !overflowed) break;
        unit = choose_unit(largest);
    }

    if (lane > 0 || column >= d) return;
    for (int other = 1; other < LANES; ++other) sum += partial[0][own][other], squares += partial[1][own][other];
    const long long to = run_index * 3 * d + column;
    run_totals[to] = sum, run_totals[to + d] = squares, run_totals[to + 2 * d] = largest > 0 ? unit : 0;
}
