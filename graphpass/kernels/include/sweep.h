/* Running a kernel's row function over every element of one shape. */
#pragma once

#include <string.h>

#include "view.h"

enum {
  GP_VECTOR_BYTES = GP_MAX_LANES * GP_MAX_ITEM_BYTES,
  GP_STAGE_VECTORS = 256,  /* the room for staging, shared by all operands */
  GP_TASK_COST = 1 << 17,  /* the work for which waking a thread pays, in loads */
  GP_MAX_TASKS = 64,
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
  int64_t size, task_size;
} gp_sweep;

/* Drops axes of size 1 and joins those that every operand walks as one, to make rows long. */
static void gp_collapse(gp_sweep *sweep) {
  int64_t *dims = sweep->shape.dims;
  int rank = 0;
  for (int axis = 0; axis < sweep->shape.rank; axis++) {
    if (dims[axis] == 1) continue;
    bool joins = rank > 0;
    for (int k = 0; joins && k < sweep->count; k++) {
      const int64_t *strides = sweep->operands[k].strides;
      joins = strides[axis] == strides[rank - 1] * dims[rank - 1];
    }
    if (joins) {
      dims[rank - 1] *= dims[axis];
      continue;
    }
    for (int k = 0; k < sweep->count; k++)
      sweep->operands[k].strides[rank] = sweep->operands[k].strides[axis];
    dims[rank++] = dims[axis];
  }
  if (rank == 0) dims[rank++] = 1;
  sweep->shape.rank = rank;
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

static int64_t gp_smaller(int64_t a, int64_t b) { return a < b ? a : b; }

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
  int64_t wanted = (end - position + GP_MAX_LANES - 1) / GP_MAX_LANES;
  int64_t vectors = gp_smaller(wanted, GP_STAGE_VECTORS / sweep->count + 1);
  _Alignas(64) char buffers[sweep->count][vectors * GP_VECTOR_BYTES];
  gp_stream streams[sweep->count];
  for (int64_t count; position < end; position += count) {
    count = gp_smaller(end - position, vectors * GP_MAX_LANES);
    bool is_short = count < kernel->lanes;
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
    kernel->row(streams, is_short ? kernel->lanes : count);
    for (int k = kernel->loads.count; k < sweep->count; k++)
      if (sweep->operands[k].data && streams[k].data == buffers[k])
        gp_transfer(&sweep->operands[k], shape, position, count, buffers[k], false);
  }
}

/* For rows of a vector or more, along which each operand is either dense or constant. */
static void gp_sweep_rows(const gp_sweep *sweep, int64_t position, int64_t end) {
  const gp_shape *shape = &sweep->shape;
  _Alignas(64) char repeated[sweep->count][GP_VECTOR_BYTES];
  const char *repeats[sweep->count];
  gp_stream streams[sweep->count];
  for (int k = 0; k < sweep->count; k++) {
    streams[k] = (gp_stream){repeated[k], sweep->operands[k].strides[0] ? -1 : 0};
    repeats[k] = NULL;
    if (!sweep->operands[k].data) memset(repeated[k], 0, GP_VECTOR_BYTES);
  }
  int64_t index[GP_MAX_RANK];
  gp_locate(index, shape, position);
  for (int64_t count; position < end; position += count, gp_next_row(index, shape)) {
    count = gp_smaller(end - position, shape->dims[0] - index[0]);
    if (count < sweep->kernel->lanes) { /* a task's range cuts the row */
      gp_sweep_staged(sweep, position, position + count);
      continue;
    }
    for (int k = 0; k < sweep->count; k++) {
      const gp_operand *operand = &sweep->operands[k];
      if (!operand->data) continue;
      char *address = gp_address(operand, index, shape->rank);
      if (streams[k].mask) {
        streams[k].data = address;
      } else if (repeats[k] != address) {
        gp_copy(repeated[k], operand->item_bytes, address, 0, GP_MAX_LANES, operand->item_bytes);
        repeats[k] = address;
      }
    }
    sweep->kernel->row(streams, count);
  }
}

static void gp_sweep_task(void *argument, size_t task) {
  const gp_sweep *sweep = argument;
  bool has_rows = sweep->shape.dims[0] >= sweep->kernel->lanes;
  for (int k = 0; has_rows && k < sweep->count; k++) {
    int64_t stride = sweep->operands[k].strides[0];
    has_rows = stride == 0 || stride == sweep->operands[k].item_bytes;
  }
  int64_t position = task * sweep->task_size;
  int64_t end = gp_smaller(position + sweep->task_size, sweep->size);
  (has_rows ? gp_sweep_rows : gp_sweep_staged)(sweep, position, end);
}

static OrtStatus *gp_run_sweep(const OrtApi *api, OrtKernelContext *context, gp_sweep *sweep) {
  sweep->task_size = sweep->size = gp_size(&sweep->shape);
  if (sweep->size == 0) return NULL;
  gp_collapse(sweep);
  int64_t tasks = gp_smaller(sweep->size * sweep->kernel->cost / GP_TASK_COST, GP_MAX_TASKS);
  if (tasks < 2) {
    gp_sweep_task(sweep, 0);
    return NULL;
  }
  /* Whole cache lines, so that no two threads write to one. */
  sweep->task_size = ((sweep->size + tasks - 1) / tasks + 63) / 64 * 64;
  tasks = (sweep->size + sweep->task_size - 1) / sweep->task_size;
  return api->KernelContext_ParallelFor(context, gp_sweep_task, tasks, 0, sweep);
}
