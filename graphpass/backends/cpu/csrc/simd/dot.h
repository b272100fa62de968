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

typedef int16_t gp_shorts __attribute__((vector_size(sizeof(gp_i32))));
typedef uint16_t gp_unsigned_shorts __attribute__((vector_size(sizeof(gp_i32))));

/* Each header says whether a CPU may have the native form, and whether pairs are the faster. */
#if defined(GP_X86)
#include "isa/x86.h"
#elif defined(__aarch64__) && GP_LANES == 4
#include "isa/neon.h"
#else
#include "isa/generic.h"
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
