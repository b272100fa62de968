/* One call of a kernel: read the inputs' shapes, derive and allocate the outputs, and sweep. */
#pragma once

#include "sweep.h"

static OrtStatus *gp_refuse(const OrtApi *api, const char *reason) {
  return api->CreateStatus(ORT_INVALID_ARGUMENT, reason);
}

static OrtStatus *gp_read_input(const OrtApi *api, OrtKernelContext *context, int index,
                                gp_type type, gp_view *view) {
  const OrtValue *value;
  OrtTensorInfo *info;
  size_t rank = 0;
  int64_t dims[GP_MAX_RANK];
  ORT_TRY(api->KernelContext_GetInput(context, index, &value));
  ORT_TRY(api->GetTensorTypeAndShape(value, &info));
  OrtStatus *status = api->GetDimensionsCount(info, &rank);
  if (!status && rank > GP_MAX_RANK) status = gp_refuse(api, "an input has too many axes");
  if (!status) status = api->GetDimensions(info, dims, rank);
  api->ReleaseTensorTypeAndShapeInfo(info);
  ORT_TRY(status);

  view->item_bytes = gp_item_bytes(type);
  view->shape.rank = rank;
  for (size_t axis = 0; axis < rank; axis++) view->shape.dims[axis] = dims[rank - 1 - axis];
  gp_make_contiguous(view);
  return api->GetTensorMutableData(value, (void **)&view->data);
}

/* Allocates an output for stores whose shapes are known, and points them into it. */
static OrtStatus *gp_place_stores(const OrtApi *api, OrtKernelContext *context, int index,
                                  const gp_output *output, gp_view *stores) {
  gp_view whole = {.item_bytes = gp_item_bytes(output->type), .shape = stores[0].shape};
  int axis = gp_axis(&whole.shape, output->axis), rank = whole.shape.rank;
  bool is_concat = output->stores > 1;
  if (is_concat && (axis < 0 || !gp_concatenate(&whole.shape, stores, output->stores, axis)))
    return gp_refuse(api, "the shapes of a Concat's inputs do not match");

  OrtValue *value;
  int64_t dims[GP_MAX_RANK];
  for (int i = 0; i < rank; i++) dims[i] = whole.shape.dims[rank - 1 - i];
  ORT_TRY(api->KernelContext_GetOutput(context, index, dims, rank, &value));
  if (!value) return gp_refuse(api, "an output is missing");
  ORT_TRY(api->GetTensorMutableData(value, (void **)&whole.data));
  gp_make_contiguous(&whole);

  int64_t start = 0;
  for (int i = 0; i < output->stores; i++) {
    gp_shape shape = stores[i].shape;
    stores[i] = whole;
    if (!is_concat) continue;
    gp_narrow(&stores[i], axis, start, shape.dims[axis]);
    stores[i].shape = shape;
    start += shape.dims[axis];
  }
  return NULL;
}

static void gp_take_part(gp_operand *operand, const gp_view *view, int rank) {
  operand->data = view->data;
  operand->item_bytes = view->item_bytes;
  for (int axis = 0; axis < rank; axis++) operand->strides[axis] = gp_stride(view, axis);
}

/* Stores nearly always share one shape. Where run-time sizes say otherwise, each gets a sweep. */
static OrtStatus *gp_run_sweeps(const OrtApi *api, OrtKernelContext *context,
                                const gp_kernel *kernel, const gp_view *loads,
                                const gp_view *stores) {
  int first_store = kernel->loads.count, count = first_store + kernel->stores.count;
  bool done[kernel->stores.count];
  gp_operand operands[count];
  memset(done, 0, sizeof done);
  for (int first = 0; first < kernel->stores.count; first++) {
    if (done[first]) continue;
    gp_sweep sweep = {kernel, stores[first].shape, operands, count};
    memset(operands, 0, sizeof operands);
    for (int s = first; s < kernel->stores.count; s++) {
      if (!gp_equal_apart_from(&stores[s].shape, &sweep.shape, -1)) continue;
      done[s] = true;
      gp_take_part(&operands[first_store + s], &stores[s], sweep.shape.rank);
      gp_indices read = kernel->stores.items[s];
      for (const int *k = read.items; k < read.items + read.count; k++)
        if (!operands[*k].data) gp_take_part(&operands[*k], &loads[*k], sweep.shape.rank);
    }
    ORT_TRY(gp_run_sweep(api, context, &sweep));
  }
  return NULL;
}

static OrtStatus *gp_run(const OrtApi *api, OrtKernelContext *context, const gp_kernel *kernel) {
  gp_view inputs[kernel->inputs.count], loads[kernel->loads.count], stores[kernel->stores.count];
  for (int i = 0; i < kernel->inputs.count; i++)
    ORT_TRY(gp_read_input(api, context, i, kernel->inputs.items[i], &inputs[i]));

  for (int k = 0; k < kernel->loads.count; k++)
    if (!gp_resolve_load(&loads[k], &kernel->loads.items[k], inputs))
      return gp_refuse(api, "the operands of a Split do not broadcast, or do not fit its sizes");

  for (int s = 0; s < kernel->stores.count; s++) {
    gp_indices read = kernel->stores.items[s];
    stores[s].shape.rank = 0;
    for (const int *k = read.items; k < read.items + read.count; k++)
      if (!gp_broadcast_into(&stores[s].shape, &loads[*k].shape))
        return gp_refuse(api, "the shapes of the operands do not broadcast");
  }

  gp_view *next = stores;
  for (int i = 0; i < kernel->outputs.count; next += kernel->outputs.items[i++].stores)
    ORT_TRY(gp_place_stores(api, context, i, &kernel->outputs.items[i], next));
  return gp_run_sweeps(api, context, kernel, loads, stores);
}
