/* What the host passes to a kernel, and how it cuts the work. Both sides include this.
 *
 * A launch runs one sweep, whose axes are numbered from the last. So axis 0 runs along a row. */
#pragma once

enum {
  GP_WIDEST_ACCESS = 16,  /* in bytes */
  GP_BLOCK_THREADS = 128, /* unless a row needs more */
  GP_MAX_THREADS = 512,   /* in a block */
  GP_WARP = 32,
  GP_SMALL_RANK = 4, /* nearly every sweep collapses to this many axes */
  GP_WIDE_RANK = 12,
  /* A thread takes this many vectors, or single elements, so that several loads are in flight. */
  GP_MAP_VECTORS = 1,
  GP_ROW_VECTORS = 2,
  GP_ROW_SCALARS = 8,
};

/* Many operands keep enough loads in flight by themselves, and leave few registers. */
#define GP_MAP_SCALARS(operands) ((operands) <= 32 ? 4 : 1)

/* A GPU has no integer division, so an axis carries the multiplier and the shift that stand for it.
 * `count` is of the elements, or of the rows if the kernel reduces them. Strides are in bytes. */
#define GP_ARGUMENTS(width, index, most_axes)                              \
  typedef struct {                                                         \
    index size, multiplier, shift;                                         \
  } gp_##width##_axis;                                                     \
  typedef struct {                                                         \
    index count, rank;                                                     \
    gp_##width##_axis axes[most_axes];                                     \
  } gp_##width##_space;                                                    \
  typedef struct {                                                         \
    char *data; /* NULL for an operand that takes no part in this sweep */ \
    index strides[most_axes];                                              \
  } gp_##width##_operand;

GP_ARGUMENTS(small, unsigned, GP_SMALL_RANK)
GP_ARGUMENTS(wide, unsigned long long, GP_WIDE_RANK)
