/* For a few queries, packing would take longer than the products. So the key and the value are read
 * once, where they lie. Each chunk of keys gives a partial result, and these are merged in order.
 * So threads can share one head, and the result does not depend on how many there are. */
#pragma once

#include "attention/gemv.h"
#include "attention/softmax.h"

enum {
  GP_MAX_STREAMED_QUERIES = 8, /* more repay the packing */
  GP_STREAMED_KEYS = 2048,     /* the largest chunk */
};

typedef struct {
  gp_attention_plan *plan;
  gp_shape grid; /* the chunks, 1, and the batch axes */
  /* With several chunks, these have the partial results of each, for each query. */
  float *mixed;
  gp_softmax *softmaxes;
} gp_streaming;

static bool gp_is_dense_one_way(const gp_operand *matrix) {
  return gp_step(matrix, 0) == 1 || gp_step(matrix, 1) == 1;
}

static bool gp_should_stream(const gp_attention_plan *a) {
  return a->queries <= GP_MAX_STREAMED_QUERIES && a->keys > 0 && a->depth > 0 &&
         gp_is_dense_one_way(&a->key) && gp_is_dense_one_way(&a->value);
}

static void gp_attend_streamed(const gp_attention_plan *a, const gp_block *block, float *mixed,
                               gp_softmax *softmaxes) {
  const int64_t key_step = gp_step(&a->key, 0), value_step = gp_step(&a->value, 1);
  const float *key = gp_matrix(a, &a->key, block->index) + block->index[0] * key_step;
  const float *value = gp_matrix(a, &a->value, block->index) + block->index[0] * value_step;
  gp_gemv_args scoring = {
      .left = block->queries,
      .left_stride = a->depth,
      .rows = block->rows,
      .matrix = key,
      .down = gp_step(&a->key, 1),
      .across = key_step,
      .depth = a->depth,
      .columns = block->keys,
      .result = block->weights,
      .result_stride = a->scores_pitch,
  };
  gp_gemv_args mixing = {
      .left = block->weights,
      .left_stride = a->scores_pitch,
      .rows = block->rows,
      .matrix = value,
      .down = value_step,
      .across = gp_step(&a->value, 0),
      .depth = block->keys,
      .columns = a->width,
      .result = mixed,
      .result_stride = a->mixed_pitch,
  };
  for (int64_t r = 0; r < block->rows; r++) softmaxes[r] = gp_empty_softmax;
  gp_load_queries(a, block);
  gp_gemv(&scoring);
  gp_weigh(a, block, softmaxes);
  gp_gemv(&mixing);
}

static void gp_streamed_blocks(void *argument, int64_t first, int64_t end) {
  const gp_streaming *s = argument;
  gp_attention_plan *a = s->plan;
  const int64_t rows = a->queries;
  gp_block block = {.rows = rows};
  float *mixed;
  const gp_buffer sizes[] = {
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
  for (int64_t item = first; item < end; item++) {
    gp_locate(block.index, &s->grid, item);
    block.index[0] *= a->chunk;
    block.keys = gp_smaller(a->chunk, a->keys - block.index[0]);
    if (s->mixed) {
      const int64_t row = item * rows;
      gp_attend_streamed(a, &block, s->mixed + row * a->mixed_pitch, s->softmaxes + row);
      continue;
    }
    gp_softmax softmaxes[GP_MAX_STREAMED_QUERIES];
    gp_attend_streamed(a, &block, mixed, softmaxes);
    for (int64_t r = 0; r < rows; r++)
      gp_store_result(a, &block, r, mixed + r * a->mixed_pitch, softmaxes[r].sum);
  }
  gp_workspace_close(&workspace);
}

/* Adds up the partial results of one query of one head in the first of them, and stores that. */
static void gp_merge_chunks(const gp_streaming *s, int64_t head, int64_t query) {
  const gp_attention_plan *a = s->plan;
  const int64_t chunks = s->grid.dims[0];
  const int64_t first = head * chunks * a->queries + query, end = first + chunks * a->queries;
  float max = gp_empty_softmax.max, sum = 0, *total = s->mixed + first * a->mixed_pitch;
  for (int64_t row = first; row < end; row += a->queries)
    if (s->softmaxes[row].max > max) max = s->softmaxes[row].max;
  for (int64_t row = first; row < end; row += a->queries) {
    const float factor = gp_rescaling(a, s->softmaxes[row], max);
    const float *own = s->mixed + row * a->mixed_pitch;
    sum += s->softmaxes[row].sum * factor;
    for (int64_t i = 0; i < a->width; i += GP_LANES) {
      gp_f32 before = row == first ? gp_splat(0) : gp_read(total + i);
      gp_write(total + i, gp_fma(gp_read(own + i), gp_splat(factor), before));
    }
  }
  gp_block block;
  gp_locate(block.index, &s->grid, head * chunks);
  gp_store_result(a, &block, query, total, sum);
}

static OrtStatus *gp_run_streamed(gp_attention_plan *a) {
  gp_trace("attention/streamed");
  a->chunk = gp_part_size(a->keys, GP_STREAMED_KEYS, GP_LINE_FLOATS);
  a->scores_pitch = gp_odd_lines(a->chunk);
  gp_streaming s = {.plan = a, .grid = a->scores};
  s.grid.dims[0] = gp_divide_up(a->keys, a->chunk);
  s.grid.dims[1] = 1;
  gp_job job = {
      .run = gp_streamed_blocks,
      .argument = &s,
      .items = gp_size(&s.grid),
      .tasks = gp_attention_tasks(a),
  };
  if (s.grid.dims[0] == 1) return gp_in_parallel(a->call, job);

  gp_trace("attention/chunked");
  const int64_t rows = job.items * a->queries;
  s.mixed = malloc(rows * (a->mixed_pitch * sizeof(float) + sizeof(gp_softmax)));
  if (!s.mixed) return gp_out_of_memory(a->call);
  s.softmaxes = (gp_softmax *)(s.mixed + rows * a->mixed_pitch);
  OrtStatus *status = gp_in_parallel(a->call, job);
  if (!status && !a->is_out_of_memory)
    for (int64_t head = 0; head < a->heads; head++)
      for (int64_t query = 0; query < a->queries; query++) gp_merge_chunks(&s, head, query);
  free(s.mixed);
  return status;
}
