/* Vectors as wide as the instruction set that this is compiled for. No other file names an instruction. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for

#define FOUR_LANES(f, s, at) f(at, s), f(at + 1, s), f(at + 2, s), f(at + 3, s)
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define TILE_VECTORS 4
#define EACH_LANE(f, s) FOUR_LANES(f, s, 0), FOUR_LANES(f, s, 4), FOUR_LANES(f, s, 8), FOUR_LANES(f, s, 12)
#define EACH_DISTANCE(step) step(1) step(2) step(4) step(8)
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define TILE_VECTORS 2 /* There are 16 registers, not 32. */
#define EACH_LANE(f, s) FOUR_LANES(f, s, 0), FOUR_LANES(f, s, 4)
#define EACH_DISTANCE(step) step(1) step(2) step(4)
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define TILE_VECTORS 4
#define EACH_LANE(f, s) FOUR_LANES(f, s, 0)
#define EACH_DISTANCE(step) step(1) step(2)
#else
#error "The kernels need AVX2, AVX-512 or 64-bit Arm."
#endif

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

/* Without VNNI, x86 multiplies bytes with saturation. Pairs of 16 bits cannot saturate, and are about as fast. */
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
typedef int8_t Integer;
#define LARGEST_INTEGER 127
#else
typedef int16_t Integer;
#define LARGEST_INTEGER 1023 /* A panel's sum of their products fits 32 bits. */
#endif

/* VNNI takes one side unsigned, so that side is stored with 128 added. */
#if defined(__AVX512VNNI__)
#define ZERO_POINTS 0x80808080u
#else
#define ZERO_POINTS 0u
#endif

#define VECTOR_OF(type) type __attribute__((vector_size(sizeof(type) * LANES), aligned(1), may_alias))
typedef VECTOR_OF(float) Floats;
typedef VECTOR_OF(int32_t) Ints;
typedef VECTOR_OF(uint32_t) Words;
typedef VECTOR_OF(uint16_t) Halves;
typedef VECTOR_OF(Integer) Integers;

typedef enum { FP32, BF16, INTEGERS } Type;

INLINE long size_of(Type type) { return type == FP32 ? 4 : type == BF16 ? 2 : sizeof(Integer); }
INLINE long smaller(long first, long second) { return first < second ? first : second; }
INLINE long larger(long first, long second) { return first > second ? first : second; }
INLINE long pieces_of(long count, long size) { return (count + size - 1) / size; }

#define SAME(lane, value) (value)
#define LANE(lane, unused) (lane)
#define ZEROS ((Floats){0})
#define LANE_NUMBERS ((Ints){EACH_LANE(LANE, 0)})
INLINE Floats splat(float value) { return (Floats){EACH_LANE(SAME, value)}; }
INLINE Words splat_word(uint32_t value) { return (Words){EACH_LANE(SAME, value)}; }

INLINE Floats where(Ints mask, Floats chosen, Floats otherwise) {
    return (Floats)((mask & (Ints)chosen) | (~mask & (Ints)otherwise));
}

INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7fffffffu); }

/* If either is not a number, the result is the second or not a number. */
INLINE Floats maximum(Floats first, Floats second) {
#if LANES == 16
    return (Floats)_mm512_max_ps((__m512)first, (__m512)second);
#elif LANES == 8
    return (Floats)_mm256_max_ps((__m256)first, (__m256)second);
#else
    return (Floats)vmaxq_f32((float32x4_t)first, (float32x4_t)second);
#endif
}

INLINE Floats square_root(Floats values) {
#if LANES == 16
    return (Floats)_mm512_sqrt_ps((__m512)values);
#elif LANES == 8
    return (Floats)_mm256_sqrt_ps((__m256)values);
#else
    return (Floats)vsqrtq_f32((float32x4_t)values);
#endif
}

/* Moving lanes */

#if defined(__clang__)
#define SHUFFLE(first, second, f, s) __builtin_shufflevector(first, second, EACH_LANE(f, s))
#else
#define SHUFFLE(first, second, f, s) __builtin_shuffle(first, second, (Ints){EACH_LANE(f, s)})
#endif
#define PARTNER(lane, distance) ((lane) ^ (distance))
#define LOW_HALF(lane, distance) ((lane) & (distance) ? LANES + (lane) - (distance) : (lane))
#define HIGH_HALF(lane, distance) ((lane) & (distance) ? LANES + (lane) : (lane) + (distance))

INLINE Floats reversed(Floats values) { return SHUFFLE(values, values, PARTNER, LANES - 1); }

INLINE float sum_of_lanes(Floats values) {
#define STEP(distance) values += SHUFFLE(values, values, PARTNER, distance);
    EACH_DISTANCE(STEP)
#undef STEP
    return values[0];
}

INLINE float largest_lane(Floats values) {
#define STEP(distance) values = maximum(values, SHUFFLE(values, values, PARTNER, distance));
    EACH_DISTANCE(STEP)
#undef STEP
    return values[0];
}

INLINE void transpose(Words square[LANES]) {
#define STEP(distance)                                                       \
    UNROLLED_FOR (int row = 0; row < LANES; row++) {                         \
        if (row & distance) continue;                                        \
        Words upper = square[row], lower = square[row | distance];           \
        square[row] = SHUFFLE(upper, lower, LOW_HALF, distance);             \
        square[row | distance] = SHUFFLE(upper, lower, HIGH_HALF, distance); \
    }
    EACH_DISTANCE(STEP)
#undef STEP
}

/* The Walsh-Hadamard transform of one vector's lanes, unscaled. */
INLINE Floats mix_lanes(Floats values) {
#define SIGN(lane, distance) ((lane) & (distance) ? -1.0f : 1.0f)
#define STEP(distance) \
    values = SHUFFLE(values, values, PARTNER, distance) + values * (Floats){EACH_LANE(SIGN, distance)};
    EACH_DISTANCE(STEP)
#undef STEP
    return values;
}

/* Loading and storing */

INLINE Words widen(Halves halves) {
#if LANES == 16
    return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif LANES == 8
    return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return (Words)vmovl_u16((uint16x4_t)halves);
#endif
}

INLINE Halves round_to_bf16(Floats values) {
#if defined(__AVX512BF16__)
    return (Halves)_mm512_cvtneps_pbh((__m512)values);
#else
    Words bits = (Words)values, nearest_even = bits + 0x7fffu + (bits >> 16 & 1);
    return __builtin_convertvector((Words)where(values == values, (Floats)nearest_even, splat(NAN)) >> 16, Halves);
#endif
}

INLINE Words round_both_to_bf16(Floats first, Floats second) {
#if defined(__AVX512BF16__)
    return (Words)_mm512_cvtne2ps_pbh((__m512)second, (__m512)first);
#else
    union {
        Halves halves[2];
        Words words;
    } both = {{round_to_bf16(first), round_to_bf16(second)}};
    return both.words;
#endif
}

/* Up to LANES numbers, and zeros after the last of `count`. */
INLINE Floats load(const void *source, Type type, long count) {
    Floats padded = ZEROS;
    if (__builtin_expect(count < LANES, 0)) {
        if (count <= 0) return padded;
#if LANES == 16
        if (type == FP32) return (Floats)_mm512_maskz_loadu_ps((1 << count) - 1, source);
        return (Floats)(widen((Halves)_mm256_maskz_loadu_epi16((1 << count) - 1, source)) << 16);
#else
        source = memcpy(&padded, source, count * size_of(type));
#endif
    }
    return type == FP32 ? *(const Floats *)source : (Floats)(widen(*(const Halves *)source) << 16);
}

INLINE void store(void *target, Type type, long count, Floats values) {
    if (__builtin_expect(count >= LANES, 1)) {
        if (type == FP32) *(Floats *)target = values;
        else *(Halves *)target = round_to_bf16(values);
        return;
    }
#if LANES == 16
    if (type == FP32) _mm512_mask_storeu_ps(target, (1 << count) - 1, (__m512)values);
    else _mm256_mask_storeu_epi16(target, (1 << count) - 1, (__m256i)round_to_bf16(values));
#else
    Floats spare = values;
    if (type == BF16) *(Halves *)&spare = round_to_bf16(values);
    memcpy(target, &spare, count * size_of(type));
#endif
}

/* Arithmetic */

/* Each lane of `sums` gains the dot product of what the two words hold: one number, two or four. Integers' sums are
   int32. These are in assembly because GCC copies an intrinsic's accumulator to another register at every step. */
INLINE Floats dot(Type type, Floats sums, Words left, Words right) {
    if (type == FP32) return sums + (Floats)left * (Floats)right;
    if (type == BF16) {
#if defined(__AVX512BF16__)
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#elif HAS_BF16
        __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(left), "w"(right));
#endif
        return sums;
    }
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#elif defined(__ARM_FEATURE_DOTPROD)
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(left), "w"(right));
#elif defined(__aarch64__)
    int16x8_t first = (int16x8_t)left, second = (int16x8_t)right;
    int32x4_t pairs = vpaddq_s32(vmull_s16(vget_low_s16(first), vget_low_s16(second)), vmull_high_s16(first, second));
    sums = (Floats)((Ints)sums + (Ints)pairs);
#else
    Words pairs;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(left), "v"(right));
#endif
    return sums;
}

/* Adding this to a small number leaves its nearest integer in the lowest bits. */
#define ROUNDER 12582912.0f

/* e to these powers, of up to 87, within 3e-7. Below -60 it is 0, since denormal numbers would slow later products.
   It is 2 to a whole power, which is put into the exponent's bits, times a minimax polynomial of the rest. */
INLINE Floats exponential(Floats powers) {
    const float log2_e = 1.44269504f, biased = ROUNDER + 127;
    Floats whole = powers * log2_e + biased, rest = powers * log2_e - (whole - biased);
    Floats series = ((0.00132647271f * rest + 0.00967151286f) * rest + 0.0555073375f) * rest + 0.240222421f;
    series = (series * rest + 0.693146978f) * rest + 1.0f;
    return where(powers < -60.0f, ZEROS, series * (Floats)((Words)whole << 23));
}
