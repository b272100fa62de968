/* Running a group's pointwise ops on each tile of a product, while that is still in the cache. */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>

#include "ahead.h"
#include "pointwise.h"

#if defined(__SANITIZE_ADDRESS__)
enum { GP_STACK_FLOATS = 1 }; /* the heap has guards at the exact size */
#else
enum { GP_STACK_FLOATS = 1 << 14 }; /* in a fragmented heap, malloc takes as long as a small product */
#endif

enum { GP_CACHED_FLOATS = 1 << 14 }; /* a tensor up to this size is likely in the cache already */

typedef struct {
  const gp_call *call;
  gp_view *product; /* has data only where it has to be written whole */
  atomic_bool is_out_of_memory;
  const float *dense[GP_MAX_REGIONS - 1]; /* large operands that are laid out as the product is */
  int dense_count;
} gp_epilogue;

/* Room for one task, on its stack if that is enough. The task frees `heap`. */
typedef struct {
  void *heap;
  _Alignas(64) float own[GP_STACK_FLOATS];
} gp_scratch;

static float *gp_reserve(gp_epilogue *epilogue, gp_scratch *scratch, int64_t floats) {
  scratch->heap = NULL;
  if (floats <= GP_STACK_FLOATS) return scratch->own;
  if (!(scratch->heap = malloc(floats * sizeof(float) + 64))) epilogue->is_out_of_memory = true;
  return (float *)gp_round_up((uintptr_t)scratch->heap, 64);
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

/* `region` is a part of the product, but for its start, which is `offset` items in. */
static void gp_expect_operands(const gp_epilogue *epilogue, gp_ahead *ahead, int64_t offset, gp_region region) {
  for (int k = 0; k < epilogue->dense_count; k++) {
    region.start = epilogue->dense[k] + offset;
    gp_expect(ahead, region);
  }
}

static void gp_note_if_dense(gp_epilogue *epilogue, const gp_view *view) {
  const gp_view *product = epilogue->product;
  if (view->data && epilogue->dense_count < GP_MAX_REGIONS - 1 && gp_equal_apart_from(&view->shape, &product->shape, -1) &&
      !memcmp(view->strides, product->strides, view->shape.rank * sizeof(int64_t)))
    epilogue->dense[epilogue->dense_count++] = (const float *)view->data;
}

/* Allocates the outputs of a group whose product has this shape. */
static OrtStatus *gp_start_epilogue(const gp_call *call, gp_epilogue *epilogue, const gp_shape *shape) {
  gp_view *product = &call->inputs[call->kernel->inputs.count];
  *product = (gp_view){.item_bytes = sizeof(float), .shape = *shape};
  gp_make_contiguous(product);
  epilogue->call = call;
  epilogue->product = product;
  ORT_TRY(gp_resolve(call));
  return gp_place_stores(call);
}

/* Runs the job that computes the product, and the rest of the group with it. */
static OrtStatus *gp_run_product(gp_epilogue *epilogue, gp_job job) {
  const gp_call *call = epilogue->call;
  gp_view *product = epilogue->product;
  const gp_shape *shape = &product->shape;
  /* At some run-time sizes the product is itself broadcast, and no tile matches one of a store. */
  bool in_tiles = true;
  for (int s = 0; s < call->kernel->stores.count; s++)
    in_tiles &= gp_equal_apart_from(&call->stores[s].shape, shape, -1);
  if (!in_tiles && !(product->data = malloc(gp_size(shape) * sizeof(float) + 1))) epilogue->is_out_of_memory = true;
  call->loads[gp_load_of_product(call->kernel)].data = product->data;

  if (gp_size(shape) > GP_CACHED_FLOATS) {
    for (int s = 0; s < call->kernel->stores.count; s++) gp_note_if_dense(epilogue, &call->stores[s]);
    for (int k = 0; k < call->kernel->loads.count; k++) gp_note_if_dense(epilogue, &call->loads[k]);
  }

  OrtStatus *status = NULL;
  if (!epilogue->is_out_of_memory) status = gp_in_parallel(call, job);
  if (!status && epilogue->is_out_of_memory) status = gp_refuse(call, "out of memory");
  if (!status && !in_tiles) status = gp_run_sweeps(call);
  free(product->data);
  return status;
}
