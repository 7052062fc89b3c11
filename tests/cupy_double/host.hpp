// Runs CUDA kernel text on the host. Each thread is a coroutine that runs alone from one barrier to the next,
// so a missing barrier gives a wrong result every time. Pointers know their bounds.
#include <coroutine>

struct Dimension { unsigned int x; };
static Dimension threadIdx, blockIdx, blockDim, gridDim;
static int faults;
enum { OUT_OF_BOUNDS = 1, MISALIGNED = 2, BARRIER_MISSED = 4 };

struct Argument { long long value, low, high; };

template <class T> struct Pointer {
    Argument given;
    Pointer(Argument argument) : given(argument) {}
    Pointer(decltype(nullptr)) : given{} {}
    Pointer operator+(long long i) const { return Argument{given.value + i * (long long)sizeof(T), given.low, given.high}; }
    explicit operator bool() const { return given.value; }
    T& operator[](long long i) const {
        alignas(16) static char spare[16];
        const long long size = sizeof(T), address = given.value + i * size;
        const int fault = address < given.low || address + size > given.high ? OUT_OF_BOUNDS
                          : address % size ? MISALIGNED : 0;
        faults |= fault;
        return *(T*)(fault ? (long long)spare : address);
    }
};

struct Thread {
    struct promise_type {
        Thread get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
        std::suspend_always initial_suspend() { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        void return_void() {}
        void unhandled_exception() {}
    };
    std::coroutine_handle<> handle;
};

template <class Start> int run_grid(int blocks, int threads, Start start) {
    faults = 0;
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        std::coroutine_handle<> all[1024];
        for (int i = 0; i < threads; ++i) all[i] = start().handle;
        for (int waiting = threads; waiting == threads;) {
            waiting = 0;
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
                all[threadIdx.x].resume();
                waiting += !all[threadIdx.x].done();
            }
            if (waiting && waiting < threads) faults |= BARRIER_MISSED;
        }
        for (int i = 0; i < threads; ++i) all[i].destroy();
    }
    return faults;
}

#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() co_await std::suspend_always{}
#define fmax __builtin_fmax
#define fabs __builtin_fabs

#define __uint_as_float(value) __builtin_bit_cast(float, value)
#define __double_as_longlong(value) __builtin_bit_cast(long long, value)
#define __longlong_as_double(value) __builtin_bit_cast(double, value)

inline double to_double(float value) { return value; }
inline long long prevent_hoisting(long long value) { return value; }
inline void round_to(double value, float& result) { result = value; }

struct Half { unsigned short bits; };

inline double to_double(Half value) {
    const int exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
    const float size = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
                       : exponent     ? __builtin_ldexpf(1024 + fraction, exponent - 25)
                                      : __builtin_ldexpf(fraction, -24);
    return value.bits >> 15 ? -size : size;
}
