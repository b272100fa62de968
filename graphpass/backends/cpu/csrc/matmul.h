/* A tensor times a matrix of constant weights, which the model stores in panels. */
#pragma once

#include "epilogue.h"
#include "tile.h"

enum { GP_BLOCK_ROWS = 128, GP_BLOCK_COLUMNS = 256, GP_BLOCK_DEPTH = 512 };

typedef struct {
  gp_epilogue epilogue;
  const float *left, *weights;
  gp_shape shape;
  int64_t rows, depth, columns;
  int64_t block_rows, block_columns, block_depth;
  int64_t blocks;
  bool runs_backwards;
} gp_matmul;

static void gp_matmul_block(const gp_matmul *m, int64_t row, int64_t column, float *block) {
  int64_t rows = gp_smaller(m->block_rows, m->rows - row);
  int64_t columns = gp_smaller(m->block_columns, m->columns - column);
  int64_t panels = gp_round_up(columns, GP_PANEL), pitch = panels | GP_PANEL; /* odd, in cache lines */
  const float *weights = m->weights + column * m->depth;
  gp_ahead ahead;
  gp_start_ahead(&ahead);
  gp_expect_operands(&m->epilogue, &ahead, row * m->columns + column, (gp_region){NULL, columns, rows, m->columns, 1});
  if (ahead.count) gp_spread_over(&ahead, gp_divide_up(rows * panels, GP_TILE_ROWS * GP_TILE_PANELS * GP_PANEL));
  for (int64_t k = 0, depth; k < m->depth; k += depth) {
    depth = gp_smaller(m->block_depth, m->depth - k);
    gp_product p = {m->left + row * m->depth + k, m->depth, weights + k * GP_PANEL, m->depth * GP_PANEL,
                    depth, block, pitch, k > 0, k + depth == m->depth ? &ahead : NULL};
    gp_multiply(&p, rows, columns, k + depth < m->depth ? p.right + depth * GP_PANEL : weights + panels * m->depth);
  }

  /* The rows are no box of the leading axes, so the view spans them all. */
  gp_view tile = {(char *)(block - row * pitch), sizeof(float), m->shape};
  tile.shape.dims[0] = pitch;
  gp_make_contiguous(&tile);
  tile.shape.dims[0] = columns;
  int64_t start[GP_MAX_RANK] = {column};
  gp_finish_tile(&m->epilogue, &tile, start, row * columns, (row + rows) * columns);
}

static void gp_matmul_blocks(void *argument, int64_t first, int64_t end) {
  gp_matmul *m = argument;
  gp_scratch scratch;
  float *block = gp_reserve(&m->epilogue, &scratch, m->block_rows * (m->block_columns | GP_PANEL));
  int64_t across = gp_divide_up(m->columns, m->block_columns);
  for (int64_t turn = first; block && turn < end; turn++) {
    int64_t number = m->runs_backwards ? m->blocks - 1 - turn : turn;
    gp_matmul_block(m, number / across * m->block_rows, number % across * m->block_columns, block);
  }
  free(scratch.heap);
}

OrtStatus *GP_EXTERN(gp_run_matmul)(gp_call *call) {
  const gp_view *left = gp_operand_of_product(call, 0), *weights = gp_operand_of_product(call, 1);
  gp_matmul m = {0};
  m.depth = call->kernel->matmul.depth, m.columns = call->kernel->matmul.columns;
  m.runs_backwards = call->kernel->matmul.runs_backwards;
  if (left->shape.rank == 0 || left->shape.dims[0] != m.depth ||
      gp_size(&weights->shape) != m.depth * gp_round_up(m.columns, GP_PANEL))
    return gp_refuse(call, "the operands of a MatMul do not fit");
  m.shape = left->shape, m.shape.dims[0] = m.columns;
  m.rows = gp_size(&left->shape) / m.depth;
  ORT_TRY(gp_start_epilogue(call, &m.epilogue, &m.shape));
  m.left = (float *)left->data, m.weights = (float *)weights->data;

  /* With few rows the time goes into reading the weights, not into multiplying. */
  int64_t tasks = gp_task_count(call, (double)gp_larger(m.rows, 4) * m.depth * m.columns / GP_TASK_PRODUCTS);
  if (m.rows > 0) {
    m.block_rows = gp_smaller(gp_part_size(m.rows, GP_BLOCK_ROWS, GP_TILE_ROWS), m.rows);
    m.block_depth = gp_part_size(m.depth, m.rows > GP_TILE_ROWS ? GP_BLOCK_DEPTH : 4 * GP_BLOCK_DEPTH, GP_UNROLL);
    int64_t down = gp_divide_up(m.rows, m.block_rows);
    int64_t most = gp_smaller(GP_BLOCK_COLUMNS, gp_divide_up(m.columns, gp_divide_up(tasks, down)));
    m.block_columns = gp_part_size(m.columns, most, GP_WIDEST(m.rows) * GP_PANEL);
    m.blocks = down * gp_divide_up(m.columns, m.block_columns);
  }
  return gp_run_product(&m.epilogue, (gp_job){gp_matmul_blocks, &m, m.blocks, tasks});
}
