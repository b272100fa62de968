/* A sweep runs a kernel's row function over every element of one shape. */
#pragma once

#include "ort/call.h"

typedef struct {
  char *data; /* NULL for an operand that takes no part in this sweep */
  int item_bytes;
  int64_t strides[GP_MAX_RANK];
} gp_operand;

typedef struct {
  const gp_kernel *kernel;
  gp_shape shape;
  gp_operand *operands; /* the loads, the stores, and then any hoisted values */
  int count;
  unsigned hoisted; /* as in gp_row_mode */
  int64_t size, unit;
} gp_sweep;

/* These are a kernel's hoistable values, up to the last that was computed ahead. */
typedef struct {
  gp_view views[GP_MAX_HOISTED]; /* without data for one that was not */
  int count;
  unsigned bits; /* as in gp_row_mode */
} gp_hoisted;

static void gp_take_part(gp_operand *operand, const gp_view *view, int rank) {
  operand->data = view->data;
  operand->item_bytes = view->item_bytes;
  for (int axis = 0; axis < rank; axis++) operand->strides[axis] = gp_stride(view, axis);
}

static char *gp_address(const gp_operand *operand, const int64_t *index, int rank) {
  char *address = operand->data;
  for (int axis = 0; axis < rank; axis++) address += index[axis] * operand->strides[axis];
  return address;
}

/* The sizes that tensors have are constants here, so that a copy of one item is a single move. */
static inline void gp_copy(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                           int64_t count, int item_bytes) {
#define GP_COPY_ITEMS(bytes) \
  for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, bytes)
  if (item_bytes == 4) GP_COPY_ITEMS(4);
  else if (item_bytes == 8) GP_COPY_ITEMS(8);
  else if (item_bytes == 1) GP_COPY_ITEMS(1);
  else GP_COPY_ITEMS(item_bytes);
#undef GP_COPY_ITEMS
}

#define gp_resolve GP_EXTERN(gp_resolve)
#define gp_place_stores GP_EXTERN(gp_place_stores)
#define gp_begin_sweep GP_EXTERN(gp_begin_sweep)
#define gp_run_sweeps GP_EXTERN(gp_run_sweeps)
#define gp_hoist GP_EXTERN(gp_hoist)
#define gp_collapse GP_EXTERN(gp_collapse)
#define gp_sweep_range GP_EXTERN(gp_sweep_range)

/* Finds the view of each load, and the shape of each store. */
OrtStatus *gp_resolve(const gp_call *call);

/* Allocates the outputs, and points the stores into them. */
OrtStatus *gp_place_stores(const gp_call *call);

/* Stores nearly always share one shape. Where run-time sizes say otherwise, each shape gets a
 * sweep. Fills in the one for this store, in its own `operands`, unless an earlier store had that
 * shape. */
bool gp_begin_sweep(gp_sweep *sweep, const gp_call *call, int store);

/* Computes every store, on onnxruntime's threads. */
OrtStatus *gp_run_sweeps(const gp_call *call);

/* Computes the hoistable values that a sweep over `shape` would compute many times over. That sweep
 * has these `loads`, or all if they are NULL. */
OrtStatus *gp_hoist(const gp_call *call, gp_hoisted *hoisted, const gp_shape *shape,
                    const gp_operand *loads);

/* Drops axes of size 1 and joins those that every operand walks as one, to make rows long.
 * A reducing kernel's rows are exactly its row axes: returns false if they cannot be. */
bool gp_collapse(gp_sweep *sweep);

/* Computes the elements from `position` up to `end` of a collapsed sweep. */
void gp_sweep_range(const gp_sweep *sweep, int64_t position, int64_t end);
