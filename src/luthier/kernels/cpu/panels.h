/* The right side of a product, copied a panel at a time into the order, and the type, that the dot instructions want.
   That costs a few percent, and no weight is ever stored twice. For integers, the left side is rounded here too. */

#define PANEL_COLUMNS 64
#define PANEL_VECTORS (PANEL_COLUMNS / LANES)
#define PANEL_WORDS 768 /* Of depth. The panel then stays in the second-level cache. */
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
    return round_both_to_bf16(load(source, stored, count),
                              load(source + LANES * size_of(stored), stored, count - LANES));
}

INLINE Words row_halves(Type stored, const char *source, long count) {
    return stored == BF16 ? (Words)load(source, BF16, count) >> 16 : widen(round_to_bf16(load(source, FP32, count)));
}

INLINE void fetch_square(Type type, Type stored, Matrix source, long rows, long columns, Words square[LANES]) {
    if (!is_by_rows(source)) {
        UNROLLED_FOR (int column = 0; column < LANES; column++)
            square[column] = column_words(type, stored, at(source, 0, column), column < columns ? rows : 0);
        transpose(square);
        return;
    }
    UNROLLED_FOR (int word = 0; word < LANES; word++) {
        long row = word * per_word(type);
        if (type == FP32) square[word] = (Words)load(at(source, row, 0), stored, row < rows ? columns : 0);
        else
            square[word] = row_halves(stored, at(source, row, 0), row < rows ? columns : 0) |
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
        UNROLLED_FOR (int word = 0; word < LANES; word++) target[word * step] = edge[word];
        return;
    }
    Words square[LANES];
    if (source.type == FP32) fetch_square(type, FP32, corner, rows, LANES, square);
    else fetch_square(type, BF16, corner, rows, LANES, square);
    UNROLLED_FOR (int word = 0; word < LANES; word++) target[word * step] = square[word];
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

typedef struct {
    Matrix target, source;
} Copying;

static void copy_rows(const void *job, long group, char *workspace) {
    const Copying *own = job;
    long columns = own->source.columns;
    copy(part(own->target, group * LANES, LANES, 0, columns), part(own->source, group * LANES, LANES, 0, columns));
}

/* Three stages of the Walsh-Hadamard transform across vectors, or fewer for fewer than eight. */
INLINE void mix_vectors(Floats *values, int count) {
    UNROLLED_FOR (int distance = 1; distance < count; distance *= 2) {
        UNROLLED_FOR (int upper = 0; upper < count; upper++) {
            if (upper & distance) continue;
            Floats sum = values[upper] + values[upper | distance];
            values[upper | distance] = values[upper] - values[upper | distance];
            values[upper] = sum;
        }
    }
}

INLINE Floats largest_magnitudes(const Floats *values, int count) {
    Floats largest = magnitude(values[0]);
    UNROLLED_FOR (int place = 1; place < count; place++) largest = maximum(largest, magnitude(values[place]));
    return largest;
}

#define MIX_EVERY_EIGHTH(row_of)                                                            \
    UNROLLED_FOR (int first = 0; first < 8; first++) {                                      \
        Floats eight[8];                                                                    \
        UNROLLED_FOR (int line = 0; line < 8; line++) {                                     \
            int own = first + 8 * line;                                                     \
            eight[line] = (Floats)(row_of);                                                 \
        }                                                                                   \
        mix_vectors(eight, 8);                                                              \
        UNROLLED_FOR (int line = 0; line < 8; line++) half[first + 8 * line] = eight[line]; \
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
#define EACH_ROTATED(...)                                                                   \
    for (long row = 0; row < source.rows; row += ROTATED) {                                 \
        Floats half[ROTATED], eight[8];                                                     \
        if (source.type == FP32) rotate_halfway(FP32, source, row, vector * LANES, half);   \
        else rotate_halfway(BF16, source, row, vector * LANES, half);                       \
        for (int first = 0; first < ROTATED; first += 8) {                                  \
            UNROLLED_FOR (int line = 0; line < 8; line++) eight[line] = half[first + line]; \
            mix_vectors(eight, 8);                                                          \
            __VA_ARGS__;                                                                    \
        }                                                                                   \
    }

#define TINY 1e-30f

static __attribute__((noinline)) Floats find_ranges(Matrix source, long vector) {
    Floats largest = splat(TINY);
    EACH_ROTATED(largest = maximum(largest, largest_magnitudes(eight, 8)))
    return largest;
}

/* `ranges` are the columns' largest rotated magnitudes. They are found on first use, so later uses take one pass. */
static __attribute__((noinline)) void pack_integers(Panel *panel, Matrix source, long vector, Floats *ranges) {
    const int bits = 8 * sizeof(Integer);
    Floats largest = *ranges, offsets[2] = {{0}};
    if (largest_lane(-largest) == 0) *ranges = largest = find_ranges(source, vector);
    Floats factors = (float)LARGEST_INTEGER / largest;
    Words *target = vectors_at(panel, vector);
    EACH_ROTATED(UNROLLED_FOR (int line = 0; line < 8; line += 32 / bits, target += TILE_VECTORS) {
        Words packed = {0};
        UNROLLED_FOR (int place = 0; place < 32 / bits; place++)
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
        for (long vector = 0; vector < vectors; vector++)
            pack_integers(panel, source, vector, (Floats *)ranges + vector);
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
    return depth > 0 ? pieces_of(depth, piece_of(depth, INTEGERS)) * pieces_of(columns, PANEL_COLUMNS) * PANEL_COLUMNS
                     : 0;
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
        UNROLLED_FOR (int vector = 0; vector < ROTATED / LANES; vector++)
            block[vector] = mix_lanes(load(source + vector * LANES * size_of(type), type, left - vector * LANES));
        mix_vectors(block, ROTATED / LANES);
        UNROLLED_FOR (int vector = 0; vector < ROTATED / LANES; vector++)
            rotated[column / LANES + vector] = block[vector];
        largest = maximum(largest, largest_magnitudes(block, ROTATED / LANES));
    }
    float scale = own.scales[row] = largest_lane(largest) / LARGEST_INTEGER, factor = 1 / scale;
    Integers *target = (Integers *)at(own.integers, row, 0);
    for (long vector = 0; vector < own.integers.columns / LANES; vector++)
        target[vector] = __builtin_convertvector((Words)(rotated[vector] * factor + ROUNDER) ^ ZERO_POINTS, Integers);
}
