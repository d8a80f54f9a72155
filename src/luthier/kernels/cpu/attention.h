/* Attention over a prefix tree or within texts, forward and backward, and over cached keys. A block of queries meets a
   block of keys at a time, as in FlashAttention, so no probability is kept. Heads that share keys are rows of one block
   of queries. */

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
    const float *bias; /* If there is one: that of the first key for a query at place 0. */
} KeyBlock;

typedef struct {
    const Attention *attention;
    long key_head, first_row, rows;
    int32_t places[QUERY_ROWS], positions[QUERY_ROWS], lowest_position;
    int32_t tokens[QUERY_ROWS], heads[QUERY_ROWS];
    Matrix queries, weights;
    float *scores, *sums;
    char *packing;
} QueryBlock;

INLINE Matrix head_of(const QueryBlock *block, Matrix tokens, long row) {
    long width = block->attention->width;
    return part(tokens, block->tokens[row], 1, block->heads[row] * width, width);
}

static Matrix gather_heads(const QueryBlock *block, Matrix tokens, char **workspace) {
    long width = block->attention->width, bytes = width * size_of(tokens.type);
    Matrix gathered = dense(take_room(workspace, QUERY_ROWS * bytes), block->rows, width, tokens.type);
    for (long row = 0; row < block->rows; row++) memcpy(at(gathered, row, 0), head_of(block, tokens, row).data, bytes);
    return gathered;
}

/* The sums of a block have a panel's columns for all rows, and then the next panel's. */
INLINE Floats *sums_at(const QueryBlock *block, long row, long column) {
    return (Floats *)(block->sums + (column / PANEL_COLUMNS * block->rows + row) * PANEL_COLUMNS +
                      column % PANEL_COLUMNS);
}

static void write_head(const QueryBlock *block, Matrix tokens, long row, float factor) {
    Matrix head = head_of(block, tokens, row);
    for (long column = 0; column < head.columns; column += LANES)
        write_lanes(head, 0, column, *sums_at(block, row, column) * factor);
}

static void open_block(QueryBlock *block, const Attention *attention, long key_head, long first_row, long end_row,
                       char **workspace) {
    long rows = smaller(QUERY_ROWS, end_row - first_row), panels = pieces_of(attention->width, PANEL_COLUMNS);
    long bytes = panels * rows * PANEL_COLUMNS * 4;
    block->attention = attention, block->key_head = key_head, block->first_row = first_row, block->rows = rows;
    block->lowest_position = INT32_MAX;
    for (long row = 0, token = first_row / attention->group, head = first_row % attention->group; row < rows; row++) {
        block->places[row] = block->tokens[row] = token, block->heads[row] = key_head * attention->group + head;
        block->positions[row] = attention->positions[token];
        block->lowest_position = smaller(block->lowest_position, block->positions[row]);
        if (++head == attention->group) head = 0, token++;
    }
    block->queries = gather_heads(block, attention->queries, workspace);
    block->weights = dense(take_room(workspace, QUERY_ROWS * KEY_ROWS * 4), rows, KEY_ROWS, attention->queries.type);
    block->scores = take_room(workspace, QUERY_ROWS * KEY_ROWS * 4);
    block->sums = memset(take_room(workspace, bytes), 0, bytes);
    block->packing = take_room(workspace, WIDEST_HEAD * PANEL_COLUMNS * 4);
}

static void multiply_small(const QueryBlock *block, Matrix left, Matrix right, float *sums, bool is_added_to) {
    for (long column = 0; column < right.columns; column += PANEL_COLUMNS) {
        Panel panel;
        pack(&panel, left.type, part(right, 0, right.rows, column, PANEL_COLUMNS), block->packing, NULL);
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
    for (long row = 0; row < QUERY_ROWS; row++) softmax->tops[row] = -1e30f;
    for (long row = 0; row < rows; row++) softmax->totals[row] = ZEROS;
}

/* In passes over all rows, since one row's steps depend on each other and would leave the processor waiting. */
static void meet_keys(const QueryBlock *block, const KeyBlock *keys, Softmax *softmax) {
    const Matrix weights = block->weights;
    const long rows = block->rows, count = keys->keys.rows, width = block->attention->width;
    const float scale = block->attention->scale;
    float tops[QUERY_ROWS] = {0}, fading[QUERY_ROWS];
    multiply_small(block, block->queries, transposed(keys->keys), block->scores, false);
    for (long row = 0; row < rows; row++) {
        Floats largest = splat(softmax->tops[row]), *scores = (Floats *)(block->scores + row * KEY_ROWS);
        for (long column = 0; column < count; column += LANES, scores++) {
            Floats bias = keys->bias ? *(const Floats *)(keys->bias + column - block->places[row]) : ZEROS;
            *scores = where(is_visible(block, row, keys, column), *scores * scale + bias, splat(-INFINITY));
            largest = maximum(largest, *scores);
        }
        tops[row] = largest_lane(largest);
    }
    for (long row = 0; row < rows; row += LANES) {
        *(Floats *)(fading + row) = exponential(*(Floats *)(softmax->tops + row) - *(Floats *)(tops + row));
        *(Floats *)(softmax->tops + row) = *(Floats *)(tops + row);
    }
    for (long row = 0; row < rows; row++) {
        Floats total = softmax->totals[row] * fading[row];
        for (long column = 0; column < count; column += LANES) {
            Floats shares = exponential(*(Floats *)(block->scores + row * KEY_ROWS + column) - tops[row]);
            store(at(weights, row, column), weights.type, LANES, shares);
            total += shares;
        }
        softmax->totals[row] = total;
    }
    for (long start = 0; start < width; start += PANEL_COLUMNS) {
        Floats *sums = sums_at(block, 0, start);
        for (long row = 0; row < rows; row++)
            UNROLLED_FOR (int vector = 0; vector < PANEL_VECTORS; vector++) *sums++ *= fading[row];
    }
    multiply_small(block, part(weights, 0, rows, 0, count), keys->values, block->sums, true);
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
    /* For an encoder, where a token sees all of its text. A token's subtree then ends where its text does. */
    const int32_t *text_starts;
    Matrix bias; /* May be without data. For each head, by the key's place less the query's, with 0 in the middle. */
    /* For the backward pass. Each of `shares` tasks of a key head has its own room for sums. */
    Matrix grad, grad_queries, grad_keys, grad_values;
    long shares;
    char *rooms;
} Tree;

INLINE int32_t first_to_see(const Tree *tree, long key) { return tree->text_starts ? tree->text_starts[key] : key; }

INLINE const float *bias_of(const Tree *tree, long head, long key) {
    return tree->bias.data ? (const float *)at(tree->bias, head, tree->bias.columns / 2 + key) : NULL;
}

/* The next keys that a block of queries sees: moves `start` to the first, and returns how many to take from there. */
static long next_keys(const Tree *tree, const QueryBlock *block, long *start) {
    long first_place = block->places[0], last_place = block->places[block->rows - 1];
    long end = tree->text_starts ? tree->subtree_ends[last_place] : last_place + 1;
    int32_t too_far = block->lowest_position - tree->attention.window;
#define IS_SEEN(key) (tree->subtree_ends[key] > first_place && tree->attention.positions[key] > too_far)
    while (*start < end && !IS_SEEN(*start))
        *start = tree->subtree_ends[*start] > first_place ? *start + 1 : larger(*start + 1, tree->subtree_ends[*start]);
    long count = smaller(KEY_ROWS, end - *start);
    while (count > 0 && !IS_SEEN(*start + count - 1)) count--;
#undef IS_SEEN
    return larger(0, count);
}

INLINE Matrix keys_of(const QueryBlock *block, Matrix tokens, long start, long count) {
    return part(tokens, start, count, block->key_head * block->attention->width, block->attention->width);
}

INLINE long query_rows(const Attention *attention) { return attention->queries.rows * attention->group; }

static void attend_in_tree(const void *job, long number, char *workspace) {
    const Tree *tree = job;
    const Attention *attention = &tree->attention;
    QueryBlock block;
    KeyBlock keys;
    Softmax softmax;
    long blocks = pieces_of(query_rows(attention), QUERY_ROWS), first_row = (blocks - 1 - number % blocks) * QUERY_ROWS;
    open_block(&block, attention, number / blocks, first_row, query_rows(attention), &workspace);
    open_softmax(&softmax, block.rows);
    for (long start = 0, count; (count = next_keys(tree, &block, &start)); start += count) {
        count =
            smaller(pieces_of(count, LANES) * LANES, tree->keys.rows - start); /* Whole vectors are packed faster. */
        for (long key = 0; key < KEY_ROWS; key++) {
            keys.firsts[key] = key < count ? first_to_see(tree, start + key) : 0;
            keys.ends[key] = key < count ? tree->subtree_ends[start + key] : 0;
            keys.positions[key] = key < count ? attention->positions[start + key] : 0;
        }
        keys.bias = bias_of(tree, block.key_head, start);
        keys.keys = keys_of(&block, tree->keys, start, count);
        keys.values = keys_of(&block, tree->values, start, count);
        meet_keys(&block, &keys, &softmax);
    }
    close_softmax(&block, &softmax);
}

/* Cached keys. A run of new tokens sees its spans: the prefixes that its row shares, and the row's own store. */

typedef struct {
    int32_t first_token, tokens, first_span, spans;
} Run;
typedef struct {
    int32_t store, first_row, head_rows, first_position, length;
} Span;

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
        keys.bias = NULL;
        open_block(&block, attention, key_head, first_row, end_row, &workspace);
        memcpy(block.places, block.positions, sizeof block.places);
        open_softmax(&softmax, block.rows);
        for (const Span *span = cache->spans + run.first_span; span < cache->spans + run.first_span + run.spans;
             span++) {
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

/* The backward pass has the keys as rows and the queries in lanes. A key's gradient is then a row of a product, and
   the queries' four panels are packed once for all their keys. */

typedef struct {
    float *key_sums, *value_sums; /* A panel's columns for all keys, and then the next panel's. */
    Matrix keys_across;
} TaskRoom;

INLINE long sums_bytes(const Tree *tree) {
    return pieces_of(tree->attention.width, PANEL_COLUMNS) * tree->keys.rows * PANEL_COLUMNS * 4;
}

INLINE long room_bytes(const Tree *tree) { return 3 * sums_bytes(tree); }

INLINE TaskRoom room_of(const Tree *tree, long task) {
    char *room = tree->rooms + task * room_bytes(tree);
    Matrix across =
        dense(room + 2 * sums_bytes(tree), tree->attention.width, tree->keys.rows, tree->attention.queries.type);
    return (TaskRoom){(float *)room, (float *)(room + sums_bytes(tree)), across};
}

/* A block of queries, or of their outputs' gradients, as the right side of a product either way. */
typedef struct {
    Panel across, along[WIDEST_HEAD / PANEL_COLUMNS];
} BothWays;

static void pack_both_ways(BothWays *panels, Matrix rows, char **workspace) {
    pack(&panels->across, rows.type, transposed(rows), take_room(workspace, WIDEST_HEAD * PANEL_COLUMNS * 4), NULL);
    for (long column = 0; column < rows.columns; column += PANEL_COLUMNS)
        pack(panels->along + column / PANEL_COLUMNS, rows.type, part(rows, 0, rows.rows, column, PANEL_COLUMNS),
             take_room(workspace, PANEL_COLUMNS * PANEL_COLUMNS * 4), NULL);
}

static void add_to_keys(const Tree *tree, float *sums, long start, Matrix left, const BothWays *right) {
    for (long panel = 0; panel * PANEL_COLUMNS < tree->attention.width; panel++)
        multiply(left, right->along + panel, (Sums){sums + (panel * tree->keys.rows + start) * PANEL_COLUMNS, true});
}

static void differentiate_block(const Tree *tree, long task, long first_row, char *workspace) {
    const Attention *attention = &tree->attention;
    const TaskRoom room = room_of(tree, task);
    const long width = attention->width, end_row = smaller(query_rows(attention), first_row + PANEL_COLUMNS);
    const float scale = attention->scale;
    QueryBlock block;
    BothWays queries, grads;
    open_block(&block, attention, task / tree->shares, first_row, end_row, &workspace);
    const Matrix own_grads = gather_heads(&block, tree->grad, &workspace);
    const Type type = own_grads.type;
    pack_both_ways(&queries, block.queries, &workspace);
    pack_both_ways(&grads, own_grads, &workspace);
    float *grad_weights = take_room(&workspace, KEY_ROWS * PANEL_COLUMNS * 4);
    float *query_sums = memset(take_room(&workspace, width * PANEL_COLUMNS * 4), 0, width * PANEL_COLUMNS * 4);
    char *slope_room = take_room(&workspace, KEY_ROWS * PANEL_COLUMNS * 4);
    float means[PANEL_COLUMNS] = {0}, log_sums[PANEL_COLUMNS] = {0};
    for (long row = 0; row < block.rows; row++) {
        Matrix out = head_of(&block, attention->out, row);
        Floats products = ZEROS;
        for (long column = 0; column < width; column += LANES)
            products += read_lanes(out, 0, column) * read_lanes(own_grads, row, column);
        means[row] = sum_of_lanes(products);
        log_sums[row] = attention->log_sums[block.key_head * query_rows(attention) + first_row + row];
    }
    for (long row = block.rows; row < PANEL_COLUMNS; row++) block.places[row] = block.positions[row] = -1;
    for (long start = 0, count; (count = next_keys(tree, &block, &start)); start += count) {
        const Matrix weights = part(dense(block.weights.data, count, PANEL_COLUMNS, type), 0, count, 0, block.rows);
        const Matrix slopes = part(dense(slope_room, count, PANEL_COLUMNS, type), 0, count, 0, block.rows);
        multiply(keys_of(&block, tree->keys, start, count), &queries.across, (Sums){block.scores});
        multiply(keys_of(&block, tree->values, start, count), &grads.across, (Sums){grad_weights});
        for (long row = 0; row < count; row++) {
            int32_t key = start + row, end = tree->subtree_ends[key],
                    reach = attention->positions[key] + attention->window, first = first_to_see(tree, key);
            const float *bias = bias_of(tree, block.key_head, key - first_row);
            UNROLLED_FOR (int column = 0; column < PANEL_COLUMNS; column += LANES) {
                Ints places = *(Ints *)(block.places + column);
                Ints mask = (places >= first) & (places < end) & (*(Ints *)(block.positions + column) < reach);
                Floats scores = *(Floats *)(block.scores + row * PANEL_COLUMNS + column) * scale;
                if (bias) scores += reversed(*(const Floats *)(bias - column - (LANES - 1)));
                Floats shares = where(mask, exponential(scores - *(Floats *)(log_sums + column)), ZEROS);
                Floats slope = *(Floats *)(grad_weights + row * PANEL_COLUMNS + column) - *(Floats *)(means + column);
                store(at(weights, row, column), type, LANES, shares);
                store(at(slopes, row, column), type, LANES, shares * scale * slope);
            }
        }
        add_to_keys(tree, room.key_sums, start, slopes, &queries);
        add_to_keys(tree, room.value_sums, start, weights, &grads);
        multiply_small(&block, part(room.keys_across, 0, width, start, count), slopes, query_sums, true);
    }
    copy(own_grads, transposed(part(dense(query_sums, width, PANEL_COLUMNS, FP32), 0, width, 0, block.rows)));
    for (long row = 0; row < block.rows; row++)
        memcpy(head_of(&block, tree->grad_queries, row).data, at(own_grads, row, 0), width * size_of(type));
}

static void differentiate_share(const void *job, long task, char *workspace) {
    const Tree *tree = job;
    TaskRoom room = room_of(tree, task);
    long width = tree->attention.width, rows = query_rows(&tree->attention);
    memset(room.key_sums, 0, 2 * sums_bytes(tree));
    copy(room.keys_across, transposed(part(tree->keys, 0, tree->keys.rows, task / tree->shares * width, width)));
    for (long row = task % tree->shares * PANEL_COLUMNS; row < rows; row += tree->shares * PANEL_COLUMNS)
        differentiate_block(tree, task, row, workspace);
}

ROW_TASK(collect_key_sums, Tree, grad_keys) {
    for (long key_head = 0; key_head < own.attention.key_heads; key_head++) {
        for (long start = 0; start < own.attention.width; start += PANEL_COLUMNS) {
            long first = key_head * own.attention.width + start,
                 columns = smaller(PANEL_COLUMNS, own.attention.width - start);
            Matrix keys = part(own.grad_keys, 0, row + 1, first, columns),
                   values = part(own.grad_values, 0, row + 1, first, columns);
            ALONG(keys, {
                Floats key_sum = ZEROS, value_sum = ZEROS;
                for (long share = 0; share < own.shares; share++) {
                    TaskRoom room = room_of(&own, key_head * own.shares + share);
                    long place = start * own.keys.rows + row * PANEL_COLUMNS + column;
                    key_sum += *(Floats *)(room.key_sums + place), value_sum += *(Floats *)(room.value_sums + place);
                }
                PUT(keys, key_sum);
                PUT(values, value_sum);
            });
        }
    }
}
