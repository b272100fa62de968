/* Independent multiply-adds, enough to keep every unit of one core busy. */
#include "simd/vector.h"

enum { SUMS = 12 };

double multiply_adds(long turns, float factor) {
  gp_f32 sums[SUMS], a = gp_splat(factor);
  GP_UNROLLED(i, SUMS) sums[i] = gp_splat(i);
  for (long turn = 0; turn < turns; turn++)
    GP_UNROLLED(i, SUMS) sums[i] = gp_accumulate(sums[i], a, a);
  GP_UNROLLED(i, SUMS) a += sums[i];
  return isnan(a[0]) ? 0 : (double)turns * SUMS * GP_LANES;
}
