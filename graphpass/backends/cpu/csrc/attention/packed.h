/* For many queries, a task packs the key and the value of a head into panels. It then takes a block
 * at a time through both products, so only that block's scores are ever in memory. */
#pragma once

#include "attention/softmax.h"
#include "simd/shuffle.h"

enum {
  GP_QUERY_BLOCK = 48,  /* each pass over the packed key and value serves this many queries */
  GP_PACKED_KEYS = 512, /* the largest chunk */
  GP_PACKED_BAND = 4,   /* the rows that are packed side by side */
};

_Static_assert(GP_QUERY_BLOCK % GP_GEMM_ROWS == 0, "a block of queries is whole tiles");

/* Packs any part of one panel, an item at a time. Columns that the matrix lacks become 0. */
static void gp_pack_edge(float *to, const float *from, const gp_operand *operand, int64_t rows,
                         int64_t columns) {
  const int64_t down = gp_step(operand, 1), across = gp_step(operand, 0);
  for (int64_t r = 0; r < rows; r++, to += GP_PANEL, from += down) {
    memset(to, 0, GP_PANEL * sizeof(float));
    gp_copy_floats(to, from, across, columns);
  }
}

/* The matrix is read along its dense lines, a band of them at a time. */
static void gp_pack_panels(float *panels, const float *matrix, const gp_operand *operand,
                           int64_t rows, int64_t columns) {
  const int64_t down = gp_step(operand, 1), across = gp_step(operand, 0);
  const int64_t whole = columns / GP_PANEL * GP_PANEL;
  int64_t done = 0;
  if (across == 1) {
    for (; done + GP_PACKED_BAND <= rows; done += GP_PACKED_BAND)
      for (int64_t c = 0; c < whole; c += GP_PANEL)
        GP_UNROLLED(n, GP_PACKED_BAND) {
          const float *from = matrix + (done + n) * down + c;
          GP_UNROLLED(v, GP_PANEL_VECTORS)
            gp_write(panels + c * rows + (done + n) * GP_PANEL + v * GP_LANES,
                     gp_read(from + v * GP_LANES));
        }
  } else if (down == 1) {
    done = rows / GP_LANES * GP_LANES;
    for (int64_t c = 0; c < whole; c += GP_LANES) {
      float *to = panels + c / GP_PANEL * GP_PANEL * rows + c % GP_PANEL;
      for (int64_t r = 0; r < done; r += GP_LANES) {
        gp_f32 square[GP_LANES];
        GP_UNROLLED(n, GP_LANES) square[n] = gp_read(matrix + (c + n) * across + r);
        gp_transpose_vectors(square);
        GP_UNROLLED(n, GP_LANES) gp_write(to + (r + n) * GP_PANEL, square[n]);
      }
    }
  }
  for (int64_t c = 0; done < rows && c < whole; c += GP_PANEL)
    gp_pack_edge(panels + c * rows + done * GP_PANEL, matrix + c * across + done * down, operand,
                 rows - done, GP_PANEL);
  if (whole < columns)
    gp_pack_edge(panels + whole * rows, matrix + whole * across, operand, rows, columns - whole);
}

/* With few keys, reading the queries and writing the results takes as long as the products. So the
 * block's results and the next block's queries are fetched meanwhile. */
static void gp_plan_prefetch(const gp_attention_plan *a, const gp_block *block,
                             gp_prefetcher *prefetcher) {
  gp_prefetch_reset(prefetcher);
  const int64_t next = block->index[1] + block->rows;
  const gp_operand *operands[] = {&a->query, &a->result};
  const int64_t first[] = {next, block->index[1]}, lengths[] = {a->depth, a->width};
  for (int k = 0; k < GP_COUNT_OF(operands); k++) {
    const int64_t down = gp_step(operands[k], 1);
    const gp_footprint rows = {
        .start = gp_matrix(a, operands[k], block->index) + first[k] * down,
        .length = gp_step(operands[k], 0) == 1 ? lengths[k] : 0,
        .rows = gp_smaller(block->rows, a->queries - first[k]),
        .row_stride = down,
        .planes = 1,
    };
    gp_prefetch_add(prefetcher, rows);
  }
  const int64_t tiles =
      block->rows * (a->keys + a->width) / (GP_GEMM_ROWS * GP_GEMM_PANELS * GP_PANEL);
  gp_prefetch_set_rate(prefetcher, gp_larger(tiles, 1));
}

/* Takes the block's queries through every chunk of the packed key and value. */
static void gp_attend_packed(const gp_attention_plan *a, gp_block *block, const float *key,
                             const float *value, float *mixed) {
  gp_softmax softmaxes[GP_QUERY_BLOCK], before[GP_QUERY_BLOCK];
  gp_prefetcher prefetcher;
  gp_plan_prefetch(a, block, &prefetcher);
  gp_gemm_args scoring = {
      .left = block->queries,
      .left_stride = a->depth,
      .panel_stride = a->depth * GP_PANEL,
      .depth = a->depth,
      .result = block->weights,
      .result_stride = a->scores_pitch,
      .prefetcher = &prefetcher,
  };
  gp_gemm_args mixing = {
      .left = block->weights,
      .left_stride = a->scores_pitch,
      .panel_stride = a->keys * GP_PANEL,
      .result = mixed,
      .result_stride = a->mixed_pitch,
      .prefetcher = &prefetcher,
  };
  gp_load_queries(a, block);
  for (int64_t r = 0; r < block->rows; r++) softmaxes[r] = gp_empty_softmax;
  const int64_t last_seen = a->extras.past + block->index[1] + block->rows;
  const int64_t keys = a->extras.is_causal ? gp_smaller(a->keys, last_seen) : a->keys;
  int64_t done = 0;
  do { /* Without keys, it runs once to write the zeros. */
    block->index[0] = done;
    block->keys = gp_smaller(a->chunk, keys - done);
    scoring.right = key + done * a->depth;
    mixing.right = value + done * GP_PANEL;
    mixing.depth = block->keys;
    mixing.accumulates = done > 0;
    gp_gemm(&scoring, block->rows, block->keys, mixing.right);
    if (done > 0) memcpy(before, softmaxes, sizeof before);
    gp_weigh(a, block, softmaxes);
    for (int64_t r = 0; done > 0 && r < block->rows; r++) {
      float factor = gp_rescaling(a, before[r], softmaxes[r].max);
      float *own = mixed + r * a->mixed_pitch;
      softmaxes[r].sum += before[r].sum * factor;
      for (int64_t i = 0; i < a->width; i += GP_LANES) gp_write(own + i, gp_read(own + i) * factor);
    }
    done += block->keys;
    gp_gemm(&mixing, block->rows, a->width, done < keys ? key + done * a->depth : key);
  } while (done < keys);
  for (int64_t r = 0; r < block->rows; r++)
    gp_store_result(a, block, r, mixed + r * a->mixed_pitch, softmaxes[r].sum);
}

static void gp_packed_blocks(void *argument, int64_t first, int64_t end) {
  gp_attention_plan *a = argument;
  const int64_t keys = gp_round_up(a->keys, GP_PANEL);
  const int64_t rows = gp_smaller(a->queries, GP_QUERY_BLOCK);
  gp_block block;
  float *key, *value, *mixed;
  const gp_buffer sizes[] = {
      {.pointer = &key, .floats = keys * a->depth},
      {.pointer = &value, .floats = keys * a->mixed_pitch},
      {.pointer = &block.weights, .floats = rows * a->scores_pitch},
      {.pointer = &block.scores, .floats = a->attention->has_score_ops * rows * a->scores_pitch},
      {.pointer = &mixed, .floats = rows * a->mixed_pitch},
      {.pointer = &block.queries, .floats = gp_round_up(rows * a->depth, GP_LANES)},
  };
  gp_workspace workspace;
  if (!gp_workspace_open(&workspace, sizes, GP_COUNT_OF(sizes))) {
    a->is_out_of_memory = true;
    return;
  }
  gp_shape grid = a->scores;
  grid.dims[0] = 1;
  grid.dims[1] = gp_divide_up(a->queries, GP_QUERY_BLOCK);
  const float *packed_key = NULL, *packed_value = NULL;
  for (int64_t item = first; item < end; item++) {
    gp_locate(block.index, &grid, item);
    block.index[1] *= GP_QUERY_BLOCK;
    block.rows = gp_smaller(GP_QUERY_BLOCK, a->queries - block.index[1]);
    const float *own_key = gp_matrix(a, &a->key, block.index);
    const float *own_value = gp_matrix(a, &a->value, block.index);
    if (own_key != packed_key) gp_pack_panels(key, own_key, &a->key, a->depth, a->keys);
    if (own_value != packed_value) gp_pack_panels(value, own_value, &a->value, a->keys, a->width);
    packed_key = own_key;
    packed_value = own_value;
    gp_attend_packed(a, &block, key, value, mixed);
  }
  gp_workspace_close(&workspace);
}

static OrtStatus *gp_run_packed(gp_attention_plan *a) {
  gp_trace(a->attention->has_score_ops ? "attention/scored" : "attention/plain");
  a->chunk = gp_part_size(gp_larger(a->keys, 1), GP_PACKED_KEYS, GP_PANEL);
  a->scores_pitch = gp_odd_lines(a->chunk);
  if (a->keys > a->chunk) gp_trace("attention/chunked");
  gp_job job = {
      .run = gp_packed_blocks,
      .argument = a,
      .items = a->heads * gp_divide_up(a->queries, GP_QUERY_BLOCK),
      .tasks = gp_attention_tasks(a),
  };
  return gp_in_parallel(a->call, job);
}
