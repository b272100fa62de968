#include "loops/epilogue.h"

static void gp_copy_row(const gp_stream *streams, int64_t count) {
  memcpy(streams[1].data, streams[0].data, count * sizeof(float));
}

void gp_finish_block(const gp_epilogue *epilogue, const gp_view *block, const int64_t *start,
                     int64_t position, int64_t end) {
  static const gp_kernel copy = {.row = gp_copy_row, .loads.count = 1, .stores.count = 1};
  const gp_call *call = epilogue->call;
  bool is_whole = epilogue->result->data;
  const gp_kernel *kernel = is_whole ? &copy : call->kernel;
  int loads = kernel->loads.count, count = loads + kernel->stores.count, rank = block->shape.rank;
  int anchor = is_whole ? 0 : gp_anchor_load(kernel);
  const gp_hoisted *hoisted = epilogue->hoisted;
  const int all = count + (hoisted ? hoisted->count : 0);

  gp_operand operands[all];
  for (int k = 0; k < all; k++) {
    if (k == anchor) {
      gp_take_part(&operands[k], block, rank);
      continue;
    }
    const gp_view *view = k < loads   ? &call->loads[k]
                          : k < count ? &call->stores[k - loads]
                                      : &hoisted->views[k - count];
    gp_take_part(&operands[k], is_whole ? epilogue->result : view, rank);
    operands[k].data = gp_address(&operands[k], start, rank);
  }
  gp_sweep sweep = {
      .kernel = kernel,
      .shape = block->shape,
      .operands = operands,
      .count = all,
      .hoisted = hoisted ? hoisted->bits : 0,
  };
  gp_collapse(&sweep);
  gp_sweep_range(&sweep, position, end);
}

static void gp_note_if_dense(gp_epilogue *epilogue, const gp_view *view) {
  const gp_view *result = epilogue->result;
  if (!view->data || epilogue->dense_count == GP_MAX_FOOTPRINTS - 1) return;
  if (!gp_same_shape(&view->shape, &result->shape)) return;
  if (memcmp(view->strides, result->strides, view->shape.rank * sizeof(int64_t))) return;
  epilogue->dense[epilogue->dense_count] = (const float *)view->data;
  epilogue->dense_count++;
}

OrtStatus *gp_start_epilogue(const gp_call *call, gp_epilogue *epilogue, const gp_shape *shape) {
  epilogue->call = call;
  epilogue->result = gp_anchor_result(call);
  *epilogue->result = (gp_view){.item_bytes = sizeof(float), .shape = *shape};
  gp_make_contiguous(epilogue->result);
  ORT_TRY(gp_resolve(call));
  return gp_place_stores(call);
}

OrtStatus *gp_run_with_epilogue(gp_epilogue *epilogue, gp_job job) {
  const gp_call *call = epilogue->call;
  gp_view *result = epilogue->result;
  /* At some run-time sizes the result is itself broadcast, and no block matches one of a store. */
  bool in_blocks = true;
  for (int s = 0; s < call->kernel->stores.count; s++)
    in_blocks &= gp_same_shape(&call->stores[s].shape, &result->shape);
  if (!in_blocks) {
    result->data = gp_allocate(call, gp_bytes(result));
    if (!result->data) return gp_out_of_memory(call);
  }
  call->loads[gp_anchor_load(call->kernel)].data = result->data;

  if (gp_size(&result->shape) > GP_CACHED_FLOATS) {
    for (int s = 0; s < call->kernel->stores.count; s++)
      gp_note_if_dense(epilogue, &call->stores[s]);
    for (int k = 0; k < call->kernel->loads.count; k++) gp_note_if_dense(epilogue, &call->loads[k]);
  }

  gp_hoisted hoisted;
  epilogue->hoisted = in_blocks ? &hoisted : NULL;
  if (in_blocks) ORT_TRY(gp_hoist(call, &hoisted, &result->shape, NULL));
  ORT_TRY(gp_in_parallel(call, job));
  return in_blocks ? NULL : gp_run_sweeps(call);
}
