// Shared by every kernel. No header is included, so NVRTC alone can compile them.
// No kernel uses atomics: each total is summed in a fixed order, so a rerun is bit-identical.

struct BFloat16 { unsigned short bits; };
struct alignas(16) Bytes16 { unsigned int words[4]; };

#ifdef __CUDACC__
struct Half { unsigned short bits; };

// CuPy compiles with -ftz=true, under which a cast would flush subnormal floats to 0.
__device__ inline double to_double(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}

__device__ inline double to_double(Half value) {
    double wide;
    asm("cvt.f64.f16 %0, %1;" : "=d"(wide) : "h"(value.bits));
    return wide;
}

__device__ inline void round_to(double value, float& result) {
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
}

// Hides `value` from the optimiser, which would otherwise precompute its multiples and run out of registers.
__device__ inline long long prevent_hoisting(long long value) {
    asm volatile("" : "+l"(value));
    return value;
}
#endif

__device__ inline double to_double(BFloat16 value) { return to_double(__uint_as_float((unsigned int)value.bits << 16)); }
template <class Stored> __device__ inline double to_double(Stored value) { return (double)value; }
__device__ inline void round_to(double value, double& result) { result = value; }

__device__ inline long long get_thread_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int clamp_count(long long count, int limit) { return count < 0 ? 0 : count < limit ? count : limit; }

// The parts of the centring that a kernel is compiled to apply, as a bit mask.
enum { SHIFT = 1, GAIN = 2, OFFSET = 4, ROOTS = 8, FILL = 16 };

// The part of the centring that belongs to one row or one column: a feature's map, or a sample's weight root.
struct Factors { double shift = 0, gain = 1, offset = 0, root = 1; };

// A (rows, d) array of any layout, with the map x -> ((x - shift) * gain - offset) * root, computed in float64.
// PARTS selects among these, and its FILL maps NaN to 0. Features are columns, or rows if FEATURE_ROWS.
// A kernel receives the members in order, as its parameters BLOCK_PARAMETERS (see launch.py).
template <class Stored, int PARTS, bool FEATURE_ROWS> struct Block {
    using Value = Stored;
    const Stored* __restrict__ x;
    long long rows, d, row_step, column_step;
    const double* __restrict__ shift;
    const double* __restrict__ gain;
    const double* __restrict__ offset;
    const double* __restrict__ roots;

    __device__ Stored read(long long row, long long column) const { return x[row * row_step + column * column_step]; }
    __device__ Factors get_row_factors(long long row) const { return get_factors(row, FEATURE_ROWS); }
    __device__ Factors get_column_factors(long long column) const { return get_factors(column, !FEATURE_ROWS); }

    __device__ double centre(Stored stored, const Factors& row, const Factors& column) const {
        const Factors &feature = FEATURE_ROWS ? row : column, &sample = FEATURE_ROWS ? column : row;
        double value = to_double(stored);
        if (PARTS & SHIFT) value -= feature.shift;
        if (PARTS & GAIN) value *= feature.gain;
        if (PARTS & OFFSET) value -= feature.offset;
        if (PARTS & FILL && value != value) value = 0;
        return PARTS & ROOTS ? value * sample.root : value;
    }

    __device__ Factors get_factors(long long index, bool is_feature) const {
        Factors factors;
        if (PARTS & SHIFT && is_feature) factors.shift = shift[index];
        if (PARTS & GAIN && is_feature) factors.gain = gain[index];
        if (PARTS & OFFSET && is_feature) factors.offset = offset[index];
        if (PARTS & ROOTS && !is_feature) factors.root = roots[index];
        return factors;
    }
};

#define DECLARE_BLOCK(name) \
    const Block<In, CENTRING, TRANSPOSED> name{x, rows, d, row_step, column_step, shift, gain, offset, roots}

// A thread's column, and its index among that column's `lanes` threads. Adjacent threads read adjacent values in
// either memory order.
struct ThreadPosition {
    long long column, lane;

    __device__ ThreadPosition(long long thread, long long d, long long lanes, bool column_major)
        : column(column_major ? thread / lanes : thread % d), lane(column_major ? thread % lanes : thread / d) {}
};

// Calls use(i, read(i)) for i = start, start + step, ... below stop, with eight reads in flight at a time.
template <class Read, class Use>
__device__ inline void for_each(long long start, long long stop, long long step, Read read, Use use) {
    for (; start + 7 * step < stop; start += 8 * step) {
        decltype(read(0)) values[8];
#pragma unroll
        for (int k = 0; k < 8; ++k) values[k] = read(start + k * step);
#pragma unroll
        for (int k = 0; k < 8; ++k) use(start + k * step, values[k]);
    }
#pragma unroll 1
    for (; start < stop; start += step) use(start, read(start));
}

