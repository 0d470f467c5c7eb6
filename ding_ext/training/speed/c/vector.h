/* Vectors of floats. The kernels are built once for AVX2 and once for AVX-512. */
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#ifdef __AVX512F__
#define LANES 16
#define multiply_add _mm512_fmadd_ps
#define broadcast _mm512_set1_ps
#define square_root _mm512_sqrt_ps
#define nonzero_lanes(values) (uint64_t)_mm512_cmp_ps_mask(values, (Vector){0}, _CMP_NEQ_UQ)
#define load_first(from, count) _mm512_maskz_loadu_ps((1 << (count)) - 1, from)
#define store_first(to, values, count) _mm512_mask_storeu_ps(to, (1 << (count)) - 1, values)
#else
#define LANES 8
#define multiply_add _mm256_fmadd_ps
#define broadcast _mm256_set1_ps
#define square_root _mm256_sqrt_ps
#define nonzero_lanes(values) (uint64_t)_mm256_movemask_ps(_mm256_cmp_ps(values, (Vector){0}, _CMP_NEQ_UQ))
#define first_lanes(count) ((__m256i)((Mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)(count)))
#define load_first(from, count) _mm256_maskload_ps(from, first_lanes(count))
#define store_first(to, values, count) _mm256_maskstore_ps(to, first_lanes(count), values)
#endif

typedef int64_t Size;
/* With `may_alias`, GCC would keep an array of these out of the registers. */
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));

/* Both touch the first `count` lanes alone. The others load as zero. */
INLINE Vector load(const float *from, Size count) {
    return count >= LANES ? *(const Vector *)from : (Vector)load_first(from, count);
}

INLINE void store(float *to, Vector values, Size count) {
    if (count >= LANES) *(Vector *)to = values;
    else store_first(to, values, count);
}

/* Run the statements for each vector of `length` floats, which they reach by LOAD and STORE. */
#define FOR_VECTORS(length, ...) \
    do { \
        const Size all = (length); \
        Size at = 0; \
        for (const Size count = LANES; at + count <= all; at += count) { __VA_ARGS__; } \
        const Size count = all - at; \
        if (count) { __VA_ARGS__; } \
    } while (0)
#define LOAD(array) load((array) + at, count)
#define STORE(array, values) store((array) + at, values, count)

INLINE float sum_lanes(Vector values) {
    __m128 sums = {0};
    for (int lane = 0; lane < LANES; lane += 4) sums += _mm_loadu_ps((const float *)&values + lane);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* Zero where `gate` is at most zero. A NaN passes, as it does in torch's ReLU and in its gradient. */
INLINE Vector gated(Vector values, Vector gate) { return (Vector)((Mask)values & ~(gate <= 0)); }
