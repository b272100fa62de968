#include "loops/sweep.h"

#include "simd/vector.h"

enum {
  GP_VECTOR_BYTES = GP_LANES * GP_MAX_ITEM_BYTES,
  GP_STAGE_VECTORS = 256, /* all operands share this many for staging */
  GP_TASK_COST = 1 << 17, /* the work for which waking a thread pays, in loads */
};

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

/* This takes any layout. It gathers blocks of operands into buffers, and scatters the results. */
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
      streams[k] = (gp_stream){.data = buffers[k], .mask = operand->data ? -1 : 0};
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
  if (item_bytes != sizeof(int32_t))
    return gp_copy(vector, item_bytes, item, 0, GP_LANES, item_bytes);
  gp_i32 items = (gp_i32){0} + *(const int32_t *)item;
  memcpy(vector, &items, sizeof items);
}

/* This takes rows along which each operand is either dense or constant. */
GP_OUT_OF_LINE void gp_sweep_rows(const gp_sweep *sweep, int64_t position, int64_t end) {
  const gp_shape *shape = &sweep->shape;
  const gp_operand *operands = sweep->operands;
  _Alignas(64) char repeated[sweep->count][GP_VECTOR_BYTES];
  gp_stream streams[sweep->count];
  for (int k = 0; k < sweep->count; k++) {
    streams[k] = (gp_stream){.data = repeated[k], .mask = operands[k].strides[0] ? -1 : 0};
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

void gp_sweep_range(const gp_sweep *sweep, int64_t position, int64_t end) {
  bool has_rows = sweep->shape.dims[0] >= GP_LANES;
  for (int k = 0; has_rows && k < sweep->count; k++) {
    int64_t stride = sweep->operands[k].strides[0];
    has_rows = stride == 0 || stride == sweep->operands[k].item_bytes;
  }
  if (has_rows || sweep->kernel->row_axes) gp_sweep_rows(sweep, position, end);
  else gp_sweep_staged(sweep, position, end);
}

static void gp_sweep_units(void *argument, int64_t first, int64_t end) {
  const gp_sweep *sweep = argument;
  gp_sweep_range(sweep, first * sweep->unit, gp_smaller(end * sweep->unit, sweep->size));
}

static OrtStatus *gp_run_sweep(const gp_call *call, gp_sweep *sweep) {
  sweep->size = gp_size(&sweep->shape);
  if (sweep->size == 0) return NULL;
  if (!gp_collapse(sweep)) return gp_refuse(call, "an operand is broadcast within a reduced row");
  /* A unit is whole cache lines, so that no two threads write to one. */
  sweep->unit = sweep->kernel->row_axes ? sweep->shape.dims[0] : 64;
  int64_t tasks = gp_task_count(call, (double)sweep->size * sweep->kernel->cost / GP_TASK_COST);
  int64_t units = gp_divide_up(sweep->size, sweep->unit);
  return gp_in_parallel(
      call, (gp_job){.run = gp_sweep_units, .argument = sweep, .items = units, .tasks = tasks});
}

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
    gp_narrow(&stores[i], axis, start, shape.dims[axis]);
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

/* Stores nearly always share one shape. Where run-time sizes say otherwise, each gets a sweep. */
OrtStatus *gp_run_sweeps(const gp_call *call) {
  const gp_kernel *kernel = call->kernel;
  int first_store = kernel->loads.count, count = first_store + kernel->stores.count;
  bool done[kernel->stores.count];
  gp_operand operands[count];
  memset(done, 0, sizeof done);
  for (int first = 0; first < kernel->stores.count; first++) {
    if (done[first]) continue;
    gp_sweep sweep = {
        .kernel = kernel, .shape = call->stores[first].shape, .operands = operands, .count = count};
    memset(operands, 0, sizeof operands);
    for (int s = first; s < kernel->stores.count; s++) {
      if (!gp_same_shape(&call->stores[s].shape, &sweep.shape)) continue;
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
