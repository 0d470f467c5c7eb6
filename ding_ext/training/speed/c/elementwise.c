/* Arithmetic and copies on small tensors of any strides. Each result is rounded once, as torch's is. */
#include "vector.h"

enum { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM };

typedef struct {
    float *values;
    Size row_stride, column_stride;
} Operand;

typedef struct {
    Size operation, rows, columns;
    Operand out, first, second;
} Step;

#define AT(operand) step.operand.values[row * step.operand.row_stride + column * step.operand.column_stride]
#define FOR_ALL(operation, result) \
    case operation: \
        for (Size row = 0; row < step.rows; row++) \
            for (Size column = 0; column < step.columns; column++) { \
                const float a = AT(first), b = AT(second); \
                AT(out) = (result); \
            } \
        break

void elementwise(const Step *steps, Size length) {
    for (Size index = 0; index < length; index++) {
        const Step step = steps[index];
        switch (step.operation) {
            FOR_ALL(COPY, ((void)a, b));
            FOR_ALL(ADD, a + b);
            FOR_ALL(SUBTRACT, a - b);
            FOR_ALL(MULTIPLY, a * b);
            FOR_ALL(DIVIDE, a / b);
            FOR_ALL(MINIMUM, a != a ? a : a < b ? a : b); /* a NaN on either side passes */
            FOR_ALL(MAXIMUM, a != a ? a : a > b ? a : b);
        }
    }
}
