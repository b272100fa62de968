#include "loops/sweep.h"

#include "loops/across.h"
#include "loops/staged.h"

enum {
  GP_TASK_COST = 1 << 17, /* the work for which waking a thread pays, in loads */
  GP_SHORT_AXIS = 64,     /* below this, a block of rows is staged if that copies next to nothing */
  GP_MIN_HOISTED_SAVING = 256, /* hoisting a value has to save this many elements, and half */
};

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
  const int64_t length = shape->dims[0];
  const int count = sweep->count;
  _Alignas(64) char repeated[count][GP_VECTOR_BYTES];
  gp_stream streams[count];
  char *rows[count];
  int64_t steps[count], index[GP_MAX_RANK];
  for (int k = 0; k < count; k++) {
    streams[k] = (gp_stream){.data = repeated[k], .mask = operands[k].strides[0] ? -1 : 0};
    steps[k] = shape->rank > 1 ? operands[k].strides[1] : 0;
    if (!operands[k].data) memset(repeated[k], 0, GP_VECTOR_BYTES);
  }
  for (gp_locate(index, shape, position); position < end; gp_next_row(index, shape)) {
    /* Whole rows along the second axis are a step apart, and are taken in one go. */
    const int64_t run = gp_smaller(end - position, length - index[0]);
    int64_t height = 1;
    if (run == length && shape->rank > 1) {
      height = shape->dims[1] - index[1];
      if (height * length > end - position) height = (end - position) / length;
    }
    if (run < GP_LANES) {
      gp_sweep_staged(sweep, position, position + run);
      position += run;
      continue;
    }
    for (int k = 0; k < count; k++) rows[k] = gp_address(&operands[k], index, shape->rank);
    for (int64_t row = 0; row < height; row++) {
      for (int k = 0; k < count; k++) {
        if (streams[k].mask) streams[k].data = rows[k];
        else if (rows[k]) gp_repeat(repeated[k], rows[k], operands[k].item_bytes);
        rows[k] += steps[k];
      }
      gp_run_row(sweep, streams, run);
    }
    position += height * run;
    if (height > 1) index[1] += height - 1;
  }
}

/* Whether staging would fill each buffer once for many blocks, or use none. */
static bool gp_stages_for_free(const gp_sweep *sweep) {
  const gp_shape *shape = &sweep->shape;
  if (shape->rank < 2 || shape->dims[0] * shape->dims[1] < 2 * GP_STAGE_VECTORS * GP_LANES)
    return false;
  for (int k = 0; k < sweep->count; k++) {
    const gp_operand *operand = &sweep->operands[k];
    if (operand->data && !gp_is_contiguous(operand, shape) && !gp_repeats_rows(operand, shape))
      return false;
  }
  return true;
}

static bool gp_should_stage(const gp_sweep *sweep) {
  for (int k = 0; k < sweep->count; k++) {
    int64_t stride = sweep->operands[k].strides[0];
    if (stride != 0 && stride != sweep->operands[k].item_bytes) return true;
  }
  const int64_t length = sweep->shape.dims[0];
  return length < GP_LANES || (length < GP_SHORT_AXIS && gp_stages_for_free(sweep));
}

void gp_sweep_range(const gp_sweep *sweep, int64_t position, int64_t end) {
  const bool reduces = sweep->kernel->row_axes;
  if (reduces && gp_should_go_across(sweep)) gp_sweep_across(sweep, position, end);
  else if (!reduces && gp_should_stage(sweep)) gp_sweep_staged(sweep, position, end);
  else gp_sweep_rows(sweep, position, end);
}

static void gp_sweep_units(void *argument, int64_t first, int64_t end) {
  const gp_sweep *sweep = argument;
  gp_sweep_range(sweep, first * sweep->unit, gp_smaller(end * sweep->unit, sweep->size));
}

static OrtStatus *gp_run_sweep(const gp_call *call, gp_sweep *sweep) {
  sweep->size = gp_size(&sweep->shape);
  if (sweep->size == 0) return NULL;
  if (!gp_collapse(sweep)) return gp_refuse(call, "an operand is broadcast within a reduced row");
  if (!sweep->kernel->row_axes && sweep->shape.rank > 1 && gp_should_stage(sweep))
    gp_trace("pointwise/staged");
  /* A unit is whole cache lines, so that no two threads write to one. */
  sweep->unit = sweep->kernel->row_axes ? sweep->shape.dims[0] : 64;
  int64_t tasks = gp_task_count(call, (double)sweep->size * sweep->kernel->cost / GP_TASK_COST);
  int64_t units = gp_divide_up(sweep->size, sweep->unit);
  return gp_in_parallel(
      call, (gp_job){.run = gp_sweep_units, .argument = sweep, .items = units, .tasks = tasks});
}

static bool gp_are_present(gp_indices loads, const gp_operand *operands) {
  for (int k = 0; k < loads.count; k++)
    if (!operands[loads.items[k]].data) return false;
  return true;
}

/* Computes the hoistable value `index` into its view. */
static OrtStatus *gp_compute_hoisted(const gp_call *call, const gp_hoisted *hoisted, int index) {
  const gp_hoistable *value = &call->kernel->hoistable.items[index];
  const gp_view *view = &hoisted->views[index];
  const int loads = call->kernel->loads.count, rank = view->shape.rank;
  const gp_kernel kernel = {
      .row = value->row, .cost = call->kernel->cost, .loads.count = loads, .stores.count = 1};
  gp_operand operands[loads + 1 + index];
  memset(operands, 0, sizeof operands);
  for (const int *k = value->loads.items; k < value->loads.items + value->loads.count; k++)
    gp_take_part(&operands[*k], &call->loads[*k], rank);
  gp_take_part(&operands[loads], view, rank);
  for (int n = 0; n < index; n++)
    if (hoisted->views[n].data && gp_are_present(call->kernel->hoistable.items[n].loads, operands))
      gp_take_part(&operands[loads + 1 + n], &hoisted->views[n], rank);
  gp_sweep sweep = {
      .kernel = &kernel, .shape = view->shape, .operands = operands, .count = loads + 1 + index};
  return gp_run_sweep(call, &sweep);
}

OrtStatus *gp_hoist(const gp_call *call, gp_hoisted *hoisted, const gp_shape *shape,
                    const gp_operand *loads) {
  const int64_t size = gp_size(shape);
  hoisted->count = 0;
  hoisted->bits = 0;
  for (int n = 0; n < call->kernel->hoistable.count && size >= GP_MIN_HOISTED_SAVING; n++) {
    const gp_indices read = call->kernel->hoistable.items[n].loads;
    gp_view *view = &hoisted->views[n];
    *view = (gp_view){.item_bytes = sizeof(float)};
    if (loads && !gp_are_present(read, loads)) continue;
    for (int k = 0; k < read.count; k++)
      gp_broadcast_into(&view->shape, &call->loads[read.items[k]].shape);
    const int64_t own = gp_size(&view->shape);
    if (size - own < gp_larger(own, GP_MIN_HOISTED_SAVING)) continue;
    gp_trace("hoisted");
    gp_make_contiguous(view);
    view->data = gp_allocate(call, gp_bytes(view));
    if (!view->data) return gp_out_of_memory(call);
    hoisted->count = n + 1;
    hoisted->bits |= 1u << n;
    ORT_TRY(gp_compute_hoisted(call, hoisted, n));
  }
  return NULL;
}

/* The sweep has space for the hoistable values after its operands. */
static OrtStatus *gp_run_hoisting(const gp_call *call, gp_sweep *sweep) {
  gp_hoisted hoisted;
  ORT_TRY(gp_hoist(call, &hoisted, &sweep->shape, sweep->operands));
  gp_operand *more = sweep->operands + sweep->count;
  memset(more, 0, hoisted.count * sizeof *more);
  for (int n = 0; n < hoisted.count; n++)
    gp_take_part(&more[n], &hoisted.views[n], sweep->shape.rank);
  sweep->count += hoisted.count;
  sweep->hoisted = hoisted.bits;
  return gp_run_sweep(call, sweep);
}

OrtStatus *gp_run_sweeps(const gp_call *call) {
  const gp_kernel *kernel = call->kernel;
  gp_operand operands[kernel->loads.count + kernel->stores.count + kernel->hoistable.count];
  gp_sweep sweep = {.operands = operands};
  for (int store = 0; store < kernel->stores.count; store++)
    if (gp_begin_sweep(&sweep, call, store)) ORT_TRY(gp_run_hoisting(call, &sweep));
  return NULL;
}
