/* The dot products of 64-bit Arm, for simd/dot.h. The native one is the extension DOTPROD. */
#pragma once

enum { GP_MAY_HAVE_DOT = 1, GP_HAS_PAIRS = 0 };

/* An intrinsic would need the whole unit compiled for CPUs that have the extension. This tells only
 * the assembler, which may not take the extension for anything before Armv8.2. */
#if defined(__ARM_FEATURE_DOTPROD)
#define GP_SDOT "sdot"
#else
#define GP_SDOT ".arch armv8.2-a+dotprod\n\tsdot"
#endif

GP_INLINE gp_i32 gp_signed_dot(gp_i32 sum, gp_i32 a, gp_i32 b, gp_dot_form form) {
  if (form == GP_DOT_NATIVE) {
    __asm__(GP_SDOT " %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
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

/* A tile takes each operand apart only once, which leaves two instructions for each sum. */
GP_INLINE gp_i32 gp_dot_of_shorts(gp_i32 sum, gp_i32 a, gp_i32 b, gp_dot_form form) {
  const int32x4_t lower = vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b));
  return vmlal_s16(lower, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}
