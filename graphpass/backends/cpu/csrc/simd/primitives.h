/* Generated code calls these, as gp_<primitive>_<arithmetic type of the last operand>. Loads and
 * stores go by the element type instead. */
#pragma once

#include <string.h>

#include "kernel.h"
#include "simd/convert.h"
#include "simd/transcendental.h"

/* The vector at `i` comes after `done` elements. The last one overlaps the one before it, which is
 * safe because no store overlaps a load. */
#define GP_FOR_EACH_VECTOR(i, done, count)                                 \
  for (int64_t done = 0, last = (count) - GP_LANES, i = 0; done < (count); \
       done += GP_LANES, i = done < last ? done : last)

/* A reduction keeps several partial results, so that one step need not wait for the last. */
enum { GP_CHAINS = 4 };

typedef struct {
  gp_f32 of[GP_CHAINS];
} gp_chains;

GP_INLINE int64_t gp_last_vector(int64_t count) { return count > GP_LANES ? count - GP_LANES : 0; }

/* Runs a block for each vector `i` of a row of `count` elements, with `chains` chains in turn. The
 * block sees its `chain`, whether the vector `is_last` and may overlap the one before it, and the
 * `lanes` that are in the row and that no earlier vector had. */
#define GP_ALONG_ROW(chains, ...)                                            \
  do {                                                                       \
    int64_t done = 0;                                                        \
    for (; done + (chains) * GP_LANES <= count; done += (chains) * GP_LANES) \
      GP_UNROLLED(chain, chains) {                                           \
        const int64_t i = done + chain * GP_LANES;                           \
        const bool is_last = false;                                          \
        const gp_bool lanes = ~(gp_bool){0};                                 \
        __VA_ARGS__                                                          \
      }                                                                      \
    for (; done < count; done += GP_LANES) {                                 \
      const bool is_last = (chains) == 1 || done + GP_LANES > count;         \
      const int64_t i = is_last ? gp_last_vector(count) : done, chain = 0;   \
      const gp_bool lanes = gp_lanes_between(done - i, count - i);           \
      __VA_ARGS__                                                            \
    }                                                                        \
  } while (0)

/* Returns the stream of a hoistable value, which has no data unless the value was hoisted. */
GP_INLINE gp_stream gp_hoisted_stream(const gp_stream *streams, gp_row_mode mode, int index) {
  return mode.hoisted >> index & 1 ? streams[index] : (gp_stream){0};
}

#define GP_CONVERT(x, type) __builtin_convertvector(x, gp_##type)
#define GP_UNARY(name, type, result, expression) \
  GP_INLINE gp_##result gp_##name##_##type(gp_##type x) { return expression; }
#define GP_BINARY(name, type, result, expression) \
  GP_INLINE gp_##result gp_##name##_##type(gp_##type a, gp_##type b) { return expression; }

/* Each element type has an item in memory, gp_stored_<type>, and a load and a store that convert
 * between that and its arithmetic type. These convert nothing. */
#define GP_MEMORY(type, item)                                                      \
  typedef item gp_stored_##type;                                                   \
  _Static_assert(sizeof(item) <= GP_MAX_ITEM_BYTES, "a sweep could not stage it"); \
  GP_INLINE gp_##type gp_load_##type(gp_stream stream, int64_t i) {                \
    gp_##type x;                                                                   \
    memcpy(&x, (const item *)stream.data + (i & stream.mask), sizeof x);           \
    return x;                                                                      \
  }                                                                                \
  GP_INLINE void gp_store_##type(gp_stream stream, int64_t i, gp_##type x) {       \
    memcpy((item *)stream.data + (i & stream.mask), &x, sizeof x);                 \
  }

typedef GP_VECTOR(uint8_t) gp_raw8;
typedef GP_VECTOR(uint16_t) gp_raw16;

GP_MEMORY(f32, float)
GP_MEMORY(i32, int32_t)
GP_MEMORY(i64, int64_t)
GP_MEMORY(raw8, uint8_t)
GP_MEMORY(raw16, uint16_t)

#define GP_ITEM(item, stream, i) ((const item *)(stream).data + ((i) & (stream).mask))

typedef uint16_t gp_stored_f16, gp_stored_bf16;

GP_INLINE gp_f32 gp_load_f16(gp_stream s, int64_t i) {
  return gp_read_f16(GP_ITEM(uint16_t, s, i));
}
GP_INLINE gp_f32 gp_load_bf16(gp_stream s, int64_t i) {
  return gp_read_bf16(GP_ITEM(uint16_t, s, i));
}

/* Kernels only move this type, so there is nothing to round. */
GP_INLINE void gp_store_bf16(gp_stream stream, int64_t i, gp_f32 x) {
  gp_store_raw16(stream, i, GP_CONVERT((gp_i32)x >> 16, raw16));
}

GP_INLINE void gp_store_f16(gp_stream stream, int64_t i, gp_f32 x) {
  gp_store_raw16(stream, i, GP_CONVERT(gp_to_f16(x), raw16));
}

typedef uint8_t gp_stored_u8, gp_stored_i8;

GP_INLINE gp_i32 gp_load_u8(gp_stream s, int64_t i) { return gp_read_u8(GP_ITEM(uint8_t, s, i)); }
GP_INLINE gp_i32 gp_load_i8(gp_stream s, int64_t i) { return (gp_load_u8(s, i) ^ 128) - 128; }

GP_INLINE void gp_store_u8(gp_stream stream, int64_t i, gp_i32 x) {
  gp_store_raw8(stream, i, GP_CONVERT(x, raw8));
}

GP_INLINE void gp_store_i8(gp_stream stream, int64_t i, gp_i32 x) { gp_store_u8(stream, i, x); }

typedef uint16_t gp_stored_i16;

GP_INLINE gp_i32 gp_load_i16(gp_stream s, int64_t i) {
  return gp_read_u16(GP_ITEM(uint16_t, s, i)) << 16 >> 16;
}

GP_INLINE void gp_store_i16(gp_stream stream, int64_t i, gp_i32 x) {
  gp_store_raw16(stream, i, GP_CONVERT(x, raw16));
}

typedef uint8_t gp_stored_bool;

GP_INLINE gp_bool gp_load_bool(gp_stream stream, int64_t i) { return gp_load_u8(stream, i) != 0; }

GP_INLINE void gp_store_bool(gp_stream stream, int64_t i, gp_bool x) {
  gp_store_u8(stream, i, x & 1);
}

GP_INLINE gp_i32 gp_bits_i32(uint32_t bits) { return (gp_i32){0} + (int32_t)bits; }
GP_INLINE gp_i64 gp_bits_i64(uint64_t bits) { return (gp_i64){0} + (int64_t)bits; }
GP_INLINE gp_f32 gp_bits_f32(uint32_t bits) { return (gp_f32)gp_bits_i32(bits); }
GP_INLINE gp_bool gp_bits_bool(uint32_t bits) { return gp_bits_i32(bits) != 0; }

#define GP_SELECT(type)                                                          \
  GP_INLINE gp_##type gp_select_##type(gp_bool test, gp_##type a, gp_##type b) { \
    const gp_##type mask = __builtin_convertvector(test, gp_##type);             \
    return (mask & a) | (~mask & b);                                             \
  }

GP_SELECT(i32)
GP_SELECT(i64)
GP_SELECT(bool)

/* A NaN on either side of min or max is the result. */
#define GP_ARITHMETIC(type)                                                                    \
  GP_BINARY(add, type, type, a + b)                                                            \
  GP_BINARY(sub, type, type, a - b)                                                            \
  GP_BINARY(mul, type, type, (a * b))                                                          \
  GP_BINARY(lt, type, bool, GP_CONVERT(a < b, bool))                                           \
  GP_BINARY(le, type, bool, GP_CONVERT(a <= b, bool))                                          \
  GP_BINARY(eq, type, bool, GP_CONVERT(a == b, bool))                                          \
  GP_BINARY(min, type, type, gp_select_##type(gp_lt_##type(a, b) | ~gp_eq_##type(a, a), a, b)) \
  GP_BINARY(max, type, type, gp_select_##type(gp_lt_##type(b, a) | ~gp_eq_##type(a, a), a, b)) \
  GP_UNARY(neg, type, type, -x)                                                                \
  GP_UNARY(to_bool, type, bool, GP_CONVERT(x != 0, bool))

GP_ARITHMETIC(f32)
GP_ARITHMETIC(i32)
GP_ARITHMETIC(i64)

GP_BINARY(div, f32, f32, a / b)
GP_UNARY(round_to_f16, f32, f32, gp_from_f16(gp_to_f16(x)))
GP_UNARY(abs, i32, i32, gp_max_i32(x, -x))
GP_UNARY(abs, i64, i64, gp_max_i64(x, -x))

GP_BINARY(and, bool, bool, (a & b))
GP_BINARY(or, bool, bool, a | b)
GP_BINARY(xor, bool, bool, a ^ b)
GP_BINARY(eq, bool, bool, a == b)
GP_UNARY(not, bool, bool, ~x)

GP_UNARY(to_i32, f32, i32, GP_CONVERT(x, i32))
GP_UNARY(to_i64, f32, i64, GP_CONVERT(x, i64))
GP_UNARY(to_f32, i32, f32, GP_CONVERT(x, f32))
GP_UNARY(to_i64, i32, i64, GP_CONVERT(x, i64))
GP_UNARY(to_f32, i64, f32, GP_CONVERT(x, f32))
GP_UNARY(to_i32, i64, i32, GP_CONVERT(x, i32))
GP_UNARY(to_f32, bool, f32, GP_CONVERT(x & 1, f32))
GP_UNARY(to_i32, bool, i32, x & 1)
GP_UNARY(to_i64, bool, i64, GP_CONVERT(x & 1, i64))

GP_INLINE gp_f32 gp_first_f32(gp_f32 x, gp_row_mode mode) {
  return mode.is_across ? x : gp_splat(x[0]);
}

GP_INLINE gp_f32 gp_row_length(int64_t count, gp_row_mode mode) {
  return gp_splat(mode.is_across ? count / GP_LANES : count);
}

GP_INLINE gp_chains gp_start_chains(float start) {
  gp_chains chains;
  GP_UNROLLED(chain, GP_CHAINS) chains.of[chain] = gp_splat(start);
  return chains;
}

GP_INLINE gp_chains gp_start_sum(void) { return gp_start_chains(0); }
GP_INLINE gp_chains gp_start_max(void) { return gp_start_chains(-INFINITY); }

GP_INLINE void gp_step_sum(gp_f32 *sum, gp_f32 x, gp_bool lanes) {
  *sum += gp_select_f32(lanes, x, gp_splat(0));
}

GP_INLINE void gp_step_max(gp_f32 *max, gp_f32 x, gp_bool lanes) {
  *max = gp_larger_of(gp_select_f32(lanes, x, gp_splat(-INFINITY)), *max);
}

GP_INLINE gp_f32 gp_finish_sum(gp_chains sums, int chains, gp_row_mode mode) {
  GP_UNROLLED(n, chains - 1) sums.of[0] += sums.of[n + 1];
  return mode.is_across ? sums.of[0] : gp_sum_of_lanes(sums.of[0]);
}

GP_INLINE gp_f32 gp_finish_max(gp_chains maxima, int chains, gp_row_mode mode) {
  GP_UNROLLED(n, chains - 1) maxima.of[0] = gp_larger_of(maxima.of[n + 1], maxima.of[0]);
  return mode.is_across ? maxima.of[0] : gp_max_of_lanes(maxima.of[0]);
}
