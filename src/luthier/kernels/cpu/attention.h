/* Attention over a prefix tree, forward and backward, and over cached keys. A block of queries meets a block of keys at
   a time, as in FlashAttention, so no probability is kept. Heads that share keys are rows of one block of queries. */

#define QUERY_ROWS 96
#define KEY_ROWS PANEL_COLUMNS
#define WIDEST_HEAD 256

typedef struct {
    Matrix queries, out; /* [tokens, heads x width] */
    long width, key_heads, group;
    int32_t window;
    float scale;
    const int32_t *positions;
    float *log_sums; /* [key heads, tokens x group], for the backward pass. */
} Attention;

/* Query i sees key j if firsts[j] <= its place < ends[j], and their positions are within the window. */
typedef struct {
    Matrix keys, values;
    int32_t firsts[KEY_ROWS], ends[KEY_ROWS], positions[KEY_ROWS];
} KeyBlock;

typedef struct {
    const Attention *attention;
    long key_head, first_row, rows;
    int32_t places[QUERY_ROWS], positions[QUERY_ROWS];
    Matrix queries, weights;
    float *scores, *sums;
    char *packing;
} QueryBlock;

INLINE Matrix head_of(const QueryBlock *block, Matrix tokens, long row) {
    long group = block->attention->group, width = block->attention->width, number = block->first_row + row;
    return part(tokens, number / group, 1, (block->key_head * group + number % group) * width, width);
}

static Matrix gather_heads(const QueryBlock *block, Matrix tokens, char **workspace) {
    long width = block->attention->width, bytes = width * size_of(tokens.type);
    Matrix gathered = dense(take_room(workspace, QUERY_ROWS * bytes), block->rows, width, tokens.type);
    for (long row = 0; row < block->rows; row++) memcpy(at(gathered, row, 0), head_of(block, tokens, row).data, bytes);
    return gathered;
}

/* The sums of a block have a panel's columns for all rows, and then the next panel's. */
INLINE Floats *sums_at(const QueryBlock *block, long row, long column) {
    return (Floats *)(block->sums + (column / PANEL_COLUMNS * block->rows + row) * PANEL_COLUMNS + column % PANEL_COLUMNS);
}

static void write_head(const QueryBlock *block, Matrix tokens, long row, float factor) {
    Matrix head = head_of(block, tokens, row);
    for (long column = 0; column < head.columns; column += LANES)
        write_lanes(head, 0, column, *sums_at(block, row, column) * factor);
}

static void open_block(QueryBlock *block, const Attention *attention, long key_head, long first_row, long end_row,
                       char **workspace) {
    long rows = smaller(QUERY_ROWS, end_row - first_row), panels = pieces_of(attention->width, PANEL_COLUMNS);
    long sums_bytes = panels * rows * PANEL_COLUMNS * 4;
    block->attention = attention, block->key_head = key_head, block->first_row = first_row, block->rows = rows;
    for (long row = 0; row < rows; row++) {
        block->places[row] = (first_row + row) / attention->group;
        block->positions[row] = attention->positions[block->places[row]];
    }
    block->queries = gather_heads(block, attention->queries, workspace);
    block->weights = dense(take_room(workspace, QUERY_ROWS * KEY_ROWS * 4), rows, KEY_ROWS, attention->queries.type);
    block->scores = take_room(workspace, QUERY_ROWS * KEY_ROWS * 4);
    block->sums = memset(take_room(workspace, sums_bytes), 0, sums_bytes);
    block->packing = take_room(workspace, WIDEST_HEAD * PANEL_COLUMNS * 4);
}

static void multiply_small(const QueryBlock *block, Matrix left, Matrix right, float *sums, bool is_added_to) {
    for (long column = 0; column < right.columns; column += PANEL_COLUMNS) {
        Panel panel;
        pack(&panel, left.type, part(right, 0, right.rows, column, PANEL_COLUMNS), block->packing);
        multiply(left, &panel, (Sums){sums + column * left.rows, is_added_to});
    }
}

INLINE Ints is_visible(const QueryBlock *block, long row, const KeyBlock *keys, long column) {
    int32_t place = block->places[row], too_far = block->positions[row] - block->attention->window;
    return (*(const Ints *)(keys->firsts + column) <= place) & (*(const Ints *)(keys->ends + column) > place) &
           (*(const Ints *)(keys->positions + column) > too_far);
}

/* The forward pass */

typedef struct {
    float tops[QUERY_ROWS];
    Floats totals[QUERY_ROWS];
} Softmax;

static void open_softmax(Softmax *softmax, long rows) {
    for (long row = 0; row < rows; row++) softmax->tops[row] = -1e30f, softmax->totals[row] = ZEROS;
}

static void meet_keys(const QueryBlock *block, const KeyBlock *keys, Softmax *softmax) {
    const Matrix weights = block->weights;
    float scale = block->attention->scale;
    multiply_small(block, block->queries, transposed(keys->keys), block->scores, false);
    for (long row = 0; row < block->rows; row++) {
        Floats scores[PANEL_VECTORS], largest = splat(softmax->tops[row]);
        UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector++) {
            Floats scaled = ((Floats *)block->scores)[row * PANEL_VECTORS + vector] * scale;
            scores[vector] = where(is_visible(block, row, keys, vector * LANES), scaled, splat(-INFINITY));
            largest = maximum(largest, scores[vector]);
        }
        float top = largest_lane(largest);
        Floats fading = exponential(splat(softmax->tops[row] - top)), total = softmax->totals[row] * fading;
        UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector++) {
            Floats shares = exponential(scores[vector] - top);
            store(at(weights, row, vector * LANES), weights.type, LANES, shares);
            total += shares;
        }
        for (long column = 0; column < block->attention->width; column += LANES) *sums_at(block, row, column) *= fading;
        softmax->tops[row] = top, softmax->totals[row] = total;
    }
    multiply_small(block, part(weights, 0, block->rows, 0, keys->values.rows), keys->values, block->sums, true);
}

static void close_softmax(const QueryBlock *block, const Softmax *softmax) {
    const Attention *attention = block->attention;
    long first = block->key_head * attention->queries.rows * attention->group + block->first_row;
    for (long row = 0; row < block->rows; row++) {
        float total = sum_of_lanes(softmax->totals[row]);
        write_head(block, attention->out, row, 1 / total);
        if (attention->log_sums) attention->log_sums[first + row] = softmax->tops[row] + logf(total);
    }
}

typedef struct {
    Attention attention;
    Matrix keys, values;
    const int32_t *subtree_ends;
    /* For the backward pass. Each of `shares` tasks of a key head has its own sums for the keys and the values. */
    Matrix grad, grad_queries, grad_keys, grad_values;
    long shares;
    float *key_sums;
} Tree;

/* Describes the keys from `start` on. Returns false if no query of the block can see any. */
static bool find_keys(const Tree *tree, const QueryBlock *block, long start, KeyBlock *keys) {
    long count = smaller(KEY_ROWS, block->places[block->rows - 1] + 1 - start), width = tree->attention.width;
    int32_t lowest = INT32_MAX, is_seen = 0;
    for (long row = 0; row < block->rows; row++) lowest = block->positions[row] < lowest ? block->positions[row] : lowest;
    int32_t too_far = lowest - tree->attention.window;
    for (long key = start; key < start + count; key++)
        is_seen |= (tree->subtree_ends[key] > block->places[0]) & (tree->attention.positions[key] > too_far);
    if (!is_seen) return false;
    count = smaller(KEY_ROWS, tree->keys.rows - start); /* Whole blocks are packed faster. */
    for (long key = 0; key < KEY_ROWS; key++) {
        keys->firsts[key] = start + key;
        keys->ends[key] = key < count ? tree->subtree_ends[start + key] : 0;
        keys->positions[key] = key < count ? tree->attention.positions[start + key] : 0;
    }
    keys->keys = part(tree->keys, start, count, block->key_head * width, width);
    keys->values = part(tree->values, start, count, block->key_head * width, width);
    return true;
}

INLINE long query_blocks(const Attention *attention) {
    return pieces_of(attention->queries.rows * attention->group, QUERY_ROWS);
}

static void attend_in_tree(const void *job, long number, char *workspace) {
    const Tree *tree = job;
    const Attention *attention = &tree->attention;
    QueryBlock block;
    KeyBlock keys;
    Softmax softmax;
    long blocks = query_blocks(attention), first_row = (blocks - 1 - number % blocks) * QUERY_ROWS; /* Longest first. */
    open_block(&block, attention, number / blocks, first_row, attention->queries.rows * attention->group, &workspace);
    open_softmax(&softmax, block.rows);
    for (long start = 0; start <= block.places[block.rows - 1]; start += KEY_ROWS)
        if (find_keys(tree, &block, start, &keys)) meet_keys(&block, &keys, &softmax);
    close_softmax(&block, &softmax);
}

/* Cached keys. A run of new tokens sees its spans: the prefixes that its row shares, and the row's own store. */

typedef struct { int32_t first_token, tokens, first_span, spans; } Run;
typedef struct { int32_t store, first_row, head_rows, first_position, length; } Span;

typedef struct {
    Attention attention;
    const Run *runs;
    const Span *spans;
    const Matrix *stores; /* Keys, values, keys and so on, each [rows x key heads x length, width]. */
} Cache;

static void attend_in_cache(const void *job, long number, char *all_workspace) {
    const Cache *cache = job;
    const Attention *attention = &cache->attention;
    Run run = cache->runs[number / attention->key_heads];
    long key_head = number % attention->key_heads, end_row = (run.first_token + run.tokens) * attention->group;
    for (long first_row = run.first_token * attention->group; first_row < end_row; first_row += QUERY_ROWS) {
        QueryBlock block;
        KeyBlock keys;
        Softmax softmax;
        char *workspace = all_workspace;
        open_block(&block, attention, key_head, first_row, end_row, &workspace);
        memcpy(block.places, block.positions, sizeof block.places);
        open_softmax(&softmax, block.rows);
        for (const Span *span = cache->spans + run.first_span; span < cache->spans + run.first_span + run.spans; span++) {
            long end = smaller(span->length, block.positions[block.rows - 1] + 1 - span->first_position);
            long start = larger(0, (long)block.positions[0] - attention->window + 1 - span->first_position);
            for (; start < end; start += KEY_ROWS) {
                long count = smaller(KEY_ROWS, end - start), row = span->first_row + key_head * span->head_rows + start;
                for (int32_t key = 0; key < KEY_ROWS; key++) {
                    keys.firsts[key] = keys.positions[key] = span->first_position + start + key;
                    keys.ends[key] = key < count ? INT32_MAX : 0;
                }
                keys.keys = part(cache->stores[2 * span->store], row, count, 0, attention->width);
                keys.values = part(cache->stores[2 * span->store + 1], row, count, 0, attention->width);
                meet_keys(&block, &keys, &softmax);
            }
        }
        close_softmax(&block, &softmax);
    }
}

/* The backward pass */

/* The sums for a block of keys, and after them for its values, each [width, KEY_ROWS]. */
INLINE float *key_sums_at(const Tree *tree, long task, long key_block) {
    return tree->key_sums + (task * pieces_of(tree->keys.rows, KEY_ROWS) + key_block) * 2 * tree->attention.width * KEY_ROWS;
}

static Matrix transposed_copy(Matrix matrix, char **workspace) {
    Matrix target = dense(take_room(workspace, matrix.columns * QUERY_ROWS * 4), matrix.columns, matrix.rows, matrix.type);
    copy(target, transposed(matrix));
    return target;
}

static void differentiate_block(const Tree *tree, long task, long first_row, char *workspace) {
    const Attention *attention = &tree->attention;
    long all_rows = attention->queries.rows * attention->group, width = attention->width;
    QueryBlock block;
    KeyBlock keys;
    open_block(&block, attention, task / tree->shares, first_row, all_rows, &workspace);
    const float *log_sums = attention->log_sums + block.key_head * all_rows + first_row;
    const Matrix grads = gather_heads(&block, tree->grad, &workspace), weights = block.weights;
    const Matrix queries_across = transposed_copy(block.queries, &workspace), grads_across = transposed_copy(grads, &workspace);
    const Matrix slopes = dense(take_room(&workspace, QUERY_ROWS * KEY_ROWS * 4), block.rows, KEY_ROWS, grads.type);
    float *grad_weights = take_room(&workspace, QUERY_ROWS * KEY_ROWS * 4), means[QUERY_ROWS], scale = attention->scale;
    for (long row = 0; row < block.rows; row++) {
        Matrix out = head_of(&block, attention->out, row);
        Floats products = ZEROS;
        for (long column = 0; column < width; column += LANES)
            products += read_lanes(out, 0, column) * read_lanes(grads, row, column);
        means[row] = sum_of_lanes(products);
    }
    for (long start = 0; start <= block.places[block.rows - 1]; start += KEY_ROWS) {
        if (!find_keys(tree, &block, start, &keys)) continue;
        multiply_small(&block, block.queries, transposed(keys.keys), block.scores, false);
        multiply_small(&block, grads, transposed(keys.values), grad_weights, false);
        for (long row = 0; row < block.rows; row++) {
            UNROLLED for (int column = 0; column < KEY_ROWS; column += LANES) {
                Ints mask = is_visible(&block, row, &keys, column);
                Floats shares = exponential(*(Floats *)(block.scores + row * KEY_ROWS + column) * scale - log_sums[row]);
                Floats slope = shares * (*(Floats *)(grad_weights + row * KEY_ROWS + column) - means[row]) * scale;
                store(at(weights, row, column), weights.type, LANES, where(mask, shares, ZEROS));
                store(at(slopes, row, column), slopes.type, LANES, where(mask, slope, ZEROS));
            }
        }
        float *key_sums = key_sums_at(tree, task, start / KEY_ROWS);
        multiply_small(&block, part(slopes, 0, block.rows, 0, keys.keys.rows), keys.keys, block.sums, true);
        multiply_small(&block, queries_across, slopes, key_sums, true);
        multiply_small(&block, grads_across, weights, key_sums + width * KEY_ROWS, true);
    }
    for (long row = 0; row < block.rows; row++) write_head(&block, tree->grad_queries, row, 1);
}

static void differentiate_share(const void *job, long task, char *workspace) {
    const Tree *tree = job;
    float *sums = key_sums_at(tree, task, 0);
    memset(sums, 0, (key_sums_at(tree, task + 1, 0) - sums) * sizeof(float));
    for (long block = task % tree->shares; block < query_blocks(&tree->attention); block += tree->shares)
        differentiate_block(tree, task, block * QUERY_ROWS, workspace);
}

static void collect_key_sums(const void *job, long number, char *workspace) {
    const Tree *tree = job;
    long width = tree->attention.width, key_head = number % tree->attention.key_heads;
    long key_block = number / tree->attention.key_heads, start = key_block * KEY_ROWS;
    float *sums = key_sums_at(tree, key_head * tree->shares, key_block);
    for (long share = 1; share < tree->shares; share++) {
        const float *others = key_sums_at(tree, key_head * tree->shares + share, key_block);
        for (long place = 0; place < 2 * width * KEY_ROWS; place++) sums[place] += others[place];
    }
    for (int is_values = 0; is_values < 2; is_values++) {
        Matrix target = part(is_values ? tree->grad_values : tree->grad_keys, start, KEY_ROWS, key_head * width, width);
        Matrix source = transposed(dense(sums + is_values * width * KEY_ROWS, width, KEY_ROWS, FP32));
        copy(target, part(source, 0, target.rows, 0, width));
    }
}
