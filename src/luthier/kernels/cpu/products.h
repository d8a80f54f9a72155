/* Matrix products. The left side is read where it lies, and the right side through panels. */

#define TILE_ROWS 6

/* Cache lines to ask for, a few at a time, while the arithmetic goes on. Waiting for them at packing would idle it. */
typedef struct {
    const char *run;
    long run_step, run_bytes, runs_left, place, lines_a_turn;
} Prefetch;

#define TURN_WORDS 32

INLINE Prefetch prefetch_of(Matrix matrix, long turns) {
    Matrix runs = is_by_rows(matrix) ? matrix : transposed(matrix);
    if (runs.rows <= 0 || runs.columns <= 0) return (Prefetch){0};
    long bytes = runs.columns * size_of(runs.type) + (uintptr_t)runs.data % 64;
    return (Prefetch){
        runs.data, runs.row_step, bytes, runs.rows, 0, pieces_of(runs.rows * pieces_of(bytes, 64), turns)};
}

INLINE void prefetch_some(Prefetch *ahead) {
    for (long lines = ahead->lines_a_turn; lines; lines--) {
        __builtin_prefetch(ahead->run + ahead->place, 0, 2);
        if ((ahead->place += 64) < ahead->run_bytes) continue;
        ahead->place = 0, ahead->run += ahead->run_step;
        if (!--ahead->runs_left) return;
    }
}

/* Rows of sums in fp32, each PANEL_COLUMNS long. */
typedef struct {
    float *values;
    bool is_added_to;
    const float *row_scales; /* Of a left side in integers. */
    Prefetch *ahead;
} Sums;

/* The sums of `height` rows by `width` vectors stay in registers. Rows beyond the matrix repeat its last. */
INLINE void multiply_tile(Type type, int height, int width, const Matrix *left, long first_row, const Panel *panel,
                          long vector, const Sums *sums) {
    const char *rows[2 * TILE_ROWS];
    Floats tile[2 * TILE_ROWS][TILE_VECTORS];
    UNROLLED_FOR (int row = 0; row < height; row++) {
        rows[row] = at(*left, smaller(first_row + row, left->rows - 1), 0);
        UNROLLED_FOR (int column = 0; column < width; column++) tile[row][column] = ZEROS;
    }
    const Words *strip = vectors_at(panel, vector);
    long end = panel->depth / per_word(type) * 4;
#define ADD_WORD(place, bytes)                                                                 \
    UNROLLED_FOR (int row = 0; row < height; row++) {                                          \
        uint32_t word = 0;                                                                     \
        memcpy(&word, rows[row] + place, bytes);                                               \
        UNROLLED_FOR (int column = 0; column < width; column++)                                \
            tile[row][column] = dot(type, tile[row][column], splat_word(word), strip[column]); \
    }
    for (long place = 0; place < end;) {
        if (sums->ahead && sums->ahead->runs_left) prefetch_some(sums->ahead);
        for (long stop = smaller(end, place + 4 * TURN_WORDS); place < stop; place += 4, strip += TILE_VECTORS)
            ADD_WORD(place, 4)
    }
    if (type == BF16 && panel->depth % 2) ADD_WORD(end, 2)
#undef ADD_WORD
    const long real_rows = left->rows - first_row;
    const bool is_added_to = sums->is_added_to;
    Floats *target = (Floats *)(sums->values + first_row * PANEL_COLUMNS) + vector;
    UNROLLED_FOR (int row = 0; row < height; row++, target += PANEL_VECTORS) {
        if (row >= real_rows) break;
        float row_scale = type == INTEGERS ? sums->row_scales[first_row + row] : 1;
        UNROLLED_FOR (int column = 0; column < width; column++) {
            Floats found = tile[row][column];
            if (type == INTEGERS) {
                found = __builtin_convertvector((Ints)found - panel->offsets[vector + column], Floats);
                found *= panel->scales[vector + column] * row_scale;
            }
            if (is_added_to) found += target[column];
            target[column] = found;
        }
    }
}

/* Each shape of tile is a function of its own. Inlined, they would leave too few registers for the rows' addresses. */
#define TILE(name, height, width)                                                                                 \
    static __attribute__((noinline)) void name(const Matrix *left, long row, const Panel *panel, long vector,     \
                                               const Sums *sums) {                                                \
        if (panel->type == FP32) multiply_tile(FP32, height, width, left, row, panel, vector, sums);              \
        else if (panel->type == INTEGERS) multiply_tile(INTEGERS, height, width, left, row, panel, vector, sums); \
        else if (HAS_BF16) multiply_tile(BF16, height, width, left, row, panel, vector, sums);                    \
    }
TILE(multiply_full_tile, TILE_ROWS, TILE_VECTORS)
TILE(multiply_four_rows, 4, TILE_VECTORS)
TILE(multiply_three_rows, 3, TILE_VECTORS)
TILE(multiply_one_vector, 2 * TILE_ROWS, 1)

static void multiply(Matrix left, const Panel *panel, Sums sums) {
    long vectors = pieces_of(panel->columns, LANES), in_strips = vectors / TILE_VECTORS * TILE_VECTORS;
    for (long row = 0; row < left.rows; row += TILE_ROWS) {
        for (long vector = 0; vector < in_strips; vector += TILE_VECTORS) {
            if (left.rows - row > 4) multiply_full_tile(&left, row, panel, vector, &sums);
            else if (left.rows - row == 4) multiply_four_rows(&left, row, panel, vector, &sums);
            else multiply_three_rows(&left, row, panel, vector, &sums);
        }
    }
    /* One vector needs twice the rows to keep the pipeline full. */
    for (long row = 0; row < left.rows; row += 2 * TILE_ROWS)
        for (long vector = in_strips; vector < vectors; vector++) multiply_one_vector(&left, row, panel, vector, &sums);
}

/* out = factor * (the sum of each term's left @ right) + added + bias, rounded once. */

#define MOST_TERMS 6
#define BLOCK_ROWS 1032
#define ROW_GROUP (2 * TILE_ROWS)

typedef struct {
    Matrix left, right;
    const float *row_scales; /* These two are for integers. */
    float *ranges;
} Term;

typedef struct {
    Matrix out, added, bias; /* The last two may be without data. */
    Term terms[MOST_TERMS];
    long term_count, shares;
    float factor;
    atomic_long *taken; /* If threads help each other: how many panels of each share have been claimed. */
} Product;

INLINE void write_sums_as(Type type, const Product *product, const float *sums, long first_row, long rows, long start) {
    const Matrix out = part(product->out, first_row, rows, start, PANEL_COLUMNS);
    const Matrix added = part(product->added, first_row, rows, start, PANEL_COLUMNS);
    const Matrix bias = part(product->bias, 0, 1, start, PANEL_COLUMNS);
    const bool has_added = product->added.data, has_bias = product->bias.data;
    const float factor = product->factor;
    for (long row = 0; row < rows; row++, sums += PANEL_COLUMNS) {
        ALONG(out, {
            Floats values = *(const Floats *)(sums + column) * factor;
            if (has_bias) values += load(at(bias, 0, column), bias.type, count);
            if (has_added) values += GET(added);
            PUT(out, values);
        });
    }
}

static void write_sums(const Product *product, const float *sums, long first_row, long rows, long column) {
    if (product->out.type == FP32) write_sums_as(FP32, product, sums, first_row, rows, column);
    else write_sums_as(BF16, product, sums, first_row, rows, column);
}

/* A panel's part of each row is too short for the processor to foresee the next. */
INLINE void prefetch_outputs(const Product *product, long first_row, long rows, long column) {
    for (long row = first_row; row < first_row + rows; row++) {
        for (long place = 0; place < PANEL_COLUMNS * size_of(product->out.type); place += 64) {
            __builtin_prefetch(at(product->out, row, column) + place, 1);
            if (product->added.data) __builtin_prefetch(at(product->added, row, column) + place);
        }
    }
}

static void multiply_block(const Product *product, long first_row, long rows, long column, char *workspace) {
    float *values = take_room(&workspace, BLOCK_ROWS * PANEL_COLUMNS * 4);
    if (!product->term_count) write_sums(product, memset(values, 0, rows * PANEL_COLUMNS * 4), first_row, rows, column);
    for (long number = 0; number < product->term_count; number++) {
        Term term = product->terms[number];
        long depth = term.right.rows, piece = piece_of(depth, term.left.type);
        for (long start = 0; start < depth; start += piece) {
            Panel panel;
            long first_range = column * pieces_of(depth, piece) + start / piece * PANEL_COLUMNS;
            float *ranges = term.ranges ? term.ranges + first_range : NULL;
            pack(&panel, term.left.type, part(term.right, start, piece, column, PANEL_COLUMNS), workspace, ranges);
            bool ends_term = start + piece >= depth;
            bool is_written = ends_term && number == product->term_count - 1 && is_by_rows(product->out);
            Matrix next = part(term.right, ends_term ? 0 : start + piece, piece, column + ends_term * PANEL_COLUMNS,
                               PANEL_COLUMNS);
            long tiles = pieces_of(rows, TILE_ROWS) * PANEL_VECTORS / TILE_VECTORS;
            Prefetch ahead = prefetch_of(next, tiles * pieces_of(panel.words, TURN_WORDS));
            for (long row = 0; row < rows; row += ROW_GROUP) {
                long height = smaller(ROW_GROUP, rows - row);
                const float *scales = term.row_scales ? term.row_scales + first_row + row : NULL;
                Sums sums = {values + row * PANEL_COLUMNS, number || start, scales, &ahead};
                if (is_written) prefetch_outputs(product, first_row + row, height, column);
                multiply(part(term.left, first_row + row, height, start, piece), &panel, sums);
                if (is_written) write_sums(product, sums.values, first_row + row, height, column);
            }
        }
    }
    if (is_by_rows(product->out)) return;
    Matrix out = part(product->out, first_row, rows, column, PANEL_COLUMNS);
    copy(transposed(out), transposed(part(dense(values, rows, PANEL_COLUMNS, FP32), 0, rows, 0, out.columns)));
}

/* A share is a run of row groups, panel after panel, so two threads pack at most one panel twice. With few rows, even
   that would cost more than it evens out. */
static void multiply_share(const void *job, long share, char *workspace) {
    const Product *product = job;
    long all_rows = product->out.rows, height = all_rows <= 3 * ROW_GROUP ? 3 * ROW_GROUP : ROW_GROUP;
    long all_groups = pieces_of(all_rows, height), panels = pieces_of(product->out.columns, PANEL_COLUMNS);
    long blocks = pieces_of(all_rows, BLOCK_ROWS), number = 0;
    atomic_long unshared = 0, *taken = product->taken ? product->taken + share : &unshared;
    long claimed = atomic_fetch_add(taken, 1);
    for (long block = 0; block < blocks; block++) {
        long first_group = all_groups * block / blocks, groups = all_groups * (block + 1) / blocks - first_group;
        long end = groups * panels * (share + 1) / product->shares;
        for (long unit = groups * panels * share / product->shares, count; unit < end; unit += count) {
            count = smaller(end - unit, groups - unit % groups);
            if (number++ != claimed) continue;
            long row = (first_group + unit % groups) * height, rows = smaller(count * height, all_rows - row);
            multiply_block(product, row, rows, unit / groups * PANEL_COLUMNS, workspace);
            claimed = atomic_fetch_add(taken, 1);
        }
    }
}

/* Among how many threads a product is worth sharing. */
INLINE long shares_of(long rows, long depth, long columns) {
    return smaller(team.threads, pieces_of(larger(rows, ROW_GROUP) * depth * columns, 1 << 18));
}
