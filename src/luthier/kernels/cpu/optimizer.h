/* AdamW and the gradient's norm, over all tensors in one parallel pass. Torch takes a pass for each small tensor. */

typedef struct {
    Matrix weight, grad, mean, square; /* Each as one row, in fp32. */
    float step;
} Parameter;

typedef struct {
    const Parameter *parameters;
    long parts; /* Of each tensor. */
    double lr, beta1, beta2, eps, decay, grad_factor;
    double *squares;
} Update;

INLINE Matrix own_part(Matrix whole, long number, long parts) {
    long size = pieces_of(pieces_of(whole.columns, parts), LANES) * LANES;
    return part(whole, 0, 1, smaller(number % parts * size, whole.columns), size);
}

static void sum_squares(const void *job, long number, char *workspace) {
    const Update *update = job;
    const Matrix grad = own_part(update->parameters[number / update->parts].grad, number, update->parts);
    const Type type = FP32;
    const long row = 0;
    double total = 0;
    for (long start = 0; start < grad.columns; start += STRETCH) {
        Matrix stretch = part(grad, 0, 1, start, STRETCH);
        Floats sums = ZEROS;
        ALONG(stretch, sums += GET(stretch) * GET(stretch));
        total += sum_of_lanes(sums);
    }
    update->squares[number] = total;
}

static void step_adamw(const void *job, long number, char *workspace) {
    const Update own = *(const Update *)job;
    const Parameter whole = own.parameters[number / own.parts];
    const Matrix weight = own_part(whole.weight, number, own.parts), grad = own_part(whole.grad, number, own.parts);
    const Matrix mean = own_part(whole.mean, number, own.parts), square = own_part(whole.square, number, own.parts);
    const float size = own.lr / (1 - pow(own.beta1, whole.step)), debiasing = 1 / sqrt(1 - pow(own.beta2, whole.step));
    const float kept = 1 - own.lr * own.decay, factor = own.grad_factor, eps = own.eps;
    const float mean_rate = 1 - own.beta1, square_rate = 1 - own.beta2, beta2 = own.beta2;
    const Type type = FP32;
    const long row = 0;
    ALONG(weight, {
        Floats clipped = GET(grad) * factor, first = GET(mean) + (clipped - GET(mean)) * mean_rate;
        Floats second = GET(square) * beta2 + clipped * clipped * square_rate;
        PUT(mean, first);
        PUT(square, second);
        PUT(weight, GET(weight) * kept - first * size / (square_root(second) * debiasing + eps));
    });
}
