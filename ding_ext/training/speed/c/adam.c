/* Clipping, and one step of Adam or AdamW, each on many tensors. */
#include <math.h>

#include "vector.h"

typedef struct {
    float *parameter;
    const float *grad;
    float *mean, *square, *steps;
    Size size;
} Entry;

typedef struct {
    float *values;
    Size size;
} Gradient;

void clip(const Gradient *gradients, Size length, double max_norm) {
    double total = 0;
    for (Size index = 0; index < length; index++)
        for (Size first = 0; first < gradients[index].size; first += 1024) {
            const float *values = gradients[index].values + first;
            Vector squares = {0};
            FOR_VECTORS(MIN(1024, gradients[index].size - first), squares += LOAD(values) * LOAD(values));
            total += sum_lanes(squares);
        }
    const float scale = max_norm / (sqrt(total) + 1e-6);
    for (Size index = 0; index < length && !(scale >= 1); index++) {
        float *values = gradients[index].values;
        FOR_VECTORS(gradients[index].size, STORE(values, LOAD(values) * scale));
    }
}

/* `coupled` is Adam's weight decay, which joins the gradient, and `decoupled` is AdamW's. */
void adam(const Entry *entries, Size length, double rate, double beta1, double beta2, double epsilon, double coupled,
          double decoupled) {
    /* A dead unit's moments decay into denormal numbers, which many processors take a hundred cycles over. */
    unsigned control = _mm_getcsr();
    _mm_setcsr(control | _MM_FLUSH_ZERO_ON);
    const float fresh1 = 1 - beta1, fresh2 = 1 - beta2, kept2 = beta2, least = epsilon;
    const float decay = coupled, shrink = 1 - rate * decoupled;
    for (Size index = 0; index < length; index++) {
        const Entry own = entries[index];
        double steps = ++*own.steps;
        const float stride = rate / (1 - pow(beta1, steps)), unbias = 1 / sqrt(1 - pow(beta2, steps));
        FOR_VECTORS(own.size, Vector parameter = LOAD(own.parameter), grad = LOAD(own.grad) + decay * parameter;
                    Vector mean = LOAD(own.mean) + fresh1 * (grad - LOAD(own.mean));
                    Vector square = kept2 * LOAD(own.square) + fresh2 * grad * grad;
                    STORE(own.mean, mean);
                    STORE(own.square, square);
                    STORE(own.parameter, shrink * parameter - stride * mean / (square_root(square) * unbias + least)));
    }
    _mm_setcsr(control);
}
