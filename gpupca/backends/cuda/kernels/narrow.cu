// The whole pass for d <= WIDTH in one read of x: centre a tile of rows into shared memory, then multiply it.
// Group g is the columns g, g + GROUPS, g + 2 GROUPS and g + 3 GROUPS. A team has one thread for each pair of
// groups (first >= second), which keeps their 4 x 4 products in registers. Teams take the tile's rows in turn.
// `out` is (blocks, 17, THREADS). Rows 0-15 add up those products, thread by thread, and row 16 the column sums
// as (LANES, WIDTH).
constexpr int WIDTH = 4 * GROUPS, LANES = THREADS / WIDTH, DEPTH = 8, TILE = LANES * DEPTH;
constexpr int PAIRS = GROUPS * (GROUPS + 1) / 2, TEAMS = THREADS / PAIRS;
static_assert(TEAMS >= 1 && LANES >= 1, "too many columns for one block");

extern "C" __global__ void __launch_bounds__(THREADS) narrow(
    BLOCK_PARAMETERS, double* __restrict__ out) {
    DECLARE_BLOCK(block);
    __shared__ double tile[TILE][WIDTH + GROUPS];  // padded, so that the teams in a warp use different banks
    const int thread = threadIdx.x, team = thread / PAIRS;
    int first = 0, second = thread % PAIRS;
    while (second > first) second -= ++first;

    const ThreadPosition at(thread, WIDTH, LANES, COLUMN_MAJOR);
    const int lane = at.lane, column = at.column;
    const bool loads = thread < LANES * WIDTH, has_column = loads && column < d;
    const Factors of_column = block.get_column_factors(has_column ? column : 0);
    double products[4][4] = {}, sum = 0;

    for (long long start = (long long)blockIdx.x * TILE; start < rows; start += (long long)gridDim.x * TILE) {
        const long long from = (start + lane) * row_step + column * column_step;
        const int row_count = !has_column ? 0 : rows - start < TILE ? (int)(rows - start) : TILE;
        In stored[DEPTH] = {};  // read before any is used, so that the reads are in flight together
#pragma unroll
        for (int k = 0; k < DEPTH; ++k)
            if (lane + k * LANES < row_count) stored[k] = x[from + k * LANES * row_step];
        if (loads) {
#pragma unroll
            for (int k = 0; k < DEPTH; ++k) {
                const bool is_inside = lane + k * LANES < row_count;
                const Factors of_row = block.get_row_factors(is_inside ? start + lane + k * LANES : 0);
                const double value = is_inside ? block.centre(stored[k], of_row, of_column) : 0.0;
                tile[lane + k * LANES][column] = value;
                sum += value * of_row.root;
            }
        }
        __syncthreads();
        if (team < TEAMS) {
#pragma unroll 2
            for (int row = team; row < TILE; row += TEAMS) {
#pragma unroll
                for (int i = 0; i < 4; ++i)
#pragma unroll
                    for (int j = 0; j < 4; ++j)
                        products[i][j] += tile[row][first + i * GROUPS] * tile[row][second + j * GROUPS];
            }
        }
        __syncthreads();
    }

    const long long own = (long long)blockIdx.x * 17 * THREADS;
#pragma unroll
    for (int k = 0; k < 16; ++k) out[own + k * THREADS + thread] += products[k / 4][k % 4];
    if (loads) out[own + 16 * THREADS + lane * WIDTH + column] += sum;
}
