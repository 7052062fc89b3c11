// Copies the lower triangle of `total` (d, d) to the upper.
extern "C" __global__ void mirror(double* __restrict__ total, long long d) {
    const long long entry = get_thread_index(), i = entry / d, j = entry % d;
    if (i < j) total[entry] = total[j * d + i];
}
