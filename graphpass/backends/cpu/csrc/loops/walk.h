/* What the ways of walking a sweep share. */
#pragma once

#include "loops/sweep.h"
#include "simd/vector.h"

enum {
  GP_VECTOR_BYTES = GP_LANES * GP_MAX_ITEM_BYTES,
  GP_STAGE_VECTORS = 256, /* all operands share this many for staging */
};

static void gp_next_row(int64_t *index, const gp_shape *shape) {
  index[0] = 0;
  for (int axis = 1; axis < shape->rank; axis++) {
    index[axis]++;
    if (index[axis] != shape->dims[axis]) return;
    index[axis] = 0;
  }
}

static bool gp_is_contiguous(const gp_operand *operand, const gp_shape *shape) {
  int64_t stride = operand->item_bytes;
  for (int axis = 0; axis < shape->rank; axis++) {
    if (operand->strides[axis] != stride) return false;
    stride *= shape->dims[axis];
  }
  return true;
}

static bool gp_is_store(const gp_sweep *sweep, int k) {
  const gp_kernel *kernel = sweep->kernel;
  return k >= kernel->loads.count && k < kernel->loads.count + kernel->stores.count;
}

static void gp_run_row(const gp_sweep *sweep, const gp_stream *streams, int64_t count) {
  if (!sweep->hoisted) sweep->kernel->row(streams, count);
  else sweep->kernel->row_in_mode(streams, count, (gp_row_mode){.hoisted = sweep->hoisted});
}
