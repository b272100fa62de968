/* The features of this CPU that its operating system lets a program use. They have the names of
 * `Feature` in graphpass/backends/cpu/isa.py. */
#pragma once

#include <stdbool.h>

enum { GP_AVX2 = 1, GP_AVX512 = 2, GP_VNNI = 4, GP_NEON = 8, GP_DOTPROD = 16 };
enum { GP_BYTE_DOT = GP_VNNI | GP_DOTPROD }; /* With these, simd/dot.h takes its native form. */

static inline bool gp_has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

#if defined(__x86_64__)
#include <cpuid.h>

static inline unsigned gp_cpu_features(void) {
  enum { GP_SAVES_YMM = 0x06, GP_SAVES_ZMM = 0xe6 };
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !gp_has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  if (!gp_has_all(b, bit_AVX2) || !gp_has_all(saved, GP_SAVES_YMM)) return 0;
  const unsigned avx512 = bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
  if (!gp_has_all(b, avx512) || !gp_has_all(saved, GP_SAVES_ZMM)) return GP_AVX2;
  return GP_AVX2 | GP_AVX512 | (c & bit_AVX512VNNI ? GP_VNNI : 0);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static inline unsigned gp_cpu_features(void) {
  enum { GP_ASIMDDP = 1 << 20 }; /* older headers lack its name */
  return GP_NEON | (getauxval(AT_HWCAP) & GP_ASIMDDP ? GP_DOTPROD : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
static inline unsigned gp_cpu_features(void) { return GP_NEON | GP_DOTPROD; }
#elif defined(__aarch64__)
static inline unsigned gp_cpu_features(void) { return GP_NEON; }
#else
static inline unsigned gp_cpu_features(void) { return 0; }
#endif
