/* Whether this CPU and its operating system can run what the kernels were built for. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined(GP_BUILT_FOR_AVX512) || defined(GP_BUILT_FOR_AVX2)
#include <cpuid.h>

static bool gp_has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

static bool gp_cpu_is_capable(void) {
  uint32_t wanted = bit_AVX2, saved_registers = 0x06; /* XMM and YMM */
#ifdef GP_BUILT_FOR_AVX512
  wanted |= bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
  saved_registers |= 0xe0; /* masks and ZMM */
#endif
  uint32_t a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !gp_has_all(c, bit_OSXSAVE | bit_FMA)) return false;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !gp_has_all(b, wanted)) return false;
  __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return gp_has_all(a, saved_registers);
}

#else
static bool gp_cpu_is_capable(void) { return true; }
#endif
