/* Matrix products. The left side is read where it lies. The right side is copied a panel at a time into the order, and
   the type, that the dot instructions want. That costs a few percent, and no weight is ever stored twice. */

#define PANEL_COLUMNS 64
#define PANEL_VECTORS (PANEL_COLUMNS / LANES)
#define PANEL_WORDS 768 /* Of depth. The panel then stays in the second-level cache. */
#define TILE_ROWS 6
#define ROTATED 64 /* Numbers that are mixed before they are rounded to integers, which spreads an outlier out. */

typedef struct {
    Type type;
    long depth, columns, words;
    Words *vectors; /* A strip of TILE_VECTORS after another, each word by word of depth. */
    Floats scales[PANEL_VECTORS];
    Ints offsets[PANEL_VECTORS];
} Panel;

INLINE long per_word(Type type) { return 4 / size_of(type); }

INLINE Words *vectors_at(const Panel *panel, long vector) {
    return panel->vectors + vector / TILE_VECTORS * TILE_VECTORS * panel->words + vector % TILE_VECTORS;
}

/* LANES words along one column of a matrix that is stored by columns. */
INLINE Words column_words(Type type, Type stored, const char *source, long count) {
    if (type == FP32) return (Words)load(source, stored, count);
    if (stored == BF16 && count >= 2 * LANES) return *(const Words *)source;
    return round_both_to_bf16(load(source, stored, count), load(source + LANES * size_of(stored), stored, count - LANES));
}

INLINE Words row_halves(Type stored, const char *source, long count) {
    return stored == BF16 ? (Words)load(source, BF16, count) >> 16 : widen(round_to_bf16(load(source, FP32, count)));
}

INLINE void fetch_square(Type type, Type stored, Matrix source, long rows, long columns, Words square[LANES]) {
    if (!is_by_rows(source)) {
        UNROLLED for (int column = 0; column < LANES; column++)
            square[column] = column_words(type, stored, at(source, 0, column), column < columns ? rows : 0);
        transpose(square);
        return;
    }
    UNROLLED for (int word = 0; word < LANES; word++) {
        long row = word * per_word(type);
        if (type == FP32) square[word] = (Words)load(at(source, row, 0), stored, row < rows ? columns : 0);
        else square[word] = row_halves(stored, at(source, row, 0), row < rows ? columns : 0) |
                            row_halves(stored, at(source, row + 1, 0), row + 1 < rows ? columns : 0) << 16;
    }
}

static __attribute__((noinline)) void fetch_edge(Type type, Matrix source, Words square[LANES]) {
    fetch_square(type, source.type, source, source.rows, source.columns, square);
}

/* LANES columns and LANES words of rows from that corner on, as `type`, with zeros beyond the matrix. */
INLINE void fetch(Type type, Matrix source, long row, long column, Words *target, long step) {
    long rows = LANES * per_word(type);
    Matrix corner = part(source, row, rows, column, LANES);
    if (corner.rows < rows || corner.columns < LANES) {
        Words edge[LANES];
        fetch_edge(type, corner, edge);
        UNROLLED for (int word = 0; word < LANES; word++) target[word * step] = edge[word];
        return;
    }
    Words square[LANES];
    if (source.type == FP32) fetch_square(type, FP32, corner, rows, LANES, square);
    else fetch_square(type, BF16, corner, rows, LANES, square);
    UNROLLED for (int word = 0; word < LANES; word++) target[word * step] = square[word];
}

/* The source may be of another type, and stored by columns. */
static void copy(Matrix target, Matrix source) {
    for (long row = 0; row < source.rows; row += LANES) {
        for (long column = 0; column < source.columns; column += LANES) {
            Words square[LANES];
            fetch(FP32, source, row, column, square, 1);
            for (long line = 0; line < smaller(LANES, source.rows - row); line++)
                write_lanes(target, row + line, column, (Floats)square[line]);
        }
    }
}

/* Three stages of the Walsh-Hadamard transform across vectors, or fewer for fewer than eight. */
INLINE void mix_vectors(Floats *values, int count) {
    UNROLLED for (int distance = 1; distance < count; distance *= 2) {
        UNROLLED for (int upper = 0; upper < count; upper++) {
            if (upper & distance) continue;
            Floats sum = values[upper] + values[upper | distance];
            values[upper | distance] = values[upper] - values[upper | distance];
            values[upper] = sum;
        }
    }
}

INLINE Floats largest_magnitudes(const Floats *values, int count) {
    Floats largest = magnitude(values[0]);
    UNROLLED for (int place = 1; place < count; place++) largest = maximum(largest, magnitude(values[place]));
    return largest;
}

#define MIX_EVERY_EIGHTH(row_of)                                                       \
    UNROLLED for (int first = 0; first < 8; first++) {                                 \
        Floats eight[8];                                                               \
        UNROLLED for (int line = 0; line < 8; line++) {                                \
            int own = first + 8 * line;                                                \
            eight[line] = (Floats)(row_of);                                            \
        }                                                                              \
        mix_vectors(eight, 8);                                                         \
        UNROLLED for (int line = 0; line < 8; line++) half[first + 8 * line] = eight[line]; \
    }

/* The first half of rotating ROTATED rows of LANES columns. Mixing each eight neighbours in `half` completes it. */
INLINE void rotate_halfway(Type stored, Matrix source, long row, long column, Floats half[ROTATED]) {
    if (is_by_rows(source) && row + ROTATED <= source.rows && column + LANES <= source.columns) {
        const char *corner = at(source, row, column);
        MIX_EVERY_EIGHTH(load(corner + own * source.row_step, stored, LANES))
        return;
    }
    Words words[ROTATED];
    source.type = stored;
    for (int word = 0; word < ROTATED / per_word(stored); word += LANES)
        fetch(stored, source, row + word * per_word(stored), column, words + word, 1);
    if (stored == FP32) MIX_EVERY_EIGHTH(words[own])
    else MIX_EVERY_EIGHTH(words[own / 2] << (own % 2 ? 0 : 16) & 0xffff0000u)
}

/* Runs the statement on each `eight` rows of a vector of the source's columns, rotated. */
#define EACH_ROTATED(...)                                                                    \
    for (long row = 0; row < source.rows; row += ROTATED) {                                  \
        Floats half[ROTATED], eight[8];                                                      \
        if (source.type == FP32) rotate_halfway(FP32, source, row, vector * LANES, half);    \
        else rotate_halfway(BF16, source, row, vector * LANES, half);                        \
        for (int first = 0; first < ROTATED; first += 8) {                                   \
            UNROLLED for (int line = 0; line < 8; line++) eight[line] = half[first + line];  \
            mix_vectors(eight, 8);                                                           \
            __VA_ARGS__;                                                                     \
        }                                                                                    \
    }

#define TINY 1e-30f

static __attribute__((noinline)) Floats find_ranges(Matrix source, long vector) {
    Floats largest = splat(TINY);
    EACH_ROTATED(largest = maximum(largest, largest_magnitudes(eight, 8)))
    return largest;
}

/* `ranges` are the columns' largest rotated magnitudes. They are found on first use, which halves all later packing. */
static __attribute__((noinline)) void pack_integers(Panel *panel, Matrix source, long vector, Floats *ranges) {
    const int bits = 8 * sizeof(Integer);
    Floats largest = *ranges, offsets[2] = {{0}};
    if (largest_lane(-largest) == 0) *ranges = largest = find_ranges(source, vector);
    Floats factors = (float)LARGEST_INTEGER / largest;
    Words *target = vectors_at(panel, vector);
    EACH_ROTATED(UNROLLED for (int line = 0; line < 8; line += 32 / bits, target += TILE_VECTORS) {
        Words packed = {0};
        UNROLLED for (int place = 0; place < 32 / bits; place++)
            packed |= ((Words)(eight[line + place] * factors + ROUNDER) & ((1u << bits) - 1)) << place * bits;
        *target = packed;
        if (ZERO_POINTS) offsets[line / 4] = dot(INTEGERS, offsets[line / 4], splat_word(ZERO_POINTS), packed);
    })
    /* Both sides are rotated, and each grows by the root of ROTATED. */
    panel->scales[vector] = largest * (1.0f / LARGEST_INTEGER / ROTATED);
    panel->offsets[vector] = (Ints)offsets[0] + (Ints)offsets[1];
}

static void pack(Panel *panel, Type type, Matrix source, char *room, float *ranges) {
    panel->type = type;
    panel->depth = type == INTEGERS ? pieces_of(source.rows, ROTATED) * ROTATED : source.rows;
    panel->columns = source.columns;
    panel->words = pieces_of(panel->depth, LANES * per_word(type)) * LANES;
    panel->vectors = (Words *)room;
    long vectors = pieces_of(source.columns, LANES), words = panel->words;
    if (type == INTEGERS) {
        for (long vector = 0; vector < vectors; vector++) pack_integers(panel, source, vector, (Floats *)ranges + vector);
        return;
    }
    /* In the order in which the source is stored. */
    bool by_rows = is_by_rows(source);
    for (long outer = 0; outer < (by_rows ? words / LANES : vectors); outer++) {
        for (long inner = 0; inner < (by_rows ? vectors : words / LANES); inner++) {
            long word = (by_rows ? outer : inner) * LANES, vector = by_rows ? inner : outer;
            Words *target = vectors_at(panel, vector) + word * TILE_VECTORS;
            if (type == FP32) fetch(FP32, source, word, vector * LANES, target, TILE_VECTORS);
            else if (HAS_BF16) fetch(BF16, source, 2 * word, vector * LANES, target, TILE_VECTORS);
        }
    }
}

/* A product is cut into equal pieces of depth, so that a panel holds one. */
INLINE long piece_of(long depth, Type type) {
    return pieces_of(pieces_of(depth, pieces_of(depth, PANEL_WORDS * per_word(type))), ROTATED) * ROTATED;
}

INLINE long count_ranges(long depth, long columns) {
    return depth > 0 ? pieces_of(depth, piece_of(depth, INTEGERS)) * pieces_of(columns, PANEL_COLUMNS) * PANEL_COLUMNS : 0;
}

/* The left side of a product in integers: each row rotated, and rounded on a scale of its own. */
typedef struct {
    Matrix source, integers;
    float *scales;
} Quantizing;

#define WIDEST_QUANTIZED (WORKSPACE_BYTES / 4)

ROW_TASK(quantize_row, Quantizing, source) {
    Floats *rotated = (Floats *)workspace, largest = splat(TINY);
    for (long column = 0; column < own.integers.columns; column += ROTATED) {
        const char *source = at(own.source, row, column);
        long left = own.source.columns - column;
        Floats block[ROTATED / LANES];
        UNROLLED for (int vector = 0; vector < ROTATED / LANES; vector++)
            block[vector] = mix_lanes(load(source + vector * LANES * size_of(type), type, left - vector * LANES));
        mix_vectors(block, ROTATED / LANES);
        UNROLLED for (int vector = 0; vector < ROTATED / LANES; vector++) rotated[column / LANES + vector] = block[vector];
        largest = maximum(largest, largest_magnitudes(block, ROTATED / LANES));
    }
    float scale = own.scales[row] = largest_lane(largest) / LARGEST_INTEGER, factor = 1 / scale;
    Integers *target = (Integers *)at(own.integers, row, 0);
    for (long vector = 0; vector < own.integers.columns / LANES; vector++)
        target[vector] = __builtin_convertvector((Words)(rotated[vector] * factor + ROUNDER) ^ ZERO_POINTS, Integers);
}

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
    return (Prefetch){runs.data, runs.row_step, bytes, runs.rows, 0, pieces_of(runs.rows * pieces_of(bytes, 64), turns)};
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
    UNROLLED for (int row = 0; row < height; row++) {
        rows[row] = at(*left, smaller(first_row + row, left->rows - 1), 0);
        UNROLLED for (int column = 0; column < width; column++) tile[row][column] = ZEROS;
    }
    const Words *strip = vectors_at(panel, vector);
    long end = panel->depth / per_word(type) * 4;
#define ADD_WORD(place, bytes)                                                             \
    UNROLLED for (int row = 0; row < height; row++) {                                      \
        uint32_t word = 0;                                                                 \
        memcpy(&word, rows[row] + place, bytes);                                           \
        UNROLLED for (int column = 0; column < width; column++)                            \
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
    UNROLLED for (int row = 0; row < height; row++, target += PANEL_VECTORS) {
        if (row >= real_rows) break;
        float row_scale = type == INTEGERS ? sums->row_scales[first_row + row] : 1;
        UNROLLED for (int column = 0; column < width; column++) {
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
#define TILE(name, height, width)                                                                                  \
    static __attribute__((noinline)) void name(const Matrix *left, long row, const Panel *panel, long vector,      \
                                               const Sums *sums) {                                                 \
        if (panel->type == FP32) multiply_tile(FP32, height, width, left, row, panel, vector, sums);               \
        else if (panel->type == INTEGERS) multiply_tile(INTEGERS, height, width, left, row, panel, vector, sums);  \
        else if (HAS_BF16) multiply_tile(BF16, height, width, left, row, panel, vector, sums);                     \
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
        for (long vector = in_strips; vector < vectors; vector++)
            multiply_one_vector(&left, row, panel, vector, &sums);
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
    long blocks = pieces_of(all_rows, BLOCK_ROWS);
    for (long block = 0; block < blocks; block++) {
        long first_group = all_groups * block / blocks, groups = all_groups * (block + 1) / blocks - first_group;
        long end = groups * panels * (share + 1) / product->shares;
        for (long unit = groups * panels * share / product->shares; unit < end;) {
            long count = smaller(end - unit, groups - unit % groups), row = (first_group + unit % groups) * height;
            multiply_block(product, row, smaller(count * height, all_rows - row), unit / groups * PANEL_COLUMNS, workspace);
            unit += count;
        }
    }
}

/* Among how many threads a product is worth sharing. */
INLINE long shares_of(long rows, long depth, long columns) {
    return smaller(team.threads, pieces_of(larger(rows, ROW_GROUP) * depth * columns, 1 << 18));
}

typedef struct {
    Matrix target, source;
} Copying;

static void copy_rows(const void *job, long group, char *workspace) {
    const Copying *own = job;
    long columns = own->source.columns;
    copy(part(own->target, group * LANES, LANES, 0, columns), part(own->source, group * LANES, LANES, 0, columns));
}
