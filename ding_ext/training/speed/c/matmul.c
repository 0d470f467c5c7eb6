/* A matrix product that skips the zeros of its left operand.
 *
 * ReLU zeroes half of a hidden layer's values or more, and the same share of its gradients. Each result is the bias
 * and then a chain of fused multiply-adds in the order of the inner index, so leaving out a zero changes no bit.
 */
#include "vector.h"

/* A panel of the right operand, DEPTH by WIDTH, stays in the first-level cache while ROWS rows pass over it. */
#define WIDTH (8 * LANES)
#define DEPTH 64 /* so that one word marks a row's nonzeros */
#define ROWS 256
#define TILE_ROWS 6
/* The first strip of rows tells whether a block is sparse. */
#define STRIP 16
/* Multiply-adds that repay waking one more thread. */
#define WORK_FOR_A_THREAD (1 << 19)

typedef struct {
    const float *values;
    Size row_stride, column_stride;
} Matrix;

typedef struct {
    Matrix left, right;
    const float *bias, *gate; /* either may be null; `gate` is laid out as `out` is */
    float *out;
    Size rows, depth, columns, relu, threads;
} Product;

INLINE Matrix from(Matrix matrix, Size row, Size column) {
    matrix.values += row * matrix.row_stride + column * matrix.column_stride;
    return matrix;
}

INLINE void transpose_8_by_4(float *to, Size to_stride, const float *source, Size stride) {
    __m256 pair[4];
    for (int i = 0; i < 4; i++) { /* GCC 9 has no _mm256_loadu2_m128 */
        __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(source + i * stride));
        pair[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(source + (i + 4) * stride), 1);
    }
    __m256 low_a = _mm256_unpacklo_ps(pair[0], pair[1]), low_b = _mm256_unpacklo_ps(pair[2], pair[3]);
    __m256 high_a = _mm256_unpackhi_ps(pair[0], pair[1]), high_b = _mm256_unpackhi_ps(pair[2], pair[3]);
    _mm256_storeu_ps(to, _mm256_shuffle_ps(low_a, low_b, 0x44));
    _mm256_storeu_ps(to + to_stride, _mm256_shuffle_ps(low_a, low_b, 0xEE));
    _mm256_storeu_ps(to + 2 * to_stride, _mm256_shuffle_ps(high_a, high_b, 0x44));
    _mm256_storeu_ps(to + 3 * to_stride, _mm256_shuffle_ps(high_a, high_b, 0xEE));
}

/* Copy into contiguous rows, each filled up with zeros to a whole number of vectors. */
static void pack(float *to, Size stride, Matrix source, Size rows, Size columns) {
    Size done_rows = 0, done_columns = 0;
    if (columns % LANES)
        for (Size row = 0; row < rows; row++) *(Vector *)(to + row * stride + columns / LANES * LANES) = (Vector){0};
    if (source.column_stride == 1) {
        done_rows = rows, done_columns = columns / LANES * LANES;
        for (Size row = 0; row < rows; row++)
            for (Size column = 0; column < done_columns; column += LANES)
                *(Vector *)(to + row * stride + column) = load(from(source, row, column).values, LANES);
    } else if (source.row_stride == 1) {
        done_rows = rows / 4 * 4, done_columns = columns / 8 * 8;
        for (Size column = 0; column < done_columns; column += 8)
            for (Size row = 0; row < done_rows; row += 4)
                transpose_8_by_4(to + row * stride + column, stride, from(source, row, column).values,
                                 source.column_stride);
    }
    for (Size row = done_columns == columns ? done_rows : 0; row < rows; row++)
        for (Size column = row < done_rows ? done_columns : 0; column < columns; column++)
            to[row * stride + column] = *from(source, row, column).values;
}

INLINE uint64_t nonzeros_of(const float *row, Size depth) {
    uint64_t bits = 0;
    if (depth == DEPTH) FOR_VECTORS(DEPTH, bits |= nonzero_lanes(LOAD(row)) << at); /* the same, unrolled */
    else FOR_VECTORS(depth, bits |= nonzero_lanes(LOAD(row)) << at);
    return bits;
}

/* Says whether a block has enough zeros to gain from. If so its rows are made contiguous, in `spare` if need be. */
static int is_sparse(Matrix *block, float *spare, Size rows, Size depth) {
    Size height = MIN(STRIP, rows), count = 0, copied = block->column_stride != 1;
    Matrix plain = copied ? (Matrix){spare, DEPTH, 1} : *block;
    if (copied) pack(spare, DEPTH, *block, height, depth);
    for (Size row = 0; row < height; row++)
        count += __builtin_popcountll(nonzeros_of(from(plain, row, 0).values, depth));
    if (rows > TILE_ROWS && 4 * count > 3 * height * depth) return 0;
    for (Size row = STRIP; copied && row < rows; row += STRIP)
        pack(spare + row * DEPTH, DEPTH, from(*block, row, 0), MIN(STRIP, rows - row), depth);
    *block = plain;
    return 1;
}

/* A block that is needed next, as runs of neighbouring values. A pass fetches one run with each of its rows. */
typedef struct {
    const float *values;
    Size runs, length, stride;
} Ahead;

INLINE Ahead ahead_of(Matrix block, Size rows, Size columns) {
    if (block.column_stride == 1) return (Ahead){block.values, rows, columns, block.row_stride};
    return (Ahead){block.values, block.row_stride == 1 ? columns : 0, rows, block.column_stride};
}

INLINE void fetch(const Ahead *ahead, Size run) {
    if (run < ahead->runs)
        for (Size at = 0; at < ahead->length; at += 16) __builtin_prefetch(ahead->values + run * ahead->stride + at, 0, 2);
}

/* Where a pass over one panel starts its sums, and what it does with them. */
typedef struct {
    const float *start, *gate;
    float *out;
    Size start_stride, stride, relu;
    Ahead left, right;
} Sums;

INLINE Vector begin(const Sums *sums, Size row, Size column, Size count) {
    return load(sums->start + row * sums->start_stride + column, count);
}

INLINE void finish(const Sums *sums, Size row, Size column, Size count, Vector total) {
    Size at = row * sums->stride + column;
    if (sums->relu) total = gated(total, total);
    if (sums->gate) total = gated(total, load(sums->gate + at, count));
    if (count == 1) sums->out[at] = total[0];
    else store(sums->out + at, total, count);
}

/* After the first pass over a block, its sums are in the cache. */
INLINE void fetch_for(const Sums *sums, Size row, Size distance) {
    for (int line = 0; line < WIDTH; line += 16) {
        if (!sums->start_stride) __builtin_prefetch(sums->out + (row + distance) * sums->stride + line, 1);
        if (sums->gate) __builtin_prefetch(sums->gate + (row + distance) * sums->stride + line);
    }
    fetch(&sums->left, row);
    fetch(&sums->right, row);
}

/* A row's nonzeros are found while the row before it is multiplied, which hides the wait for its values. */
static NOINLINE void sparse_pass(Matrix block, const float *panel, Sums sums, Size rows, Size depth) {
    uint64_t next = nonzeros_of(block.values, depth);
    for (Size row = 0; row < rows; row++) {
        const float *left = from(block, row, 0).values;
        uint64_t nonzeros = next;
        if (row + 1 < rows) next = nonzeros_of(left + block.row_stride, depth);
        Vector totals[8];
#pragma GCC unroll 8
        for (int v = 0; v < 8; v++) totals[v] = begin(&sums, row, v * LANES, LANES);
        fetch_for(&sums, row, 4);
        for (; nonzeros; nonzeros &= nonzeros - 1) {
            Size place = __builtin_ctzll(nonzeros);
            const Vector *weights = (const Vector *)(panel + place * WIDTH);
            Vector value = broadcast(left[place]);
#pragma GCC unroll 8
            for (int v = 0; v < 8; v++) totals[v] = multiply_add(value, weights[v], totals[v]);
        }
#pragma GCC unroll 8
        for (int v = 0; v < 8; v++) finish(&sums, row, v * LANES, LANES, totals[v]);
    }
}

/* `height` rows by `vectors` vectors, of which the last has `last` lanes. The first two are constants. */
INLINE void dense_tile(Matrix block, const float *panel, const Sums *sums, Size row, Size column, Size depth,
                       int height, int vectors, Size last) {
    Vector totals[TILE_ROWS][2];
    const float *left = from(block, row, 0).values;
    for (int r = 0; r < height; r++)
        for (int v = 0; v < vectors; v++)
            totals[r][v] = begin(sums, row + r, column + v * LANES, v + 1 < vectors ? LANES : last);
    for (const float *end = panel + depth * WIDTH; panel < end; panel += WIDTH, left += block.column_stride) {
        const Vector *weights = (const Vector *)(panel + column);
        for (int r = 0; r < height; r++) {
            Vector value = broadcast(left[r * block.row_stride]);
            for (int v = 0; v < vectors; v++) totals[r][v] = multiply_add(value, weights[v], totals[r][v]);
        }
    }
    for (int r = 0; r < height; r++)
        for (int v = 0; v < vectors; v++)
            finish(sums, row + r, column + v * LANES, v + 1 < vectors ? LANES : last, totals[r][v]);
}

INLINE void dense_rows(Matrix block, const float *panel, const Sums *sums, Size row, Size depth, Size width,
                       int height) {
    for (int r = 0; r < height; r++) fetch_for(sums, row + r, TILE_ROWS);
    Size column = 0;
    for (; width - column >= 2 * LANES; column += 2 * LANES)
        dense_tile(block, panel, sums, row, column, depth, height, 2, LANES);
    Size rest = width - column;
    if (rest > LANES) dense_tile(block, panel, sums, row, column, depth, height, 2, rest - LANES);
    else if (rest) dense_tile(block, panel, sums, row, column, depth, height, 1, rest);
}

static NOINLINE void dense_pass(Matrix block, const float *panel, Sums sums, Size rows, Size depth, Size width) {
    Size row = 0;
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS) dense_rows(block, panel, &sums, row, depth, width, TILE_ROWS);
    if (rows - row >= 4) dense_rows(block, panel, &sums, row, depth, width, 4), row += 4;
    for (; row < rows; row++) dense_rows(block, panel, &sums, row, depth, width, 1);
}

/* A network's single output: each row against one contiguous column. */
static void dot_rows(const Product *p, Size first, Size end) {
    Sums sums = {.gate = p->gate, .out = p->out, .stride = 1, .relu = p->relu};
    for (Size row = first; row < end; row++) {
        const float *left = from(p->left, row, 0).values;
        Vector totals = {0};
        FOR_VECTORS(p->depth, totals = multiply_add(LOAD(left), LOAD(p->right.values), totals));
        finish(&sums, row, 0, 1, broadcast(sum_lanes(totals) + (p->bias ? *p->bias : 0)));
    }
}

/* The gradient of that output's weights: one row against contiguous rows. */
static void add_up_rows(const Product *p) {
    FOR_VECTORS(p->columns, STORE(p->out, (Vector){0}));
    for (Size k = 0; k < p->depth; k++) {
        Vector value = broadcast(*from(p->left, 0, k).values);
        const float *right = from(p->right, k, 0).values;
        float *out = p->out;
        FOR_VECTORS(p->columns, STORE(out, multiply_add(value, LOAD(right), LOAD(out))));
    }
}

/* The rows from `row` to `end`. */
static void multiply_rows(const Product *p, Size row, Size end) {
    static const float zeros[WIDTH];
    float panel[DEPTH * WIDTH] __attribute__((aligned(64))), spare[ROWS * DEPTH] __attribute__((aligned(64)));
    for (Size k = 0; row < end;) {
        Size rows = MIN(ROWS, end - row), depth = MIN(DEPTH, p->depth - k), is_last = k + depth == p->depth;
        Size next_row = is_last ? row + rows : row, next_k = is_last ? 0 : k + depth;
        Size next_depth = MIN(DEPTH, p->depth - next_k);
        Matrix block = from(p->left, row, k);
        int sparse = p->columns >= WIDTH && is_sparse(&block, spare, rows, depth);
        for (Size column = 0; column < p->columns; column += WIDTH) {
            Size width = MIN(WIDTH, p->columns - column), at = row * p->columns + column;
            Sums sums = {
                .start = k ? p->out + at : p->bias ? p->bias + column : zeros,
                .start_stride = k ? p->columns : 0,
                .gate = is_last && p->gate ? p->gate + at : NULL,
                .relu = is_last && p->relu,
                .out = p->out + at,
                .stride = p->columns,
            };
            if (column + width < p->columns) {
                sums.right = ahead_of(from(p->right, k, column + width), depth, WIDTH);
            } else if (next_row < end) {
                sums.right = ahead_of(from(p->right, next_k, 0), next_depth, MIN(WIDTH, p->columns));
                sums.left = ahead_of(from(p->left, next_row, next_k), MIN(ROWS, end - next_row), next_depth);
            }
            pack(panel, WIDTH, from(p->right, k, column), depth, width);
            if (sparse && width == WIDTH) sparse_pass(block, panel, sums, rows, depth);
            else dense_pass(block, panel, sums, rows, depth, width);
        }
        row = next_row, k = next_k;
    }
}

static void multiply(const Product *p, Size first, Size end) {
    if (p->columns == 1 && p->left.column_stride == 1 && p->right.row_stride == 1) dot_rows(p, first, end);
    else if (p->rows == 1 && p->right.column_stride == 1 && !p->bias && !p->gate && !p->relu) add_up_rows(p);
    else multiply_rows(p, first, end);
}

void matmul(const Product *p) {
    Size threads = MIN(MIN(p->threads, p->rows / 32), p->rows * p->depth * p->columns / WORK_FOR_A_THREAD);
    if (threads <= 1) {
        multiply(p, 0, p->rows);
        return;
    }
    /* The whole team, as torch asks for: OpenMP ends the threads that a smaller one leaves out. */
#pragma omp parallel for schedule(static, 1) num_threads(p->threads)
    for (Size own = 0; own < threads; own++) multiply(p, p->rows * own / threads, p->rows * (own + 1) / threads);
}
