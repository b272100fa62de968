/* The instructions that CUDA C++ has no spelling for, without the toolkit's headers. */
#pragma once

#define GP_DEVICE __device__ __forceinline__
#define GP_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

/* These are the registers that a read fills, from their lowest byte on. */
template <int Bytes>
struct gp_words {
  unsigned of[(Bytes + 3) / 4];
};

/* Any other compiler has to be given these three. */
#if defined(__CUDACC__)
GP_DEVICE float gp_from_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

GP_DEVICE unsigned short gp_to_f16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

/* Gives zeros unless the read `is_wanted`. Around a branch, each read would wait for the one before
 * it. The read-only cache is safe, because no store of a launch overlaps a load. */
template <int Bytes>
GP_DEVICE gp_words<Bytes> gp_read_if(bool is_wanted, const char *address) {
  unsigned words[4] = {};
#define GP_READ(what)                                                          \
  asm("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc" what ", [%4]; }" \
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])         \
      : "l"(address), "r"((unsigned)is_wanted))
  if constexpr (Bytes == 1) GP_READ(".u8 %0");
  if constexpr (Bytes == 2) GP_READ(".u16 %0");
  if constexpr (Bytes == 4) GP_READ(".u32 %0");
  if constexpr (Bytes == 8) GP_READ(".v2.u32 {%0, %1}");
  if constexpr (Bytes == 16) GP_READ(".v4.u32 {%0, %1, %2, %3}");
  gp_words<Bytes> read;
  memcpy(&read, words, sizeof read);
  return read;
}
#endif
