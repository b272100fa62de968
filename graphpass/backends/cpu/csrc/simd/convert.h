/* Conversions between vectors and the types that have fewer bits than their lanes. */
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

#if defined(GP_X86) && GP_LANES == 16
#define GP_READ_WIDENED(bits, address) (gp_i32) _mm512_cvtepu##bits##_epi32(GP_LOAD_##bits(address))
#define GP_LOAD_8(address) _mm_loadu_si128((const void *)(address))
#define GP_LOAD_16(address) _mm256_loadu_si256((const void *)(address))
#elif defined(GP_X86)
#define GP_READ_WIDENED(bits, address) (gp_i32) _mm256_cvtepu##bits##_epi32(GP_LOAD_##bits(address))
#define GP_LOAD_8(address) _mm_loadl_epi64((const void *)(address))
#define GP_LOAD_16(address) _mm_loadu_si128((const void *)(address))
#else
/* gcc converts a vector of small items one lane at a time, but vectorizes this loop. */
#define GP_READ_WIDENED(bits, address)               \
  ({                                                 \
    gp_i32 wide;                                     \
    GP_EACH_LANE(lane) wide[lane] = (address)[lane]; \
    wide;                                            \
  })
#endif

GP_INLINE gp_i32 gp_read_u8(const uint8_t *address) { return GP_READ_WIDENED(8, address); }
GP_INLINE gp_i32 gp_read_u16(const uint16_t *address) { return GP_READ_WIDENED(16, address); }
GP_INLINE gp_f32 gp_read_bf16(const uint16_t *address) {
  return (gp_f32)(gp_read_u16(address) << 16);
}

GP_INLINE gp_f32 gp_read_f16(const uint16_t *address) {
#if defined(GP_X86)
  return GP_X86(cvtph)(GP_LOAD_16(address));
#elif defined(__aarch64__) && GP_LANES == 4
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(address)));
#else
  return gp_from_f16(gp_read_u16(address));
#endif
}

GP_INLINE void gp_write_low_bytes(void *address, gp_i32 x) {
#if defined(GP_X86) && GP_LANES == 8 /* gcc would take the lanes apart */
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
#else
  const GP_VECTOR(uint8_t) bytes = __builtin_convertvector(x, GP_VECTOR(uint8_t));
#endif
  memcpy(address, &bytes, GP_LANES);
}

/* Each lane has to hold a signed number of 16 bits. */
GP_INLINE void gp_write_shorts(void *address, gp_i32 x) {
#if defined(GP_X86) && GP_LANES == 8
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
#else
  const GP_VECTOR(int16_t) shorts = __builtin_convertvector(x, GP_VECTOR(int16_t));
#endif
  memcpy(address, &shorts, sizeof shorts);
}

#if defined(GP_X86) && GP_LANES == 16
#define GP_PACK(bits, a, b) (gp_i32) _mm512_packs_epi##bits((__m512i)(a), (__m512i)(b))
#elif defined(GP_X86)
#define GP_PACK(bits, a, b) (gp_i32) _mm256_packs_epi##bits((__m256i)(a), (__m256i)(b))
#endif

/* Makes one vector of two, whose lanes hold signed shorts. x86 packs each four lanes apart. */
GP_INLINE gp_i32 gp_pack_shorts(const gp_i32 x[2]) {
#if defined(GP_X86)
  const gp_i32 lane = GP_LANE_NUMBERS, within = lane % (GP_LANES / 2);
  const gp_f32 packed = (gp_f32)GP_PACK(32, x[0], x[1]);
  return (gp_i32)gp_pick(packed, packed, within / 2 * 4 + within % 2 + lane / (GP_LANES / 2) * 2);
#else
  gp_i32 packed;
  GP_UNROLLED(n, 2) gp_write_shorts((int16_t *)&packed + n * GP_LANES, x[n]);
  return packed;
#endif
}

/* Does the same with four, whose lanes hold signed bytes. */
GP_INLINE gp_i32 gp_pack_bytes(const gp_i32 x[4]) {
#if defined(GP_X86)
  const gp_i32 lane = GP_LANE_NUMBERS;
  const gp_f32 packed = (gp_f32)GP_PACK(16, GP_PACK(32, x[0], x[1]), GP_PACK(32, x[2], x[3]));
  return (gp_i32)gp_pick(packed, packed, lane % (GP_LANES / 4) * 4 + lane / (GP_LANES / 4));
#else
  gp_i32 packed;
  GP_UNROLLED(n, 4) gp_write_low_bytes((int8_t *)&packed + n * GP_LANES, x[n]);
  return packed;
#endif
}

/* For sizes under 2^22, it rounds to the nearest, and a tie to the even one. */
GP_INLINE gp_i32 gp_nearest_integer(gp_f32 x) {
#if defined(GP_X86) && GP_LANES == 16
  return (gp_i32)_mm512_cvtps_epi32(x);
#elif defined(GP_X86)
  return (gp_i32)_mm256_cvtps_epi32(x);
#else
  return (gp_i32)(x + 0x1.8p23f) - (gp_i32)gp_splat(0x1.8p23f);
#endif
}
