/* From the shapes of a call's inputs to its sweeps. No data is touched, so it may be on a GPU. */
#include "loops/sweep.h"

OrtStatus *gp_resolve(const gp_call *call) {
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
    gp_slice_view(&stores[i], axis, start, shape.dims[axis]);
    stores[i].shape = shape;
    start += shape.dims[axis];
  }
  return NULL;
}

OrtStatus *gp_place_stores(const gp_call *call) {
  gp_view *next = call->stores;
  for (int i = 0; i < call->kernel->outputs.count; i++) {
    int count = call->kernel->outputs.items[i].stores;
    ORT_TRY(count > 1 ? gp_place_concat(call, i, next) : gp_allocate_output(call, i, next));
    next += count;
  }
  return NULL;
}

bool gp_begin_sweep(gp_sweep *sweep, const gp_call *call, int first) {
  const gp_kernel *kernel = call->kernel;
  const gp_shape *shape = &call->stores[first].shape;
  for (int s = 0; s < first; s++)
    if (gp_same_shape(&call->stores[s].shape, shape)) return false;

  gp_operand *operands = sweep->operands;
  const int count = kernel->loads.count + kernel->stores.count;
  *sweep = (gp_sweep){.kernel = kernel, .shape = *shape, .operands = operands, .count = count};
  memset(operands, 0, count * sizeof *operands);
  for (int s = first; s < kernel->stores.count; s++) {
    if (!gp_same_shape(&call->stores[s].shape, shape)) continue;
    gp_take_part(&operands[kernel->loads.count + s], &call->stores[s], shape->rank);
    gp_indices read = kernel->stores.items[s];
    for (const int *k = read.items; k < read.items + read.count; k++)
      if (!operands[*k].data) gp_take_part(&operands[*k], &call->loads[*k], shape->rank);
  }
  return true;
}

static bool gp_walk_as_one(const gp_sweep *sweep, int inner, int outer) {
  for (int k = 0; k < sweep->count; k++) {
    const int64_t *strides = sweep->operands[k].strides;
    if (strides[outer] != strides[inner] * sweep->shape.dims[inner]) return false;
  }
  return true;
}

bool gp_collapse(gp_sweep *sweep) {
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
    dims[rank] = dims[axis];
    rank++;
  }
  if (rank == 0) dims[0] = 1;
  sweep->shape.rank = gp_larger(rank, 1);
  return true;
}
