/* The dot products in plain C, for simd/dot.h. They say what every other form has to give. */
#pragma once

enum { GP_MAY_HAVE_DOT = 0, GP_HAS_PAIRS = 0 };

/* Adds, to each lane, the products of its four unsigned and four signed bytes. */
GP_INLINE gp_i32 gp_dot(gp_i32 sum, gp_i32 unsigned_bytes, gp_i32 signed_bytes, gp_dot_form form) {
  GP_UNROLLED(n, 4) sum += (unsigned_bytes >> 8 * n & 0xff) * (signed_bytes << (24 - 8 * n) >> 24);
  return sum;
}

/* Adds, to each lane, the products of its two signed halves. */
GP_INLINE gp_i32 gp_dot_of_shorts(gp_i32 sum, gp_i32 a, gp_i32 b, gp_dot_form form) {
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
