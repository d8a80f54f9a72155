/* RMSNorm, RoPE, SwiGLU, dropout and the softmax, both ways. Each reads a row, works in fp32 and rounds once. */

typedef struct {
    Matrix inputs, gain, out;
    Matrix grad, added; /* For the backward pass. `added` may be without data. */
    float eps;
} Norm;

INLINE float inverse_rms(Matrix inputs, long row, float eps) {
    Floats squares = ZEROS;
    for (long column = 0; column < inputs.columns; column += LANES) {
        Floats values = read_lanes(inputs, row, column);
        squares += values * values;
    }
    return 1 / sqrtf(sum_of_lanes(squares) / inputs.columns + eps);
}

static void norm_row(const void *job, long row, char *workspace) {
    const Norm own = *(const Norm *)job;
    float inverse = inverse_rms(own.inputs, row, own.eps);
    for (long column = 0; column < own.inputs.columns; column += LANES)
        write_lanes(own.out, row, column, read_lanes(own.inputs, row, column) * inverse * read_lanes(own.gain, 0, column));
}

static void norm_backward_row(const void *job, long row, char *workspace) {
    const Norm own = *(const Norm *)job;
    float inverse = inverse_rms(own.inputs, row, own.eps);
    Floats products = ZEROS;
    for (long column = 0; column < own.inputs.columns; column += LANES)
        products += read_lanes(own.grad, row, column) * read_lanes(own.gain, 0, column) * read_lanes(own.inputs, row, column);
    float along_inputs = sum_of_lanes(products) * inverse * inverse / own.inputs.columns;
    for (long column = 0; column < own.inputs.columns; column += LANES) {
        Floats scaled = read_lanes(own.grad, row, column) * read_lanes(own.gain, 0, column);
        Floats found = (scaled - read_lanes(own.inputs, row, column) * along_inputs) * inverse;
        if (own.added.data) found += read_lanes(own.added, row, column);
        write_lanes(own.out, row, column, found);
    }
}

/* In place. The cosines and sines have half a head's width. The backward pass turns the other way. */
typedef struct {
    Matrix heads, cosines, sines;
    float direction;
} Rope;

static void rope_row(const void *job, long row, char *workspace) {
    const Rope own = *(const Rope *)job;
    long half = own.cosines.columns;
    for (long start = 0; start < own.heads.columns; start += 2 * half) {
        Matrix low = part(own.heads, row, 1, start, half), high = part(own.heads, row, 1, start + half, half);
        for (long column = 0; column < half; column += LANES) {
            Floats cosines = read_lanes(own.cosines, row, column), sines = read_lanes(own.sines, row, column) * own.direction;
            Floats first = read_lanes(low, 0, column), second = read_lanes(high, 0, column);
            write_lanes(low, 0, column, first * cosines - second * sines);
            write_lanes(high, 0, column, second * cosines + first * sines);
        }
    }
}

typedef struct {
    Matrix gate, up, out;
} Swiglu;

INLINE Floats sigmoid(Floats values) {
    Floats small = exponential(-magnitude(values));
    return where(values < 0.0f, small, splat(1)) / (1.0f + small);
}

static void swiglu_row(const void *job, long row, char *workspace) {
    const Swiglu own = *(const Swiglu *)job;
    for (long column = 0; column < own.gate.columns; column += LANES) {
        Floats gate = read_lanes(own.gate, row, column);
        write_lanes(own.out, row, column, gate * sigmoid(gate) * read_lanes(own.up, row, column));
    }
}

/* `out` is the output's gradient. The other two are replaced by theirs. */
static void swiglu_backward_row(const void *job, long row, char *workspace) {
    const Swiglu own = *(const Swiglu *)job;
    for (long column = 0; column < own.gate.columns; column += LANES) {
        Floats gate = read_lanes(own.gate, row, column), up = read_lanes(own.up, row, column);
        Floats grad = read_lanes(own.out, row, column), share = sigmoid(gate), activated = gate * share;
        write_lanes(own.up, row, column, grad * activated);
        write_lanes(own.gate, row, column, grad * up * (share + activated * (1.0f - share)));
    }
}

/* The mask is a hash of the seed and each number's place, so the backward pass draws it again instead of keeping it. */
typedef struct {
    Matrix inputs, out;
    float rate;
    uint32_t seed;
} Dropout;

INLINE Words scrambled(Words bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

static void dropout_row(const void *job, long row, char *workspace) {
    const Dropout own = *(const Dropout *)job;
    Words key = scrambled(scrambled(splat_word(own.seed)) + (uint32_t)row);
    for (long column = 0; column < own.inputs.columns; column += LANES) {
        Words draws = scrambled(key ^ ((Words)LANE_NUMBERS + (uint32_t)column) * 0x9e3779b9u) >> 8;
        Ints survives = (Ints)draws >= (int32_t)(own.rate * (1 << 24));
        write_lanes(own.out, row, column, where(survives, read_lanes(own.inputs, row, column) / (1 - own.rate), ZEROS));
    }
}

/* A row of logits has the targets from `starts[row]` up to the next row's. With weights, the logits are replaced by the
   gradient of the weighted sum of losses. Without them, each row's likeliest token is found. */
typedef struct {
    Matrix logits;
    const int32_t *starts, *tokens;
    const float *weights;
    float *losses;
    int32_t *likeliest;
} CrossEntropy;

#define LARGEST_VOCABULARY (WORKSPACE_BYTES / 4 - LANES)

INLINE Floats read_logits(Matrix logits, long row, long column) {
    Floats values = read_lanes(logits, row, column);
    int32_t count = logits.columns - column;
    return count < LANES ? where(LANE_NUMBERS < count, values, splat(-INFINITY)) : values;
}

INLINE long first_equal(Matrix logits, long row, float value) {
    for (long start = 0; start < logits.columns; start += 8 * LANES) {
        Floats largest = splat(-INFINITY);
        for (long column = start; column < smaller(start + 8 * LANES, logits.columns); column += LANES)
            largest = maximum(largest, read_logits(logits, row, column));
        if (largest_lane(largest) != value) continue;
        for (long column = start; column < logits.columns; column++)
            if (load(at(logits, row, column), logits.type, 1)[0] == value) return column;
    }
    return 0;
}

static void cross_entropy_row(const void *job, long row, char *workspace) {
    const CrossEntropy own = *(const CrossEntropy *)job;
    Matrix logits = own.logits;
    float *shares = (float *)workspace, row_weight = 0;
    Floats largest = splat(-INFINITY);
    for (long column = 0; column < logits.columns; column += LANES)
        largest = maximum(largest, read_logits(logits, row, column));
    float top = largest_lane(largest);
    double total = 0; /* In fp32, a sure token would swallow the many small shares after it. */
    for (long start = 0; start < logits.columns; start += 32 * LANES) {
        Floats sums = ZEROS;
        for (long column = start; column < smaller(start + 32 * LANES, logits.columns); column += LANES)
            sums += *(Floats *)(shares + column) = exponential(read_logits(logits, row, column) - top);
        total += sum_of_lanes(sums);
    }
    for (long target = own.starts[row]; target < own.starts[row + 1]; target++) {
        own.losses[target] = log(total) + (top - load(at(logits, row, own.tokens[target]), logits.type, 1)[0]);
        row_weight += own.weights ? own.weights[target] : 0;
    }
    if (!own.weights) {
        own.likeliest[row] = first_equal(logits, row, top);
        return;
    }
    float factor = row_weight / total;
    for (long column = 0; column < logits.columns; column += LANES) {
        Floats *place = (Floats *)(shares + column);
        write_lanes(logits, row, column, *place *= factor);
    }
    /* A target's weight is taken off before rounding, where 16 bits would cancel a sure one's gradient. */
    for (long target = own.starts[row]; target < own.starts[row + 1]; target++) {
        long token = own.tokens[target];
        store(at(logits, row, token), logits.type, 1, splat(shares[token] -= own.weights[target]));
    }
}
