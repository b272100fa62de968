/* A group without a product: derive and allocate the outputs, and sweep. */
#pragma once

#include "sweep.h"

/* Finds the view of each load, and the shape of each store. */
static OrtStatus *gp_resolve(const gp_call *call) {
  const gp_kernel *kernel = call->kernel;
  for (int k = 0; k < kernel->loads.count; k++)
    if (!gp_resolve_load(&call->loads[k], &kernel->loads.items[k], call->inputs))
      return gp_refuse(call, "the operands of a Split do not broadcast, or do not fit its sizes");

  for (int s = 0; s < kernel->stores.count; s++) {
    gp_indices read = kernel->stores.items[s];
    call->stores[s].shape.rank = 0;
    for (const int *k = read.items; k < read.items + read.count; k++)
      if (!gp_broadcast_into(&call->stores[s].shape, &call->loads[*k].shape))
        return gp_refuse(call, "the shapes of the operands do not broadcast");
  }
  return NULL;
}

static OrtStatus *gp_place_concat(const gp_call *call, int index, gp_view *stores) {
  const gp_output *output = &call->kernel->outputs.items[index];
  gp_view whole;
  int axis = gp_axis(&stores[0].shape, output->axis);
  if (axis < 0 || !gp_concatenate(&whole.shape, stores, output->stores, axis))
    return gp_refuse(call, "the shapes of a Concat's inputs do not match");
  ORT_TRY(gp_allocate_output(call, index, &whole));
  for (int64_t i = 0, start = 0; i < output->stores; i++) {
    gp_shape shape = stores[i].shape;
    stores[i] = whole;
    gp_narrow(&stores[i], axis, start, shape.dims[axis]);
    stores[i].shape = shape;
    start += shape.dims[axis];
  }
  return NULL;
}

/* Allocates the outputs, and points the stores into them. */
static OrtStatus *gp_place_stores(const gp_call *call) {
  gp_view *next = call->stores;
  for (int i = 0; i < call->kernel->outputs.count; i++) {
    int count = call->kernel->outputs.items[i].stores;
    ORT_TRY((count > 1 ? gp_place_concat : gp_allocate_output)(call, i, next));
    next += count;
  }
  return NULL;
}

static void gp_take_part(gp_operand *operand, const gp_view *view, int rank) {
  operand->data = view->data;
  operand->item_bytes = view->item_bytes;
  for (int axis = 0; axis < rank; axis++) operand->strides[axis] = gp_stride(view, axis);
}

/* Stores nearly always share one shape. Where run-time sizes say otherwise, each gets a sweep. */
static OrtStatus *gp_run_sweeps(const gp_call *call) {
  const gp_kernel *kernel = call->kernel;
  int first_store = kernel->loads.count, count = first_store + kernel->stores.count;
  bool done[kernel->stores.count];
  gp_operand operands[count];
  memset(done, 0, sizeof done);
  for (int first = 0; first < kernel->stores.count; first++) {
    if (done[first]) continue;
    gp_sweep sweep = {kernel, call->stores[first].shape, operands, count};
    memset(operands, 0, sizeof operands);
    for (int s = first; s < kernel->stores.count; s++) {
      if (!gp_equal_apart_from(&call->stores[s].shape, &sweep.shape, -1)) continue;
      done[s] = true;
      gp_take_part(&operands[first_store + s], &call->stores[s], sweep.shape.rank);
      gp_indices read = kernel->stores.items[s];
      for (const int *k = read.items; k < read.items + read.count; k++)
        if (!operands[*k].data) gp_take_part(&operands[*k], &call->loads[*k], sweep.shape.rank);
    }
    ORT_TRY(gp_run_sweep(call, &sweep));
  }
  return NULL;
}

OrtStatus *GP_EXTERN(gp_run_pointwise)(gp_call *call) {
  ORT_TRY(gp_resolve(call));
  ORT_TRY(gp_place_stores(call));
  return gp_run_sweeps(call);
}
