/* A tensor times a matrix of constant weights, which the model stores in panels. */
#pragma once

#include "epilogue.h"
#include "tile.h"

enum { GP_BLOCK_ROWS = 128, GP_BLOCK_COLUMNS = 384, GP_BLOCK_DEPTH = 768 };

typedef struct {
  gp_epilogue epilogue;
  const float *left, *weights;
  gp_shape shape;
  int64_t rows, depth, columns;
  int64_t block_rows, block_columns, block_depth;
} gp_matmul;

/* Weights come from memory once and are then used for every row, so each tile fetches its share
 * of the panels that come next: `next` is the first of them. */
static void gp_multiply_strip(gp_product *p, int64_t rows, int64_t column, int width,
                              const float *next) {
  const int panels = gp_divide_up(GP_TILE_COLUMNS, GP_PANEL);
  int64_t shares = gp_larger(rows / GP_TILE_ROWS / panels, 1);
  p->prefetch_step = gp_divide_up(GP_PANEL * sizeof(float), shares);
  for (int64_t row = 0, height, tile = 0; row < rows; row += height, tile++) {
    height = gp_next_height(rows - row);
    p->prefetch = (const char *)(next + tile % panels * p->panel_stride);
    p->prefetch += tile / panels % shares * p->depth * p->prefetch_step;
    gp_tiles[0][height][width](p, row, column);
  }
}

static void gp_matmul_task(void *argument, size_t task) {
  gp_matmul *m = argument;
  int64_t across = gp_divide_up(m->columns, m->block_columns);
  int64_t row = task / across * m->block_rows, column = task % across * m->block_columns;
  int64_t rows = gp_smaller(m->block_rows, m->rows - row);
  int64_t columns = gp_smaller(m->block_columns, m->columns - column);
  int64_t pitch = gp_round_up(columns, GP_PANEL);
  float *block = gp_scratch(&m->epilogue, rows * pitch);
  if (!block) return;

  gp_product p = {.left_stride = m->depth, .panel_stride = m->depth * GP_PANEL};
  const float *weights = m->weights + column * m->depth;
  for (int64_t k = 0; k < m->depth; k += p.depth) {
    p.left = m->left + row * m->depth + k;
    p.right = weights + k * GP_PANEL;
    p.depth = gp_smaller(m->block_depth, m->depth - k);
    p.result = block, p.result_stride = pitch, p.accumulates = k > 0;
    bool is_last = k + p.depth == m->depth;
    const float *after = is_last ? weights + pitch * m->depth : p.right + p.depth * GP_PANEL;
    for (int64_t c = 0, width; c < columns; c += width * GP_LANES) {
      width = gp_next_width(rows, columns - c);
      int64_t next = gp_round_up(c + width * GP_LANES, GP_PANEL);
      gp_multiply_strip(&p, rows, c, width, next < columns ? p.right + next * m->depth : after);
    }
  }

  /* The rows are no box of the leading axes, so the view spans them all. */
  gp_view tile = {(char *)(block - row * pitch), sizeof(float), m->shape};
  tile.shape.dims[0] = pitch;
  gp_make_contiguous(&tile);
  tile.shape.dims[0] = columns;
  int64_t start[GP_MAX_RANK] = {column};
  gp_finish_tile(&m->epilogue, &tile, start, row * columns, (row + rows) * columns);
  free(block);
}

OrtStatus *GP_EXTERN(gp_run_matmul)(gp_call *call) {
  const gp_view *left = gp_operand_of_product(call, 0), *weights = gp_operand_of_product(call, 1);
  gp_matmul m = {.left = (float *)left->data, .weights = (float *)weights->data};
  m.depth = call->kernel->matmul.depth, m.columns = call->kernel->matmul.columns;
  if (left->shape.rank == 0 || left->shape.dims[0] != m.depth ||
      gp_size(&weights->shape) != m.depth * gp_round_up(m.columns, GP_PANEL))
    return gp_refuse(call, "the operands of a MatMul do not fit");
  m.shape = left->shape, m.shape.dims[0] = m.columns;
  m.rows = gp_size(&left->shape) / m.depth;

  int64_t tasks = 0;
  if (m.rows > 0) {
    /* With few rows the time goes into reading the weights, not into multiplying. */
    double work = (double)gp_larger(m.rows, GP_TILE_ROWS) * m.depth * m.columns;
    int64_t wanted = gp_task_count(call, work / GP_TASK_PRODUCTS);
    m.block_rows = gp_part_size(m.rows, GP_BLOCK_ROWS, GP_TILE_ROWS);
    m.block_depth = gp_part_size(m.depth, GP_BLOCK_DEPTH, 1);
    int64_t down = gp_divide_up(m.rows, m.block_rows);
    int64_t most = GP_BLOCK_ROWS * GP_BLOCK_COLUMNS / m.block_rows;
    most = gp_smaller(most, gp_divide_up(m.columns, gp_divide_up(wanted, down)));
    m.block_columns = gp_part_size(m.columns, most, m.rows > 1 ? 3 * GP_PANEL : 8 * GP_PANEL);
    tasks = down * gp_divide_up(m.columns, m.block_columns);
  }
  return gp_run_product(call, &m.epilogue, &m.shape, gp_matmul_task, tasks, &m);
}
