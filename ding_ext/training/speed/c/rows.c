/* Layer norm and a bias's gradient, on contiguous rows. */
#include <math.h>

#include "vector.h"

void column_sums(const float *values, float *sums, Size rows, Size columns) {
    memset(sums, 0, 4 * columns);
    for (Size row = 0; row < rows; row++, values += columns)
        FOR_VECTORS(columns, STORE(sums, LOAD(sums) + LOAD(values)));
}

/* `moments` gets each row's mean, and the inverse of its standard deviation. */
void layer_norm(const float *inputs, const float *weight, const float *bias, float *out, float *moments, Size rows,
                Size columns, double epsilon) {
    for (Size row = 0; row < rows; row++) {
        Vector totals = {0};
        FOR_VECTORS(columns, totals += LOAD(inputs + row * columns));
        moments[2 * row] = sum_lanes(totals) / columns;
    }
    for (Size row = 0; row < rows; row++) {
        Vector squares = {0}, mean = broadcast(moments[2 * row]);
        FOR_VECTORS(columns, Vector centred = LOAD(inputs + row * columns) - load((const float *)&mean, count);
                    squares += centred * centred);
        moments[2 * row + 1] = 1 / sqrtf(sum_lanes(squares) / columns + (float)epsilon);
    }
    for (Size row = 0; row < rows; row++, inputs += columns, out += columns) {
        float mean = moments[2 * row], scale = moments[2 * row + 1];
        FOR_VECTORS(columns, STORE(out, multiply_add((LOAD(inputs) - mean) * scale, LOAD(weight), LOAD(bias))));
    }
}

/* `gate` may be null. */
void layer_norm_backward(const float *grad, const float *inputs, const float *weight, const float *moments,
                         const float *gate, float *to_inputs, float *to_weight, float *to_bias, Size rows,
                         Size columns) {
    memset(to_weight, 0, 4 * columns);
    memset(to_bias, 0, 4 * columns);
    for (Size row = 0; row < rows; row++, grad += columns, inputs += columns, to_inputs += columns) {
        float mean = moments[2 * row], scale = moments[2 * row + 1];
        Vector plain = {0}, along = {0};
        FOR_VECTORS(columns, Vector own = LOAD(grad), normal = (LOAD(inputs) - mean) * scale;
                    Vector weighted = own * LOAD(weight);
                    plain += weighted;
                    along += weighted * normal;
                    STORE(to_weight, multiply_add(own, normal, LOAD(to_weight)));
                    STORE(to_bias, own + LOAD(to_bias)));
        float shift = sum_lanes(plain) / columns, slope = sum_lanes(along) / columns * scale;
        FOR_VECTORS(columns, Vector own = (LOAD(grad) * LOAD(weight) - shift - (LOAD(inputs) - mean) * slope) * scale;
                    STORE(to_inputs, gate ? gated(own, LOAD(gate + row * columns)) : own));
    }
}
