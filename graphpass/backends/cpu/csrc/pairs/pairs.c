/* An item of work is one matrix. It is copied, so that no vector of it straddles two cache lines.
 * Each lane of a result is then the sum of the lanes of one pair's products. */
#include "pairs/pairs.h"

#include "loops/workspace.h"
#include "product/product.h"
#include "simd/shuffle.h"

typedef struct {
  const gp_call *call;
  const float *source;
  float *result;
} gp_pairs_plan;

/* Multiplies a vector of pairs. `pitch` is a constant wherever this is inlined. */
GP_INLINE gp_f32 gp_multiply_pairs(const float *matrix, const int *lefts, const int *rights,
                                   int pitch) {
  gp_f32 sums[GP_LANES];
  GP_UNROLLED(i, GP_LANES) {
    const float *left = matrix + lefts[i], *right = matrix + rights[i];
    sums[i] = gp_read(left) * gp_read(right);
    GP_UNROLLED(k, pitch / GP_LANES - 1)
      sums[i] = gp_fma(gp_read(left += GP_LANES), gp_read(right += GP_LANES), sums[i]);
  }
  return gp_sums_of_lanes(sums);
}

/* There is at least a vector of pairs, and the last vector overlaps the one before it. */
GP_INLINE void gp_multiply_matrix(const gp_pairs_parameters *pairs, const float *matrix,
                                  float *result, int pitch) {
  const int *lefts = pairs->lefts.items, *rights = pairs->rights.items;
  for (int64_t next = 0, count = pairs->lefts.count; next < count; next += GP_LANES) {
    const int64_t pair = gp_smaller(next, count - GP_LANES);
    gp_write(result + pair, gp_multiply_pairs(matrix, lefts + pair, rights + pair, pitch));
  }
}

static void gp_multiply_items(void *argument, int64_t first, int64_t end) {
  const gp_pairs_plan *p = argument;
  const gp_pairs_parameters pairs = *(const gp_pairs_parameters *)p->call->kernel->parameters;
  gp_workspace workspace;
  float *matrix;
  const gp_buffer buffer = {&matrix, pairs.rows * pairs.pitch};
  if (!gp_workspace_require(p->call, &workspace, &buffer, 1)) return;
  memset(matrix, 0, buffer.floats * sizeof(float));
  for (int64_t item = first; item < end; item++) {
    const float *from = p->source + item * pairs.rows * pairs.width;
    for (int64_t row = 0; row < pairs.rows; row++)
      gp_copy_floats(matrix + row * pairs.pitch, from + row * pairs.width, 1, pairs.width);
    float *result = p->result + item * pairs.lefts.count;
    if (pairs.pitch == 16) gp_multiply_matrix(&pairs, matrix, result, 16);
    else if (pairs.pitch == 32) gp_multiply_matrix(&pairs, matrix, result, 32);
    else if (pairs.pitch == 48) gp_multiply_matrix(&pairs, matrix, result, 48);
    else gp_multiply_matrix(&pairs, matrix, result, 64);
  }
  gp_workspace_close(&workspace);
}

OrtStatus *GP_EXTERN(gp_run_pairs)(gp_call *call) {
  const gp_pairs_parameters *pairs = call->kernel->parameters;
  const gp_view *source = gp_anchor_operand(call, 0);
  const int64_t *dims = source->shape.dims;
  if (source->shape.rank != 3 || dims[0] != pairs->width || dims[1] != pairs->rows)
    return gp_refuse(call, "the matrices of a product have the wrong shape");
  gp_view result = {.shape = {.rank = 2, .dims = {pairs->lefts.count, dims[2]}}};
  ORT_TRY(gp_allocate_output(call, 0, &result));
  gp_trace("pairs/picked");
  gp_pairs_plan p = {call, (const float *)source->data, (float *)result.data};
  const double products = (double)gp_size(&result.shape) * pairs->width;
  const int64_t tasks = gp_task_count(call, products / GP_TASK_PRODUCTS);
  return gp_in_parallel(call, (gp_job){gp_multiply_items, &p, dims[2], tasks});
}
