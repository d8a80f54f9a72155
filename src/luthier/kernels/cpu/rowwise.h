/* Norms, RoPE, activations, dropout and the softmax, both ways. Each reads a row, works in fp32 and rounds once. */

typedef struct {
    Matrix inputs, gain, out;
    Matrix grad, added; /* For the backward pass. `added` may be without data. */
    float eps;
    Matrix bias; /* Only LayerNorm has one. */
} Norm;

#define GAIN load(at(own.gain, 0, column), own.gain.type, count)

ROW_TASK(norm_row, Norm, inputs) {
    Floats squares = ZEROS;
    ALONG(own.inputs, squares += GET(own.inputs) * GET(own.inputs));
    float inverse = 1 / sqrtf(sum_of_lanes(squares) / own.inputs.columns + own.eps);
    ALONG(own.inputs, PUT(own.out, GET(own.inputs) * inverse * GAIN));
}

ROW_TASK(norm_backward_row, Norm, inputs) {
    Floats squares = ZEROS, products = ZEROS;
    ALONG(own.inputs, {
        squares += GET(own.inputs) * GET(own.inputs);
        products += GET(own.grad) * GAIN * GET(own.inputs);
    });
    float inverse = 1 / sqrtf(sum_of_lanes(squares) / own.inputs.columns + own.eps);
    float along_inputs = sum_of_lanes(products) * inverse * inverse / own.inputs.columns;
    ALONG(own.inputs, {
        Floats found = (GET(own.grad) * GAIN - GET(own.inputs) * along_inputs) * inverse;
        if (own.added.data) found += GET(own.added);
        PUT(own.out, found);
    });
}

typedef struct {
    float mean, inverse;
} Spread;

INLINE Spread spread_of(Type type, const Norm own, long row) {
    Floats sums = ZEROS, squares = ZEROS;
    ALONG(own.inputs, sums += GET(own.inputs));
    float mean = sum_of_lanes(sums) / own.inputs.columns;
    ALONG(own.inputs, {
        Floats centred = where(LANE_NUMBERS < (int32_t)count, GET(own.inputs) - mean, ZEROS);
        squares += centred * centred;
    });
    return (Spread){mean, 1 / sqrtf(sum_of_lanes(squares) / own.inputs.columns + own.eps)};
}

#define STANDARDIZED ((GET(own.inputs) - spread.mean) * spread.inverse)

ROW_TASK(layer_norm_row, Norm, inputs) {
    Spread spread = spread_of(type, own, row);
    ALONG(own.inputs, PUT(own.out, STANDARDIZED * GAIN + load(at(own.bias, 0, column), own.bias.type, count)));
}

ROW_TASK(layer_norm_backward_row, Norm, inputs) {
    Spread spread = spread_of(type, own, row);
    Floats sums = ZEROS, products = ZEROS;
    ALONG(own.inputs, {
        sums += GET(own.grad) * GAIN;
        products += GET(own.grad) * GAIN * STANDARDIZED;
    });
    float mean = sum_of_lanes(sums) / own.inputs.columns, along_inputs = sum_of_lanes(products) / own.inputs.columns;
    ALONG(own.inputs, PUT(own.out, (GET(own.grad) * GAIN - mean - STANDARDIZED * along_inputs) * spread.inverse));
}

/* In place. The cosines and sines are in fp32, and have half a head's width. The backward pass turns the other way. */
typedef struct {
    Matrix heads, cosines, sines;
    float direction;
} Rope;

ROW_TASK(rope_row, Rope, heads) {
    long half = own.cosines.columns;
    for (long start = 0; start < own.heads.columns; start += 2 * half) {
        Matrix low = part(own.heads, 0, row + 1, start, half), high = part(own.heads, 0, row + 1, start + half, half);
        ALONG(own.cosines, {
            Floats cosines = GET_AS(FP32, own.cosines), sines = GET_AS(FP32, own.sines) * own.direction;
            Floats first = GET(low), second = GET(high);
            PUT(low, first * cosines - second * sines);
            PUT(high, second * cosines + first * sines);
        });
    }
}

typedef struct {
    Matrix gate, up, out;
} Swiglu;

INLINE Floats sigmoid(Floats values) { return 1.0f / (1.0f + exponential(-maximum(splat(-80), values))); }

ROW_TASK(swiglu_row, Swiglu, gate) {
    ALONG(own.gate, PUT(own.out, GET(own.gate) * GET(own.up) * sigmoid(GET(own.gate))));
}

/* `out` is the output's gradient. The other two are replaced by theirs. */
ROW_TASK(swiglu_backward_row, Swiglu, gate) {
    ALONG(own.gate, {
        Floats up = GET(own.up), grad = GET(own.out), share = sigmoid(GET(own.gate)), activated = GET(own.gate) * share;
        PUT(own.up, grad * activated);
        PUT(own.gate, grad * up * (share + activated * (1.0f - share)));
    });
}

typedef struct {
    Matrix inputs, out;
} Gelu;

/* The normal distribution's share below each value, by formula 26.2.17 of Abramowitz and Stegun, within 1e-7. */
INLINE Floats normal_share(Floats values, Floats *density) {
    *density = exponential(-0.5f * values * values) * 0.39894228f;
    Floats t = 1.0f / (1.0f + 0.2316419f * magnitude(values));
    Floats series = 0.31938153f + t * (-0.35656378f + t * (1.78147794f + t * (-1.82125598f + t * 1.33027443f)));
    Floats tail = *density * t * series;
    return where(values > 0, 1.0f - tail, tail);
}

ROW_TASK(gelu_row, Gelu, inputs) {
    Floats density;
    ALONG(own.inputs, PUT(own.out, GET(own.inputs) * normal_share(GET(own.inputs), &density)));
}

/* `out` is the output's gradient, and is replaced by the inputs'. */
ROW_TASK(gelu_backward_row, Gelu, inputs) {
    ALONG(own.inputs, {
        Floats density, share = normal_share(GET(own.inputs), &density);
        PUT(own.out, GET(own.out) * (share + GET(own.inputs) * density));
    });
}

/* The mask is a hash of the seed and each number's place, so the backward pass draws it again instead of keeping it. */
typedef struct {
    Matrix inputs, out, added; /* `added` may be without data. */
    float rate;
    uint32_t seed;
} Dropout;

INLINE Words scrambled(Words bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

ROW_TASK(dropout_row, Dropout, inputs) {
    Words key = scrambled(scrambled(splat_word(own.seed)) + (uint32_t)row);
    int32_t lowest_kept = own.rate * (1 << 24);
    float growth = 1 / (1 - own.rate);
    ALONG(own.inputs, {
        Words draws = scrambled(key ^ ((Words)LANE_NUMBERS + (uint32_t)column) * 0x9e3779b9u) >> 8;
        Floats kept = where((Ints)draws >= lowest_kept, GET(own.inputs) * growth, ZEROS);
        if (own.added.data) kept += GET(own.added);
        PUT(own.out, kept);
    });
}

/* A row of logits has the targets from `starts[row]` up to the next row's. With weights, the logits are replaced by the
   gradient of the weighted sum of losses. */
typedef struct {
    Matrix logits;
    const int32_t *starts, *tokens;
    const float *weights;
    float *losses;
    int32_t *likeliest;
} CrossEntropy;

#define LARGEST_VOCABULARY (WORKSPACE_BYTES / 4 - LANES)
#define STRETCH                                                                                           \
    512 /* Logits that are summed in fp32. Over a whole row, a sure token would swallow the small shares. \
         */
#define LOGITS(matrix) where(LANE_NUMBERS < (int32_t)count, GET(matrix), splat(-INFINITY))

INLINE long likeliest_of(Type type, Matrix logits, long row, float *top) {
    long best_start = 0;
    *top = -INFINITY;
    for (long start = 0; start < logits.columns; start += STRETCH) {
        Matrix stretch = part(logits, 0, row + 1, start, STRETCH);
        Floats largest = splat(-INFINITY);
        ALONG(stretch, largest = maximum(largest, LOGITS(stretch)));
        if (largest_lane(largest) > *top) *top = largest_lane(largest), best_start = start;
    }
    for (long token = best_start; token < logits.columns; token++)
        if (number_at(logits, row, token) == *top) return token;
    return 0;
}

/* Writes the unnormalized probabilities, and returns their sum. */
INLINE double find_shares(Type type, Matrix logits, long row, float top, float *shares) {
    double total = 0;
    for (long start = 0; start < logits.columns; start += STRETCH) {
        Matrix stretch = part(logits, 0, row + 1, start, STRETCH);
        Floats sums = ZEROS;
        ALONG(stretch, sums += *(Floats *)(shares + start + column) = exponential(LOGITS(stretch) - top));
        total += sum_of_lanes(sums);
    }
    return total;
}

typedef struct {
    Matrix logits, out; /* `out` is in fp32. */
    int32_t *likeliest;
} LogSoftmax;

ROW_TASK(log_softmax_row, LogSoftmax, logits) {
    float top;
    own.likeliest[row] = likeliest_of(type, own.logits, row, &top);
    float log_total = log(find_shares(type, own.logits, row, top, (float *)workspace));
    ALONG(own.logits, store(at(own.out, row, column), FP32, count, GET(own.logits) - top - log_total));
}

ROW_TASK(cross_entropy_row, CrossEntropy, logits) {
    float *shares = (float *)workspace, row_weight = 0, top;
    own.likeliest[row] = likeliest_of(type, own.logits, row, &top);
    double total = find_shares(type, own.logits, row, top, shares);
    for (long target = own.starts[row]; target < own.starts[row + 1]; target++) {
        own.losses[target] = log(total) + (top - number_at(own.logits, row, own.tokens[target]));
        row_weight += own.weights ? own.weights[target] : 0;
    }
    if (!own.weights) return;
    float factor = row_weight / total;
    ALONG(own.logits, PUT(own.logits, *(Floats *)(shares + column) *= factor));
    /* A target's weight is taken off before rounding, where 16 bits would cancel a sure one's gradient. */
    for (long target = own.starts[row]; target < own.starts[row + 1]; target++) {
        long token = own.tokens[target];
        store(at(own.logits, row, token), type, 1, splat(shares[token] -= own.weights[target]));
    }
}

/* out = left @ right, where a few numbers in each row of `left` are nearly all of its size, as in the gradient of
   logits. Small numbers are carried along until together they are worth reading a row of `right` for, so their sum is
   kept. */
typedef struct {
    Matrix left, right, out;
} SparseProduct;

#define MOST_PICKED 2048 /* A number is picked once it is over this share of its row's size. */

INLINE void add_scaled_row(Type type, Matrix right, long row, float factor, float *sums) {
    ALONG(right, *(Floats *)(sums + column) += GET(right) * factor);
}

ROW_TASK(sparse_product_row, SparseProduct, left) {
    /* Rounding can let a few more through, and each lane's last number is picked whatever its size. */
    const long room = 2 * MOST_PICKED + LANES;
    int32_t *places = take_room(&workspace, room * sizeof(int32_t));
    float *factors = take_room(&workspace, room * sizeof(float)), *sums = (float *)workspace;
    Floats sizes = ZEROS, carried = ZEROS;
    ALONG(own.left, sizes += magnitude(GET(own.left)));
    const float least = sum_of_lanes(sizes) / MOST_PICKED;
    long picked = 0;
    ALONG(own.left, {
        carried += GET(own.left);
        if (largest_lane(magnitude(carried)) > least || column + 2 * LANES > own.left.columns) {
            for (long lane = 0; lane < count && picked < room; lane++) {
                places[picked] = column + lane, factors[picked] = carried[lane];
                bool is_picked = fabsf(carried[lane]) > least || column + lane + LANES >= own.left.columns;
                picked += is_picked;
                carried[lane] = is_picked ? 0 : carried[lane];
            }
        }
    });
    memset(sums, 0, pieces_of(own.out.columns, LANES) * sizeof(Floats));
    for (long place = 0; place < picked; place++) {
        const char *ahead = at(own.right, places[smaller(place + 2, picked - 1)], 0);
        for (long byte = 0; byte < own.right.columns * size_of(own.right.type); byte += 64)
            __builtin_prefetch(ahead + byte);
        if (own.right.type == FP32) add_scaled_row(FP32, own.right, places[place], factors[place], sums);
        else add_scaled_row(BF16, own.right, places[place], factors[place], sums);
    }
    ALONG(own.out, PUT(own.out, *(Floats *)(sums + column)));
}
