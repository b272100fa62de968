/* Before a block is rounded to bytes, its items are rotated, as those of the other operand are. The
 * product stays the same, but an outlier is shared by many items, and no longer sets the scale.
 *
 * A block is cut into lines of 16 items, and those into groups, each of the largest power of two
 * that is left. The lines of a group get fixed signs, and go through a Hadamard transform. So the
 * lanes of a vector never mix. graphpass/backends/cpu/rounding.py does the same to the weights. */
#pragma once

#include "product/product.h"

/* What is not rotated is read in groups too. */
enum { GP_GROUP_LINES = GP_IS_ROTATED ? GP_BLOCK / GP_ROTATED_LINE : 4 };

/* Returns the lines in the group that starts at item `first` of a block. */
static int gp_group_at(int64_t first, int64_t items) {
  const int lines = gp_larger(gp_smaller((items - first) / GP_ROTATED_LINE, GP_GROUP_LINES), 1);
  return 1 << (31 - __builtin_clz(lines));
}

/* With these signs, what all lines have in common is spread evenly too. */
GP_INLINE float gp_sign_of_line(int line) {
  return __builtin_parity(line & line >> 1 & 5) ? -1 : 1;
}

/* Each line is one vector here. `lines` is a constant wherever this is inlined. */
GP_INLINE void gp_rotate(gp_f32 *x, int lines) {
  if (lines == 1) return;
  GP_UNROLLED(i, lines) x[i] *= gp_sign_of_line(i) / sqrtf(lines);
  GP_UNROLLED(bit, __builtin_ctz(lines))
    GP_UNROLLED(i, lines) {
      if (i >> bit & 1) continue;
      const gp_f32 other = x[i | 1 << bit];
      x[i | 1 << bit] = x[i] - other;
      x[i] += other;
    }
}

/* Runs a statement in which `lines` is a constant. */
#define GP_WITH_GROUP(group, ...)                         \
  GP_UNROLLED(power, __builtin_ctz(GP_GROUP_LINES) + 1) { \
    const int lines = 1 << power;                         \
    if (lines == (group)) __VA_ARGS__;                    \
  }

/* Adds what a rotation makes of one item to the others, without its factor of 1 / sqrt(lines). */
static void gp_add_rotated(float *to, int64_t stride, int64_t items, int64_t item, float x) {
  int64_t first = 0;
  int lines = gp_group_at(first, items);
  for (; item >= first + lines * GP_ROTATED_LINE; lines = gp_group_at(first, items))
    first += lines * GP_ROTATED_LINE;
  const int own = (item - first) / GP_ROTATED_LINE;
  for (int line = 0; line < lines; line++) {
    const float sign = gp_sign_of_line(own) * (__builtin_parity(line & own) ? -1 : 1);
    to[(item + (line - own) * GP_ROTATED_LINE) * stride] += sign * x;
  }
}
