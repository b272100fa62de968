/* Running a kernel's row function over every element of one shape. */
#pragma once

#include <string.h>

#include "call.h"
#include "vector.h"

enum {
  GP_VECTOR_BYTES = GP_LANES * GP_MAX_ITEM_BYTES,
  GP_STAGE_VECTORS = 256,  /* the room for staging, shared by all operands */
  GP_TASK_COST = 1 << 17,  /* the work for which waking a thread pays, in loads */
};

typedef struct {
  char *data; /* NULL for an operand that takes no part in this sweep */
  int item_bytes;
  int64_t strides[GP_MAX_RANK];
} gp_operand;

typedef struct {
  const gp_kernel *kernel;
  gp_shape shape;
  gp_operand *operands; /* the loads, then the stores */
  int count;
  int64_t size, unit;
} gp_sweep;

static bool gp_walk_as_one(const gp_sweep *sweep, int inner, int outer) {
  for (int k = 0; k < sweep->count; k++) {
    const int64_t *strides = sweep->operands[k].strides;
    if (strides[outer] != strides[inner] * sweep->shape.dims[inner]) return false;
  }
  return true;
}

/* Drops axes of size 1 and joins those that every operand walks as one, to make rows long.
 * A reducing kernel's rows are exactly its row axes: returns false if they cannot be. */
static bool gp_collapse(gp_sweep *sweep) {
  int64_t *dims = sweep->shape.dims;
  int rank = 0, row_axes = sweep->kernel->row_axes;
  for (int axis = 0; axis < sweep->shape.rank; axis++) {
    bool is_row_of_one = rank == 0 && axis == row_axes - 1;
    if (dims[axis] == 1 && !is_row_of_one) continue;
    bool would_extend_row = row_axes && axis >= row_axes && rank == 1;
    if (rank > 0 && !would_extend_row && gp_walk_as_one(sweep, rank - 1, axis)) {
      dims[rank - 1] *= dims[axis];
      continue;
    }
    if (rank > 0 && axis < row_axes) return false;
    for (int k = 0; k < sweep->count; k++)
      sweep->operands[k].strides[rank] = sweep->operands[k].strides[axis];
    dims[rank++] = dims[axis];
  }
  if (rank == 0) dims[rank++] = 1;
  sweep->shape.rank = rank;
  return true;
}

static void gp_locate(int64_t *index, const gp_shape *shape, int64_t position) {
  for (int axis = 0; axis < shape->rank; axis++) {
    index[axis] = position ? position % shape->dims[axis] : 0;
    position = position ? position / shape->dims[axis] : 0;
  }
}

static void gp_next_row(int64_t *index, const gp_shape *shape) {
  index[0] = 0;
  for (int axis = 1; axis < shape->rank && ++index[axis] == shape->dims[axis]; axis++)
    index[axis] = 0;
}

static char *gp_address(const gp_operand *operand, const int64_t *index, int rank) {
  char *address = operand->data;
  for (int axis = 0; axis < rank; axis++) address += index[axis] * operand->strides[axis];
  return address;
}

static inline void gp_copy(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                           int64_t count, int item_bytes) {
#define GP_COPY_ITEMS(bytes) \
  for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, bytes)
  if (item_bytes == 4) GP_COPY_ITEMS(4);
  else if (item_bytes == 8) GP_COPY_ITEMS(8);
  else GP_COPY_ITEMS(1);
#undef GP_COPY_ITEMS
}

static bool gp_is_contiguous(const gp_operand *operand, const gp_shape *shape) {
  int64_t stride = operand->item_bytes;
  for (int axis = 0; axis < shape->rank; stride *= shape->dims[axis++])
    if (operand->strides[axis] != stride) return false;
  return true;
}

/* Copies `count` elements from `position` on between an operand and a dense buffer. */
static void gp_transfer(const gp_operand *operand, const gp_shape *shape, int64_t position,
                        int64_t count, char *buffer, bool into_buffer) {
  int64_t index[GP_MAX_RANK], stride = operand->strides[0];
  int bytes = operand->item_bytes;
  for (gp_locate(index, shape, position); count > 0; gp_next_row(index, shape)) {
    int64_t run = gp_smaller(count, shape->dims[0] - index[0]);
    char *address = gp_address(operand, index, shape->rank);
    if (into_buffer) gp_copy(buffer, bytes, address, stride, run, bytes);
    else gp_copy(address, stride, buffer, bytes, run, bytes);
    buffer += run * bytes;
    count -= run;
  }
}

/* For any layout: gathers blocks of operands into buffers, and scatters the results. */
static void gp_sweep_staged(const gp_sweep *sweep, int64_t position, int64_t end) {
  const gp_kernel *kernel = sweep->kernel;
  const gp_shape *shape = &sweep->shape;
  int64_t wanted = (end - position + GP_LANES - 1) / GP_LANES;
  int64_t vectors = gp_smaller(wanted, GP_STAGE_VECTORS / sweep->count + 1);
  _Alignas(64) char buffers[sweep->count][vectors * GP_VECTOR_BYTES];
  gp_stream streams[sweep->count];
  for (int64_t count; position < end; position += count) {
    count = gp_smaller(end - position, vectors * GP_LANES);
    bool is_short = count < GP_LANES;
    for (int k = 0; k < sweep->count; k++) {
      const gp_operand *operand = &sweep->operands[k];
      streams[k] = (gp_stream){buffers[k], operand->data ? -1 : 0};
      if (is_short || !operand->data) memset(buffers[k], 0, GP_VECTOR_BYTES);
      if (!operand->data) continue;
      if (!is_short && gp_is_contiguous(operand, shape))
        streams[k].data = operand->data + position * operand->item_bytes;
      else if (k < kernel->loads.count)
        gp_transfer(operand, shape, position, count, buffers[k], true);
    }
    kernel->row(streams, count);
    for (int k = kernel->loads.count; k < sweep->count; k++)
      if (sweep->operands[k].data && streams[k].data == buffers[k])
        gp_transfer(&sweep->operands[k], shape, position, count, buffers[k], false);
  }
}

static void gp_repeat(char *vector, const char *item, int item_bytes) {
  if (item_bytes != sizeof(int32_t)) return gp_copy(vector, item_bytes, item, 0, GP_LANES, item_bytes);
  gp_i32 items = (gp_i32){0} + *(const int32_t *)item;
  memcpy(vector, &items, sizeof items);
}

/* For rows along which each operand is either dense or constant. */
static void gp_sweep_rows(const gp_sweep *sweep, int64_t position, int64_t end) {
  const gp_shape *shape = &sweep->shape;
  const gp_operand *operands = sweep->operands;
  _Alignas(64) char repeated[sweep->count][GP_VECTOR_BYTES];
  gp_stream streams[sweep->count];
  for (int k = 0; k < sweep->count; k++) {
    streams[k] = (gp_stream){repeated[k], operands[k].strides[0] ? -1 : 0};
    if (!operands[k].data) memset(repeated[k], 0, GP_VECTOR_BYTES);
  }
  int64_t index[GP_MAX_RANK];
  gp_locate(index, shape, position);
  for (int64_t count; position < end; position += count, gp_next_row(index, shape)) {
    count = gp_smaller(end - position, shape->dims[0] - index[0]);
    if (count < GP_LANES) {
      gp_sweep_staged(sweep, position, position + count);
      continue;
    }
    for (int k = 0; k < sweep->count; k++) {
      if (!operands[k].data) continue;
      char *address = gp_address(&operands[k], index, shape->rank);
      if (streams[k].mask) streams[k].data = address;
      else gp_repeat(repeated[k], address, operands[k].item_bytes);
    }
    sweep->kernel->row(streams, count);
  }
}

/* Computes the elements from `position` up to `end` of a collapsed sweep. */
static void gp_sweep_range(const gp_sweep *sweep, int64_t position, int64_t end) {
  bool has_rows = sweep->shape.dims[0] >= GP_LANES;
  for (int k = 0; has_rows && k < sweep->count; k++) {
    int64_t stride = sweep->operands[k].strides[0];
    has_rows = stride == 0 || stride == sweep->operands[k].item_bytes;
  }
  (has_rows || sweep->kernel->row_axes ? gp_sweep_rows : gp_sweep_staged)(sweep, position, end);
}

static void gp_sweep_units(void *argument, int64_t first, int64_t end) {
  const gp_sweep *sweep = argument;
  gp_sweep_range(sweep, first * sweep->unit, gp_smaller(end * sweep->unit, sweep->size));
}

static OrtStatus *gp_run_sweep(const gp_call *call, gp_sweep *sweep) {
  sweep->size = gp_size(&sweep->shape);
  if (sweep->size == 0) return NULL;
  if (!gp_collapse(sweep)) return gp_refuse(call, "an operand is broadcast within a reduced row");
  /* Whole cache lines, so that no two threads write to one. */
  sweep->unit = sweep->kernel->row_axes ? sweep->shape.dims[0] : 64;
  int64_t tasks = gp_task_count(call, (double)sweep->size * sweep->kernel->cost / GP_TASK_COST);
  return gp_in_parallel(call, (gp_job){gp_sweep_units, sweep, gp_divide_up(sweep->size, sweep->unit), tasks});
}
