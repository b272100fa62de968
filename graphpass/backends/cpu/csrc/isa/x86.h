/* The dot products of AVX2 and AVX-512, for simd/dot.h. The native ones are those of VNNI. */
#pragma once

enum { GP_MAY_HAVE_DOT = GP_LANES == 16, GP_HAS_PAIRS = 1 };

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
  if (GP_MAY_HAVE_DOT && form == GP_DOT_NATIVE) {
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

GP_INLINE gp_i32 gp_dot_of_shorts(gp_i32 sum, gp_i32 a, gp_i32 b, gp_dot_form form) {
  if (GP_MAY_HAVE_DOT && form == GP_DOT_NATIVE) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  GP_MULTIPLY_AND_ADD("vpmaddwd", "vpaddd", sum, a, b);
  return sum;
}
