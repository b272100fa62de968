/* A dot product adds, to each lane, the products of its four unsigned and four signed bytes. Every
 * form of it is exact. */
#pragma once

#include "kernel.h"
#include "simd/vector.h"

typedef enum {
  GP_DOT_WIDENED, /* goes through 16-bit factors */
  GP_DOT_PAIRS,   /* is faster, but only for bytes of which two products add up within 16 bits */
  GP_DOT_NATIVE,  /* is an instruction of its own, in VNNI or in NEON's dot product extension */
} gp_dot_form;

enum { GP_ONES = 0x01010101 }; /* a dot product with it is the sum of the bytes */

#if defined(GP_X86)
enum { GP_MAY_HAVE_DOT = GP_LANES == 16, GP_HAS_PAIRS = 1 };
#elif defined(__aarch64__) && GP_LANES == 4
#define GP_NEON
enum { GP_MAY_HAVE_DOT = 1, GP_HAS_PAIRS = 0 };
#else
enum { GP_MAY_HAVE_DOT = 0, GP_HAS_PAIRS = 0 };
#endif

static gp_dot_form gp_best_dot(const gp_state *state, bool pairs_fit) {
  if (GP_MAY_HAVE_DOT && state->has_dot_product) return GP_DOT_NATIVE;
  return GP_HAS_PAIRS && pairs_fit ? GP_DOT_PAIRS : GP_DOT_WIDENED;
}

/* Runs a statement in which `form` is a constant. */
#define GP_WITH_DOT_FORM(chosen, ...)                      \
  do {                                                     \
    if (GP_MAY_HAVE_DOT && (chosen) == GP_DOT_NATIVE) {    \
      const gp_dot_form form = GP_DOT_NATIVE;              \
      __VA_ARGS__;                                         \
    } else if (GP_HAS_PAIRS && (chosen) == GP_DOT_PAIRS) { \
      const gp_dot_form form = GP_DOT_PAIRS;               \
      __VA_ARGS__;                                         \
    } else {                                               \
      const gp_dot_form form = GP_DOT_WIDENED;             \
      __VA_ARGS__;                                         \
    }                                                      \
  } while (0)

typedef int16_t gp_shorts __attribute__((vector_size(sizeof(gp_i32))));
typedef uint16_t gp_unsigned_shorts __attribute__((vector_size(sizeof(gp_i32))));

GP_INLINE gp_i32 gp_read_words(const void *address) {
  gp_i32 x;
  memcpy(&x, address, sizeof x);
  return x;
}

GP_INLINE void gp_write_words(void *address, gp_i32 x) { memcpy(address, &x, sizeof x); }

GP_INLINE gp_i32 gp_splat_word(const void *address) {
  int32_t word;
  memcpy(&word, address, sizeof word);
  return (gp_i32){0} + word;
}

#if defined(GP_X86)
#if GP_LANES == 16
#define GP_X86_INTEGER(operation, a, b) (gp_i32) _mm512_##operation((__m512i)(a), (__m512i)(b))
#else
#define GP_X86_INTEGER(operation, a, b) (gp_i32) _mm256_##operation((__m256i)(a), (__m256i)(b))
#endif

/* Left to itself, gcc moves the sums of a tile that fills the registers to the stack. */
#define GP_MULTIPLY_AND_ADD(multiply, add, sum, a, b)             \
  do {                                                            \
    gp_i32 product;                                               \
    __asm__ volatile(multiply " %3, %2, %1\n\t" add " %1, %0, %0" \
                     : "+v"(sum), "=v"(product)                   \
                     : "v"(a), "v"(b));                           \
  } while (0)

GP_INLINE gp_i32 gp_dot(gp_i32 sum, gp_i32 unsigned_bytes, gp_i32 signed_bytes, gp_dot_form form) {
  if (GP_LANES == 16 && form == GP_DOT_NATIVE) {
    /* As an intrinsic, it would need the whole unit compiled for CPUs that have it. */
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
  }
  if (form == GP_DOT_PAIRS) {
    const gp_i32 pairs = GP_X86_INTEGER(maddubs_epi16, unsigned_bytes, signed_bytes);
    sum += GP_X86_INTEGER(madd_epi16, pairs, (gp_shorts){0} + 1);
  } else {
    const gp_unsigned_shorts u = (gp_unsigned_shorts)unsigned_bytes;
    const gp_shorts s = (gp_shorts)signed_bytes;
    sum += GP_X86_INTEGER(madd_epi16, u & 0xff, s << 8 >> 8) +
           GP_X86_INTEGER(madd_epi16, u >> 8, s >> 8);
  }
  __asm__("" : "+v"(sum)); /* or gcc puts off the sums, and spills their terms */
  return sum;
}
#elif defined(GP_NEON)
GP_INLINE gp_i32 gp_signed_dot(gp_i32 sum, gp_i32 a, gp_i32 b, gp_dot_form form) {
  if (form == GP_DOT_NATIVE) {
    __asm__(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
  const int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)));
  return sum + (gp_i32)vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(x, y)));
}

/* NEON multiplies only bytes of one kind, so u * s is taken as (u - 128) * s - (-128) * s. */
GP_INLINE gp_i32 gp_dot(gp_i32 sum, gp_i32 unsigned_bytes, gp_i32 signed_bytes, gp_dot_form form) {
  const gp_i32 lowest = (gp_i32)vdupq_n_s8(-128);
  sum -= gp_signed_dot((gp_i32){0}, lowest, signed_bytes, form);
  return gp_signed_dot(sum, unsigned_bytes ^ lowest, signed_bytes, form);
}
#else
GP_INLINE gp_i32 gp_dot(gp_i32 sum, gp_i32 unsigned_bytes, gp_i32 signed_bytes, gp_dot_form form) {
  GP_UNROLLED(n, 4) sum += (unsigned_bytes >> 8 * n & 0xff) * (signed_bytes << (24 - 8 * n) >> 24);
  return sum;
}
#endif

/* Adds, to each lane, the products of its two signed halves. */
GP_INLINE gp_i32 gp_dot_of_shorts(gp_i32 sum, gp_i32 a, gp_i32 b, gp_dot_form form) {
#if defined(GP_X86)
  if (GP_LANES == 16 && form == GP_DOT_NATIVE) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  GP_MULTIPLY_AND_ADD("vpmaddwd", "vpaddd", sum, a, b);
  return sum;
#else
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}
