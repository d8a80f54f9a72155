/* Linear layers that share their inputs, with LoRA, forward and backward. Each way has two parallel passes: one over
   the tokens, for the adapters' narrow products and for rounding to integers, and one for the wide products. */

#define MOST_LAYERS 3
#define MOST_PRODUCTS (2 * MOST_LAYERS + 1)

/* Any of its matrices may be without data. Without a weight, the caller adds that product. */
typedef struct {
    Matrix weight, bias, down, up;
    float *ranges; /* Of the weight in integers, for this direction. Zeros at first, and kept by the caller. */
    float scaling, dropout;
    uint32_t seed;
    Matrix outer; /* Its output, or that one's gradient. */
    Matrix narrow, grad_down, grad_up;
    /* Temporary */
    Quantizing rounded;
    Matrix dropped, grad_narrow, narrow_across, grad_narrow_across;
} Layer;

typedef struct {
    Layer layers[MOST_LAYERS];
    long count, shares, token_shares;
    atomic_long *taken; /* For each share of each wide product. */
    bool in_integers, is_backward;
    Matrix inputs;
    Matrix other; /* Forward, what is added to the output. Backward, the inputs' gradient. */
} Layers;

static Matrix take_matrix(char **room, long rows, long columns, Type type) {
    return dense(take_room(room, rows * columns * size_of(type)), rows, columns, type);
}

/* Returns where the temporaries end. From a null `room` that is their size. */
static char *place_temporaries(Layers *group, bool is_backward, char *room) {
    long tokens = group->inputs.rows;
    Type type = group->inputs.type;
    for (Layer *layer = group->layers; layer < group->layers + group->count; layer++) {
        long rank = layer->down.rows;
        if (group->in_integers && (is_backward || layer == group->layers)) {
            Matrix source = is_backward ? layer->outer : group->inputs;
            Matrix integers = take_matrix(&room, tokens, pieces_of(source.columns, ROTATED) * ROTATED, INTEGERS);
            layer->rounded = (Quantizing){source, integers, take_room(&room, tokens * sizeof(float))};
        }
        layer->dropped = layer->dropout ? take_matrix(&room, tokens, group->inputs.columns, type) : group->inputs;
        if (!is_backward) continue;
        layer->grad_narrow = take_matrix(&room, tokens, rank, type);
        layer->narrow_across = take_matrix(&room, rank, tokens, type);
        layer->grad_narrow_across = take_matrix(&room, rank, tokens, type);
    }
    return room;
}

typedef struct {
    long first, count;
} Tokens;

INLINE Tokens tokens_of(const Layers *group, long share) {
    long squares = pieces_of(group->inputs.rows, LANES), first = squares * share / group->token_shares * LANES;
    return (Tokens){first, smaller(group->inputs.rows, squares * (share + 1) / group->token_shares * LANES) - first};
}

INLINE Matrix own_rows(Matrix matrix, Tokens own) { return part(matrix, own.first, own.count, 0, matrix.columns); }

static void each_token(RowTask *task, const void *job, Tokens own, char *workspace) {
    for (long row = own.first; row < own.first + own.count; row++) task(job, row, workspace);
}

static void multiply_own_rows(Matrix out, Matrix left, Matrix right, float factor, Tokens own, char *workspace) {
    Product product = {own_rows(out, own), .terms = {{own_rows(left, own), right}}, 1, 1, factor};
    multiply_share(&product, 0, workspace);
}

static void drop_inputs(const Layers *group, const Layer *layer, Tokens own, char *workspace) {
    Dropout job = {group->inputs, layer->dropped, .rate = layer->dropout, layer->seed};
    if (layer->dropout) each_token(dropout_row, &job, own, workspace);
}

static void add_term(Product *product, Matrix left, Matrix right) {
    product->terms[product->term_count++] = (Term){left, right};
}

static void add_weight(Product *product, const Layer *layer, const Quantizing *rounded, Matrix left, Matrix weight) {
    if (!weight.data) return;
    if (layer->ranges)
        product->terms[product->term_count++] = (Term){rounded->integers, weight, rounded->scales, layer->ranges};
    else add_term(product, left, weight);
}

INLINE atomic_long *taken_of(const Layers *group, long product) { return group->taken + product * group->shares; }

static void narrow_forward(const void *job, long share, char *workspace) {
    const Layers *group = job;
    Tokens own = tokens_of(group, share);
    if (own.count <= 0) return;
    if (group->in_integers) each_token(quantize_row, &group->layers[0].rounded, own, workspace);
    for (const Layer *layer = group->layers; layer < group->layers + group->count; layer++) {
        if (!layer->down.data) continue;
        drop_inputs(group, layer, own, workspace);
        multiply_own_rows(layer->narrow, layer->dropped, transposed(layer->down), layer->scaling, own, workspace);
    }
}

static void wide_forward(const void *job, long share, char *workspace) {
    const Layers *group = job;
    for (const Layer *layer = group->layers; layer < group->layers + group->count; layer++) {
        Product product = {layer->outer, group->other, layer->bias, .shares = group->shares, 1};
        if (layer->down.data) add_term(&product, layer->narrow, transposed(layer->up));
        add_weight(&product, layer, &group->layers[0].rounded, group->inputs, transposed(layer->weight));
        product.taken = taken_of(group, layer - group->layers);
        /* Every other layer is dealt out in reverse, which evens out panels that do not divide among the threads. */
        multiply_share(&product, (layer - group->layers) % 2 ? group->shares - 1 - share : share, workspace);
    }
}

static void narrow_backward(const void *job, long share, char *workspace) {
    const Layers *group = job;
    Tokens own = tokens_of(group, share);
    Matrix so_far = {0};
    for (const Layer *layer = group->layers; own.count > 0 && layer < group->layers + group->count; layer++) {
        if (group->in_integers) each_token(quantize_row, &layer->rounded, own, workspace);
        if (!layer->down.data) continue;
        long rank = layer->down.rows;
        multiply_own_rows(layer->grad_narrow, layer->outer, layer->up, layer->scaling, own, workspace);
        copy(part(layer->narrow_across, 0, rank, own.first, own.count), transposed(own_rows(layer->narrow, own)));
        copy(part(layer->grad_narrow_across, 0, rank, own.first, own.count),
             transposed(own_rows(layer->grad_narrow, own)));
        if (!layer->dropout) continue;
        /* The mask comes between this product and the sum, so it cannot be one of the wide product's terms. */
        multiply_own_rows(layer->dropped, layer->grad_narrow, layer->down, 1, own, workspace);
        each_token(dropout_row, &(Dropout){layer->dropped, group->other, so_far, layer->dropout, layer->seed}, own,
                   workspace);
        so_far = group->other;
        drop_inputs(group, layer, own, workspace);
    }
}

static void wide_backward(const void *job, long share, char *workspace) {
    const Layers *group = job;
    Product total = {group->other, .shares = group->shares, 1};
    for (const Layer *layer = group->layers; layer < group->layers + group->count; layer++) {
        /* The second is transposed so that only its narrow side had to be copied. */
        Product down = {layer->grad_down, .terms = {{layer->grad_narrow_across, layer->dropped}}, 1, group->shares, 1};
        Product up = {transposed(layer->grad_up), .terms = {{layer->narrow_across, layer->outer}}, 1, group->shares, 1};
        down.taken = taken_of(group, 2 * (layer - group->layers)), up.taken = down.taken + group->shares;
        if (layer->grad_down.data) multiply_share(&down, share, workspace);
        if (layer->grad_up.data) multiply_share(&up, group->shares - 1 - share, workspace);
        if (layer->dropout) total.added = group->other;
        else if (layer->down.data) add_term(&total, layer->grad_narrow, layer->down);
    }
    for (const Layer *layer = group->layers; layer < group->layers + group->count; layer++)
        add_weight(&total, layer, &layer->rounded, layer->outer, layer->weight);
    total.taken = taken_of(group, MOST_PRODUCTS - 1);
    multiply_share(&total, share, workspace);
}

/* A thread that is done helps its neighbours. Cores differ in speed, by their kind or by what else runs on them. */
static void wide_pass(const void *job, long share, char *workspace) {
    const Layers *group = job;
    for (long turn = 0; turn < smaller(group->shares, 4); turn++)
        (group->is_backward ? wide_backward : wide_forward)(group, (share + turn) % group->shares, workspace);
}

/* Returns false if there is no memory for the temporaries. */
static bool run_layers(Layers *group, bool is_backward) {
    char *room = aligned_alloc(64, (uintptr_t)place_temporaries(group, is_backward, NULL) + 64);
    if (!room) return false;
    place_temporaries(group, is_backward, room);
    group->shares = larger(1, shares_of(group->inputs.rows, group->inputs.columns, group->layers[0].outer.columns));
    group->token_shares = group->shares * larger(1, group->inputs.rows / (128 * group->shares));
    atomic_long taken[MOST_PRODUCTS * group->shares];
    group->taken = memset(taken, 0, sizeof taken), group->is_backward = is_backward;
    run_tasks(is_backward ? narrow_backward : narrow_forward, group, group->token_shares);
    run_tasks(wide_pass, group, group->shares);
    free(room);
    return true;
}
