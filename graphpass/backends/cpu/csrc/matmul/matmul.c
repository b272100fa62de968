/* The result is cut into blocks that stay in the cache. A task computes a block, a slice of the
 * depth at a time, and then runs the epilogue on it. */
#include "matmul/matmul.h"

#include "gemm/gemm.h"
#include "loops/epilogue.h"
#include "loops/workspace.h"

enum { GP_BLOCK_ROWS = 128, GP_BLOCK_COLUMNS = 256, GP_SLICE_DEPTH = 512 };

typedef struct {
  gp_epilogue epilogue;
  const float *left, *weights;
  gp_shape shape; /* of the result */
  int64_t rows, depth, columns;
  int64_t block_rows, block_columns, slice_depth;
  int64_t blocks;
  bool runs_backwards;
} gp_matmul_plan;

static void gp_matmul_block(const gp_matmul_plan *m, int64_t row, int64_t column, float *block) {
  int64_t rows = gp_smaller(m->block_rows, m->rows - row);
  int64_t columns = gp_smaller(m->block_columns, m->columns - column);
  int64_t padded = gp_round_up(columns, GP_PANEL), pitch = gp_odd_lines(columns);
  const float *weights = m->weights + column * m->depth;
  gp_prefetcher prefetcher;
  gp_prefetch_reset(&prefetcher);
  gp_region region = {.length = columns, .rows = rows, .row_stride = m->columns, .planes = 1};
  gp_prefetch_operands(&m->epilogue, &prefetcher, row * m->columns + column, region);
  if (prefetcher.count)
    gp_prefetch_set_rate(&prefetcher,
                         gp_divide_up(rows * padded, GP_GEMM_ROWS * GP_GEMM_PANELS * GP_PANEL));
  for (int64_t k = 0, depth; k < m->depth; k += depth) {
    depth = gp_smaller(m->slice_depth, m->depth - k);
    bool is_last = k + depth == m->depth;
    gp_gemm_args p = {
        .left = m->left + row * m->depth + k,
        .left_stride = m->depth,
        .right = weights + k * GP_PANEL,
        .panel_stride = m->depth * GP_PANEL,
        .depth = depth,
        .result = block,
        .result_stride = pitch,
        .accumulates = k > 0,
        .prefetcher = is_last ? &prefetcher : NULL,
    };
    gp_gemm(&p, rows, columns, is_last ? weights + padded * m->depth : p.right + depth * GP_PANEL);
  }

  /* The rows are no box of the leading axes, so the view spans them all. Only these are read. */
  uintptr_t row_zero = (uintptr_t)block - row * pitch * sizeof(float);
  gp_view view = {.data = (char *)row_zero, .item_bytes = sizeof(float), .shape = m->shape};
  view.shape.dims[0] = pitch;
  gp_make_contiguous(&view);
  view.shape.dims[0] = columns;
  int64_t start[GP_MAX_RANK] = {column};
  gp_finish_block(&m->epilogue, &view, start, row * columns, (row + rows) * columns);
}

static void gp_matmul_blocks(void *argument, int64_t first, int64_t end) {
  gp_matmul_plan *m = argument;
  float *block;
  gp_buffer buffer = {.pointer = &block, .floats = m->block_rows * gp_odd_lines(m->block_columns)};
  gp_workspace workspace;
  if (!gp_workspace_open(&workspace, &buffer, 1)) {
    m->epilogue.is_out_of_memory = true;
    return;
  }
  gp_trace(m->runs_backwards ? "matmul/backwards" : "matmul/forwards");
  int64_t across = gp_divide_up(m->columns, m->block_columns);
  for (int64_t turn = first; turn < end; turn++) {
    int64_t number = m->runs_backwards ? m->blocks - 1 - turn : turn;
    gp_matmul_block(m, number / across * m->block_rows, number % across * m->block_columns, block);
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

  /* With few rows the time goes into reading the weights, not into multiplying. */
  double products = (double)gp_larger(m.rows, 4) * m.depth * m.columns;
  int64_t tasks = gp_task_count(call, products / GP_TASK_PRODUCTS);
  if (m.rows > 0) gp_plan_blocks(&m, tasks);
  gp_job job = {.run = gp_matmul_blocks, .argument = &m, .items = m.blocks, .tasks = tasks};
  return gp_run_with_epilogue(&m.epilogue, job);
}
