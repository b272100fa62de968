/* An epilogue runs a group's pointwise ops on each block of the anchor's result, while that is
 * still in the cache. A family starts it, runs its job through it, and finishes each block in that
 * job. */
#pragma once

#include "loops/sweep.h"
#include "simd/prefetch.h"

enum { GP_CACHED_FLOATS = 1 << 14 }; /* a tensor up to this size is likely in the cache already */

typedef struct {
  const gp_call *call;
  gp_view *result;                           /* has data only where it has to be written whole */
  const float *dense[GP_MAX_FOOTPRINTS - 1]; /* large operands that are laid out as the result is */
  int dense_count;
  const gp_hoisted *hoisted; /* NULL where the result is written whole */
} gp_epilogue;

#define gp_start_epilogue GP_EXTERN(gp_start_epilogue)
#define gp_run_with_epilogue GP_EXTERN(gp_run_with_epilogue)
#define gp_finish_block GP_EXTERN(gp_finish_block)

/* Allocates the outputs of a group whose anchor gives this shape. That may move the inputs. */
OrtStatus *gp_start_epilogue(const gp_call *call, gp_epilogue *epilogue, const gp_shape *shape);

/* Runs the job that computes the anchor, and the rest of the group with it. */
OrtStatus *gp_run_with_epilogue(gp_epilogue *epilogue, gp_job job);

/* `block` holds the part of the result that starts at the index `start`. Finishes its elements from
 * `position` up to `end`. */
void gp_finish_block(const gp_epilogue *epilogue, const gp_view *block, const int64_t *start,
                     int64_t position, int64_t end);

/* Prefetches what the epilogue will touch for the footprint of the result that is `offset` items
 * in.
 */
static void gp_prefetch_operands(const gp_epilogue *epilogue, gp_prefetcher *prefetcher,
                                 int64_t offset, gp_footprint footprint) {
  for (int k = 0; k < epilogue->dense_count; k++) {
    footprint.start = epilogue->dense[k] + offset;
    gp_prefetch_add(prefetcher, footprint);
  }
}
