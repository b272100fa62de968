/* What CUDA C++ takes for granted, so that a compiler for the host accepts a kernel's source. */
#pragma once

#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS /* <cmath> takes longer to parse than all the rest. */
#include <math.h>
#include <string.h>

#include "entry.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static /* One block runs at a time. */

#include "intrinsics.h"

template <int Bytes>
static gp_words<Bytes> gp_read_if(bool is_wanted, const char *address) {
  gp_words<Bytes> read = {};
  if (is_wanted && (size_t)address % Bytes) __builtin_trap();
  if (is_wanted) memcpy(&read, address, Bytes);
  return read;
}

static inline float __uint_as_float(unsigned bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static inline unsigned __float_as_uint(float x) {
  unsigned bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

static inline float gp_from_f16(unsigned short bits) {
  _Float16 x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static inline unsigned short gp_to_f16(float wide) {
  const _Float16 x = (_Float16)wide;
  unsigned short bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

#define __expf(x) expf(x)
#define __fdividef(a, b) ((a) / (b))
#define __syncthreads() host_barrier()
#define __shfl_xor_sync(lanes, x, mask) host_shuffle_xor(lanes, x, mask)

template <class Space, class Operands>
static void host_call(void (*function)(Space, Operands), void **arguments) {
  function(*(Space *)arguments[0], *(Operands *)arguments[1]);
}

template <class Space, class Operands>
constexpr bool host_is_wide(void (*)(Space, Operands)) {
  return sizeof(Space::count) == 8;
}

/* The driver finds an entry point through this description of it. */
#define HOST_ENTRY(kernel, variant, reduces)                              \
  extern "C" const host_entry kernel##_##variant##_entry = {              \
      [](void **arguments) { host_call(kernel##_##variant, arguments); }, \
      host_is_wide(kernel##_##variant), reduces, kernel::operands};
