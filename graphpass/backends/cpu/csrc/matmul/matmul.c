/* The result is cut into blocks that stay in the cache. A task computes a block, a slice of the
 * depth at a time, and then runs the epilogue on it. Where that is no more than a bias and a Relu,
 * the microkernel does it in registers, and writes to the output itself. */
#include "matmul/matmul.h"

#include "gemm/gemm.h"
#include "loops/epilogue.h"
#include "loops/workspace.h"

enum { GP_BLOCK_ROWS = 128, GP_BLOCK_COLUMNS = 256, GP_SLICE_DEPTH = 512 };
/* For a smaller result, prefetching costs more than it saves. */
enum { GP_PREFETCHED_FLOATS = 1 << 18 };

typedef struct {
  gp_epilogue epilogue;
  const float *left, *weights;
  gp_shape shape; /* of the result */
  int64_t rows, depth, columns;
  int64_t block_rows, block_columns, slice_depth;
  int64_t blocks;
  bool runs_backwards;
  float *output;              /* NULL unless the microkernel can do the epilogue */
  const float *bias, *bounds; /* what it then applies, or NULL */
} gp_matmul_plan;

typedef struct {
  int64_t row, rows, column, columns;
} gp_block;

/* The last slice of the depth also applies the bias and the bounds of `p`. */
static void gp_multiply_block(const gp_matmul_plan *m, gp_block b, gp_gemm_args p) {
  const int64_t padded = gp_round_up(b.columns, GP_PANEL);
  const float *weights = m->weights + b.column * m->depth, *bias = p.bias, *bounds = p.bounds;
  gp_prefetcher prefetcher;
  gp_prefetch_reset(&prefetcher);
  gp_footprint footprint = {
      .length = b.columns, .rows = b.rows, .row_stride = m->columns, .planes = 1};
  if (m->rows * m->columns > GP_PREFETCHED_FLOATS)
    gp_prefetch_operands(&m->epilogue, &prefetcher, b.row * m->columns + b.column, footprint);
  if (prefetcher.count)
    gp_prefetch_set_rate(&prefetcher,
                         gp_divide_up(b.rows * padded, GP_GEMM_ROWS * GP_GEMM_PANELS * GP_PANEL));
  p.left_stride = m->depth;
  p.panel_stride = m->depth * GP_PANEL;
  for (int64_t k = 0; k < m->depth; k += p.depth) {
    p.depth = gp_smaller(m->slice_depth, m->depth - k);
    bool is_last = k + p.depth == m->depth;
    p.left = m->left + b.row * m->depth + k;
    p.right = weights + k * GP_PANEL;
    p.accumulates = k > 0;
    p.bias = is_last ? bias : NULL;
    p.bounds = is_last ? bounds : NULL;
    p.prefetcher = is_last && prefetcher.count ? &prefetcher : NULL;
    const float *after = is_last ? weights + padded * m->depth : p.right + p.depth * GP_PANEL;
    gp_gemm(&p, b.rows, b.columns, after);
  }
}

static void gp_direct_block(const gp_matmul_plan *m, gp_block b) {
  gp_trace("matmul/direct");
  gp_gemm_args p = {
      .result = m->output + b.row * m->columns + b.column,
      .result_stride = m->columns,
      .bias = m->bias ? m->bias + b.column : NULL,
      .bounds = m->bounds,
  };
  gp_multiply_block(m, b, p);
}

static void gp_buffered_block(const gp_matmul_plan *m, gp_block b, float *buffer) {
  const int64_t pitch = gp_odd_lines(b.columns);
  gp_multiply_block(m, b, (gp_gemm_args){.result = buffer, .result_stride = pitch});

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
  gp_matmul_plan *m = argument;
  float *block;
  int64_t floats = gp_is_direct(m, m->columns) ? 0 : m->block_rows * gp_odd_lines(m->block_columns);
  gp_buffer buffer = {.pointer = &block, .floats = floats};
  gp_workspace workspace;
  if (!gp_workspace_open(&workspace, &buffer, 1)) {
    m->epilogue.is_out_of_memory = true;
    return;
  }
  gp_trace(m->runs_backwards ? "matmul/backwards" : "matmul/forwards");
  int64_t across = gp_divide_up(m->columns, m->block_columns);
  for (int64_t turn = first; turn < end; turn++) {
    int64_t number = m->runs_backwards ? m->blocks - 1 - turn : turn;
    gp_block b = {.row = number / across * m->block_rows,
                  .column = number % across * m->block_columns};
    b.rows = gp_smaller(m->block_rows, m->rows - b.row);
    b.columns = gp_smaller(m->block_columns, m->columns - b.column);
    if (gp_is_direct(m, b.columns)) gp_direct_block(m, b);
    else gp_buffered_block(m, b, block);
  }
  gp_workspace_close(&workspace);
}

static void gp_plan_blocks(gp_matmul_plan *m, int64_t tasks) {
  m->block_rows = gp_smaller(gp_part_size(m->rows, GP_BLOCK_ROWS, GP_GEMM_ROWS), m->rows);
  /* A single row of tiles reads each panel once, so a slice need not stay in the cache. */
  int64_t deepest = m->rows > GP_GEMM_ROWS ? GP_SLICE_DEPTH : 4 * GP_SLICE_DEPTH;
  m->slice_depth = gp_part_size(m->depth, deepest, GP_UNROLL);
  int64_t down = gp_divide_up(m->rows, m->block_rows);
  int64_t widest =
      gp_smaller(GP_BLOCK_COLUMNS, gp_divide_up(m->columns, gp_divide_up(tasks, down)));
  m->block_columns = gp_part_size(m->columns, widest, GP_WIDEST(m->rows) * GP_PANEL);
  m->blocks = down * gp_divide_up(m->columns, m->block_columns);
}

/* What the epilogue adds is a bias only if it turns out to be one row. */
static void gp_plan_direct_writes(gp_matmul_plan *m, const gp_call *call) {
  static const float relu[] = {0, INFINITY};
  const gp_matmul_parameters *matmul = call->kernel->parameters;
  if (!matmul->is_plain || !gp_same_shape(&call->stores[0].shape, &m->shape)) return;
  if (matmul->adds) {
    const gp_view *bias = &call->loads[1 - gp_anchor_load(call->kernel)];
    if (gp_size(&bias->shape) != m->columns || bias->shape.rank == 0 ||
        bias->shape.dims[0] != m->columns)
      return;
    m->bias = (const float *)bias->data;
  }
  m->bounds = matmul->has_relu ? relu : NULL;
  m->output = (float *)call->stores[0].data;
}

OrtStatus *GP_EXTERN(gp_run_matmul)(gp_call *call) {
  const gp_matmul_parameters *matmul = call->kernel->parameters;
  const gp_view *left = gp_anchor_operand(call, 0), *weights = gp_anchor_operand(call, 1);
  if (left->shape.rank == 0 || left->shape.dims[0] != matmul->depth ||
      gp_size(&weights->shape) != matmul->depth * gp_round_up(matmul->columns, GP_PANEL))
    return gp_refuse(call, "the operands of a MatMul do not fit");
  gp_matmul_plan m = {
      .shape = left->shape,
      .rows = gp_size(&left->shape) / matmul->depth,
      .depth = matmul->depth,
      .columns = matmul->columns,
      .runs_backwards = matmul->runs_backwards,
  };
  m.shape.dims[0] = m.columns;
  ORT_TRY(gp_start_epilogue(call, &m.epilogue, &m.shape));
  m.left = (const float *)left->data;
  m.weights = (const float *)weights->data;
  gp_plan_direct_writes(&m, call);

  /* With few rows the time goes into reading the weights, not into multiplying. */
  double products = (double)gp_larger(m.rows, 4) * m.depth * m.columns;
  int64_t tasks = gp_task_count(call, products / GP_TASK_PRODUCTS);
  if (m.rows > 0) gp_plan_blocks(&m, tasks);
  gp_job job = {.run = gp_matmul_blocks, .argument = &m, .items = m.blocks, .tasks = tasks};
  return gp_run_with_epilogue(&m.epilogue, job);
}
