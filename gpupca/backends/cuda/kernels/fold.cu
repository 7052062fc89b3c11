// Adds the lower triangles of `parts` (count, d, d) to `total`. `peak` keeps the largest diagonal of any part.
extern "C" __global__ void fold(
    const Work* __restrict__ parts, long long count, long long d, double* __restrict__ total,
    double* __restrict__ peak) {
    const long long entry = get_thread_index(), i = entry / d, j = entry % d;
    if (i >= d || j > i) return;
    double sum = 0;
    Work largest = 0;
#pragma unroll 8
    for (long long part = 0; part < count; ++part) {
        const Work value = parts[part * d * d + entry];
        sum += to_double(value);
        largest = value > largest ? value : largest;
    }
    total[entry] += sum;
    if (i == j) peak[i] = fmax(peak[i], to_double(largest));
}
