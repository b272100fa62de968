/* Conversions between float32 and the bits of a float16, which lie in the low half of a lane. */
#pragma once

#include "simd/vector.h"

GP_INLINE gp_f32 gp_from_f16(gp_i32 bits) {
  const gp_i32 size = bits & 0x7fff, shifted = size << 13;
  /* A subnormal is counted in units of 2^-24, so that no slow subnormal float32 arises. */
  const gp_f32 tiny = __builtin_convertvector(size, gp_f32) * 0x1p-24f;
  const gp_i32 normal = (shifted + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
  return gp_flip_sign(gp_select_f32(size < 0x400, tiny, (gp_f32)normal), bits << 16);
}

/* Rounds to the nearest, and a tie to the even one. */
GP_INLINE gp_i32 gp_to_f16(gp_f32 x) {
  const gp_f32 size = gp_at_most(gp_abs_f32(x), 0x1p16f);
  const gp_i32 bits = (gp_i32)size;
  const gp_i32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  /* The last place of 0.5 is that of a subnormal, so this sum does the rounding. */
  const gp_i32 tiny = (gp_i32)(size + 0.5f) - (gp_i32)gp_splat(0.5f);
  const gp_bool is_tiny = size < 0x1p-14f, is_nan = x != x;
  const gp_i32 finite = (is_tiny & tiny) | (~is_tiny & normal);
  return (is_nan & 0x7e00) | (~is_nan & finite) | ((gp_i32)x >> 16 & 0x8000);
}
