/* The result of a product is cut into blocks that stay in the cache. A task computes a block, and
 * then runs the epilogue on it. Where that is no more than a bias and a Relu, the microkernel does
 * it in registers, and writes to the output itself. */
#pragma once

#include "loops/epilogue.h"
#include "loops/workspace.h"
#include "product/product.h"

enum { GP_BLOCK_ROWS = 128, GP_BLOCK_COLUMNS = 256, GP_SLICE_DEPTH = 512 };
enum { GP_CACHED_ROW_FLOATS = 1 << 17 }; /* so many stay in the level 2 cache */
enum { GP_MAX_STREAMED_ROWS = 8 };       /* for more, it pays to write the weights out as floats */
enum { GP_WIDENED_FLOATS = GP_STRIP * (GP_SLICE_DEPTH + GP_UNROLL) };

_Static_assert((int)GP_MAX_STREAMED_ROWS >= GP_GEMM_ROWS,
               "fewer rows fill no tile, and get slices deeper than the scratch");

typedef struct {
  int64_t row, rows, column, columns;
} gp_result_block;

typedef struct gp_matmul_plan gp_matmul_plan;

struct gp_matmul_plan {
  /* Computes a block into the result of `p`, whose bias and bounds it applies. */
  void (*multiply)(const gp_matmul_plan *, gp_result_block, gp_gemm_args *p, float *scratch);
  gp_packing packing;
  int64_t scratch_floats;
  gp_epilogue epilogue;
  const void *left, *weights;
  gp_shape shape; /* of the result */
  int64_t rows, depth, columns;
  int64_t block_rows, block_columns, slice_depth;
  int64_t blocks;
  bool runs_backwards;
  float *output;              /* NULL unless the microkernel can do the epilogue */
  const float *bias, *bounds; /* what it then applies, or NULL */
};

/* Returns NULL for a small result, for which prefetching costs more than it saves. */
static gp_prefetcher *gp_prefetch_epilogue(const gp_matmul_plan *m, gp_result_block b,
                                           gp_prefetcher *prefetcher) {
  enum { GP_PREFETCHED_FLOATS = 1 << 18 };
  if (m->rows * m->columns <= GP_PREFETCHED_FLOATS || !m->epilogue.dense_count) return NULL;
  const gp_footprint footprint = {
      .length = b.columns, .rows = b.rows, .row_stride = m->columns, .planes = 1};
  const int64_t results = b.rows * gp_round_up(b.columns, GP_PANEL);
  gp_prefetch_reset(prefetcher);
  gp_prefetch_operands(&m->epilogue, prefetcher, b.row * m->columns + b.column, footprint);
  gp_prefetch_set_rate(prefetcher, gp_divide_up(results, GP_GEMM_ROWS * GP_STRIP));
  return prefetcher;
}

/* Multiplies the block's rows, unless `p` has others, by its panels. */
static void gp_run_block(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args *p) {
  const gp_packing *f = &m->packing;
  gp_prefetcher prefetcher;
  p->product = f->product;
  if (!p->left) p->left = (const float *)m->left + b.row * f->row_words;
  p->left_stride = f->row_words;
  p->right = (const float *)m->weights + b.column / GP_PANEL * f->panel_words;
  p->panel_stride = f->panel_words;
  p->depth = f->depth;
  p->prefetcher = gp_prefetch_epilogue(m, b, &prefetcher);
  gp_gemm(p, b.rows, b.columns, p->right + gp_divide_up(b.columns, GP_PANEL) * f->panel_words);
}

/* Rounded rows are in the scratch. Other products may widen their weights into it. */
static void gp_multiply_block(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args *p,
                              float *scratch) {
  const gp_product *product = m->packing.product;
  p->details = &m->packing;
  p->slice = m->slice_depth;
  if (product->widen && b.rows > GP_MAX_STREAMED_ROWS) p->widened = scratch;
  if (gp_is_quantized(product)) {
    gp_trace(product->matmul_variant);
    p->left = scratch;
  }
  gp_run_block(m, b, p);
}

static void gp_direct_block(const gp_matmul_plan *m, gp_result_block b, float *scratch) {
  gp_trace("matmul/direct");
  gp_gemm_args p = {
      .result = m->output + b.row * m->columns + b.column,
      .result_stride = m->columns,
      .bias = m->bias ? m->bias + b.column : NULL,
      .bounds = m->bounds,
  };
  m->multiply(m, b, &p, scratch);
}

static void gp_buffered_block(const gp_matmul_plan *m, gp_result_block b, float *buffer,
                              float *scratch) {
  const int64_t pitch = gp_odd_lines(b.columns);
  m->multiply(m, b, &(gp_gemm_args){.result = buffer, .result_stride = pitch}, scratch);

  /* The rows are no box of the leading axes, so the view spans them all. Only these are read. */
  uintptr_t row_zero = (uintptr_t)buffer - b.row * pitch * sizeof(float);
  gp_view view = {.data = (char *)row_zero, .item_bytes = sizeof(float), .shape = m->shape};
  view.shape.dims[0] = pitch;
  gp_make_contiguous(&view);
  view.shape.dims[0] = b.columns;
  int64_t start[GP_MAX_RANK] = {b.column};
  gp_finish_block(&m->epilogue, &view, start, b.row * b.columns, (b.row + b.rows) * b.columns);
}

/* The microkernel would write past the end of a row that ends within a vector. */
static bool gp_is_direct(const gp_matmul_plan *m, int64_t columns) {
  return m->output && columns % GP_COLUMN_UNIT == 0;
}

static void gp_matmul_blocks(void *argument, int64_t first, int64_t end) {
  const gp_matmul_plan *m = argument;
  const gp_packing *f = &m->packing;
  float *block, *scratch;
  int64_t floats = gp_is_direct(m, m->columns) ? 0 : m->block_rows * gp_odd_lines(m->block_columns);
  const gp_buffer buffers[] = {{&block, floats}, {&scratch, m->scratch_floats}};
  gp_workspace workspace;
  if (!gp_workspace_require(m->epilogue.call, &workspace, buffers, GP_COUNT_OF(buffers))) return;
  int64_t across = gp_divide_up(m->columns, m->block_columns);
  for (int64_t turn = first, loaded = -1; turn < end; turn++) {
    int64_t number = m->runs_backwards ? m->blocks - 1 - turn : turn;
    gp_result_block b = {.row = number / across * m->block_rows,
                         .column = number % across * m->block_columns};
    b.rows = gp_smaller(m->block_rows, m->rows - b.row);
    b.columns = gp_smaller(m->block_columns, m->columns - b.column);
    /* A task rounds its rows once for all the blocks that have them. */
    if (f->product->round_rows && b.row != loaded)
      f->product->round_rows(scratch, (const float *)m->left + b.row * m->depth, m->depth, b.rows,
                             f);
    loaded = b.row;
    if (gp_is_direct(m, b.columns)) gp_direct_block(m, b, scratch);
    else gp_buffered_block(m, b, block, scratch);
  }
  gp_workspace_close(&workspace);
}

static void gp_plan_blocks(gp_matmul_plan *m, int64_t tasks) {
  int64_t tallest = GP_BLOCK_ROWS;
  /* Each block widens its weights anew. One with no buffer can be as tall as the cache allows. */
  if (m->packing.product->widen && gp_is_direct(m, m->columns)) {
    const int64_t share = gp_divide_up(m->rows, tasks);
    const int64_t cached = gp_larger(GP_CACHED_ROW_FLOATS / m->depth, GP_BLOCK_ROWS);
    tallest = gp_larger(tallest, gp_part_size(share, cached, GP_GEMM_ROWS));
  }
  m->block_rows = gp_smaller(gp_part_size(m->rows, tallest, GP_GEMM_ROWS), m->rows);
  /* A single row of tiles reads each panel once, so a slice need not stay in the cache. */
  int64_t deepest = m->rows > GP_GEMM_ROWS ? GP_SLICE_DEPTH : 4 * GP_SLICE_DEPTH;
  m->slice_depth = gp_part_size(m->depth, deepest, GP_UNROLL);
  int64_t down = gp_divide_up(m->rows, m->block_rows);
  int64_t widest =
      gp_smaller(GP_BLOCK_COLUMNS, gp_divide_up(m->columns, gp_divide_up(tasks, down)));
  const gp_tiling *tiling = m->packing.product->tiling;
  const int64_t tile = tiling->widest[gp_smaller(m->rows, GP_MAX_TILE)] * tiling->unit;
  m->block_columns = gp_part_size(m->columns, widest, gp_round_up(tile, GP_PANEL));
  m->blocks = down * gp_divide_up(m->columns, m->block_columns);
}

/* Sets the sizes of a product of `left`. Returns false if that has another depth. */
static bool gp_size_product(gp_matmul_plan *m, const gp_view *left, int64_t depth,
                            int64_t columns) {
  if (left->shape.rank == 0 || left->shape.dims[0] != depth) return false;
  m->shape = left->shape;
  m->shape.dims[0] = m->columns = columns;
  m->rows = gp_size(&left->shape) / depth;
  m->depth = depth;
  return true;
}

/* Gives a product that has its sizes a number type. Returns whether the weights have as many bytes
 * as it will read. */
static bool gp_take_weights(gp_matmul_plan *m, const gp_call *call, const gp_product *product,
                            const gp_view *weights) {
  const int64_t rows = gp_smaller(m->rows, gp_round_up(GP_BLOCK_ROWS, GP_GEMM_ROWS));
  m->multiply = gp_multiply_block;
  m->packing = gp_packing_for(product, call->state, m->depth);
  m->scratch_floats = product->widen && rows > GP_MAX_STREAMED_ROWS
                          ? GP_WIDENED_FLOATS
                          : gp_rounded_floats(&m->packing, rows);
  const int64_t words = gp_divide_up(m->columns, GP_PANEL) * m->packing.panel_words;
  return gp_find_factors(&m->packing, weights, words);
}

/* Returns the job that computes every block. */
static gp_job gp_matmul_job(gp_matmul_plan *m, const gp_call *call) {
  /* With few rows the time goes into reading the weights, not into multiplying. */
  double products = (double)gp_larger(m->rows, 4) * m->depth * m->columns;
  int64_t tasks = gp_task_count(call, products / GP_TASK_PRODUCTS);
  if (m->rows > 0) gp_plan_blocks(m, tasks);
  return (gp_job){.run = gp_matmul_blocks, .argument = m, .items = m->blocks, .tasks = tasks};
}
