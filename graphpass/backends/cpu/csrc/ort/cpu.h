/* These functions tell what this CPU and its operating system can run, and on how many cores. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static inline long gp_core_count(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }
#else
#include <unistd.h>

static inline long gp_core_count(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#endif

static inline bool gp_cpu_has_baseline(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>

static inline bool gp_has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

static inline bool gp_cpu_has(uint32_t features, uint32_t saved_registers) {
  uint32_t a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !gp_has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C))
    return false;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !gp_has_all(b, features)) return false;
  __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return gp_has_all(a, saved_registers);
}

static inline bool gp_cpu_has_avx2(void) { return gp_cpu_has(bit_AVX2, 0x06); }

static inline bool gp_cpu_has_avx512(void) {
  return gp_cpu_has(bit_AVX2 | bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ, 0xe6);
}

static inline bool gp_cpu_has_dot_product(void) {
  uint32_t a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && gp_has_all(c, bit_AVX512VNNI);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static inline bool gp_cpu_has_dot_product(void) {
  enum { GP_ASIMDDP = 1 << 20 }; /* older headers lack its name */
  return getauxval(AT_HWCAP) & GP_ASIMDDP;
}
#elif defined(__aarch64__) && defined(__APPLE__)
static inline bool gp_cpu_has_dot_product(void) { return true; }
#else
static inline bool gp_cpu_has_dot_product(void) { return false; }
#endif
