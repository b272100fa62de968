/* Running a group's pointwise ops on each tile of a product, while that is still in the cache. */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>

#include "pointwise.h"

typedef struct {
  const gp_call *call;
  gp_view *product; /* has data only where it has to be written whole */
  atomic_bool is_out_of_memory;
} gp_epilogue;

static float *gp_scratch(gp_epilogue *epilogue, int64_t floats) {
  float *scratch = aligned_alloc(64, gp_round_up(floats + 1, 16) * sizeof(float));
  if (!scratch) epilogue->is_out_of_memory = true;
  return scratch;
}

static int gp_load_of_product(const gp_kernel *kernel) {
  int k = 0;
  while (kernel->loads.items[k].input != kernel->inputs.count) k++;
  return k;
}

static void gp_copy_row(const gp_stream *streams, int64_t count) {
  memcpy(streams[1].data, streams[0].data, count * sizeof(float));
}

/* `tile` holds the box of the product that starts at the index `start`.
 * Finishes the elements of that box from `position` up to `end`. */
static void gp_finish_tile(const gp_epilogue *epilogue, const gp_view *tile, const int64_t *start,
                           int64_t position, int64_t end) {
  static const gp_kernel copy = {.row = gp_copy_row, .loads.count = 1, .stores.count = 1};
  const gp_call *call = epilogue->call;
  bool is_whole = epilogue->product->data;
  const gp_kernel *kernel = is_whole ? &copy : call->kernel;
  int loads = kernel->loads.count, count = loads + kernel->stores.count, rank = tile->shape.rank;
  int product = is_whole ? 0 : gp_load_of_product(kernel);

  gp_operand operands[count];
  for (int k = 0; k < count; k++) {
    const gp_view *view = k < loads ? &call->loads[k] : &call->stores[k - loads];
    gp_take_part(&operands[k], k == product ? tile : is_whole ? epilogue->product : view, rank);
    if (k != product) operands[k].data = gp_address(&operands[k], start, rank);
  }
  gp_sweep sweep = {kernel, tile->shape, operands, count};
  gp_collapse(&sweep);
  gp_sweep_range(&sweep, position, end);
}

/* Runs the tasks that compute a product of this shape, and the rest of the group with them. */
static OrtStatus *gp_run_product(const gp_call *call, gp_epilogue *epilogue, const gp_shape *shape,
                                 void (*task)(void *, size_t), int64_t tasks, void *argument) {
  gp_view *product = &call->inputs[call->kernel->inputs.count];
  *product = (gp_view){.item_bytes = sizeof(float), .shape = *shape};
  gp_make_contiguous(product);
  epilogue->call = call;
  epilogue->product = product;
  ORT_TRY(gp_resolve(call));
  ORT_TRY(gp_place_stores(call));

  /* At some run-time sizes the product is itself broadcast, and no tile matches one of a store. */
  bool in_tiles = true;
  for (int s = 0; s < call->kernel->stores.count; s++)
    in_tiles &= gp_equal_apart_from(&call->stores[s].shape, shape, -1);
  if (!in_tiles) product->data = (char *)gp_scratch(epilogue, gp_size(shape));
  call->loads[gp_load_of_product(call->kernel)].data = product->data;

  OrtStatus *status = NULL;
  if (!epilogue->is_out_of_memory) status = gp_in_parallel(call, task, tasks, argument);
  if (!status && epilogue->is_out_of_memory) status = gp_refuse(call, "out of memory");
  if (!status && !in_tiles) status = gp_run_sweeps(call);
  free(product->data);
  return status;
}
