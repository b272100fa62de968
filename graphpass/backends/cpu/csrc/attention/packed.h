/* For many queries, a task packs the key and the value of a head into panels. It then takes a block
 * at a time through both products, so only that block's scores are ever in memory. */
#pragma once

#include "attention/panels.h"
#include "attention/spans.h"

enum { GP_PACKED_KEYS = 512 }; /* the largest chunk */

_Static_assert(GP_QUERY_BLOCK % GP_GEMM_ROWS == 0, "a block of queries is whole tiles");

/* With few keys, reading the queries and writing the results takes as long as the products. So the
 * block's results and the next block's queries are fetched meanwhile. */
static void gp_plan_prefetch(const gp_attention_plan *a, const gp_block *block, int64_t keys,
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
  const int64_t tiles = block->rows * (keys + a->width) / (GP_GEMM_ROWS * GP_STRIP);
  gp_prefetch_set_rate(prefetcher, gp_larger(tiles, 1));
}

/* Takes the block's queries through a span of the packed key and value, a chunk at a time. If
 * it `continues`, it adds to what other spans have left. */
static void gp_attend_span(const gp_attention_plan *a, gp_block *block, const gp_panels *panels,
                           gp_span span, bool continues, float *mixed, gp_softmax *softmaxes) {
  gp_packing key = gp_key_packing(a);
  key.factors = panels->query_factors;
  const int64_t key_lines = key.panel_words / GP_PANEL;
  gp_softmax before[GP_QUERY_BLOCK];
  gp_prefetcher prefetcher;
  gp_plan_prefetch(a, block, span.end - span.first, &prefetcher);
  gp_gemm_args scoring = {
      .left = block->queries,
      .left_stride = a->depth,
      .panel_stride = key.panel_words,
      .result = block->weights,
      .result_stride = a->scores_pitch,
      .prefetcher = &prefetcher,
  };
  gp_gemm_args mixing = {
      .left = block->weights,
      .left_stride = a->scores_pitch,
      .panel_stride = gp_value_lines(a, a->keys) * GP_PANEL,
      .result = mixed,
      .result_stride = a->mixed_pitch,
      .prefetcher = &prefetcher,
  };
  for (int64_t r = 0; !continues && r < block->rows; r++) softmaxes[r] = gp_empty_softmax;
  int64_t done = span.first;
  do { /* Without keys, it runs once to write the zeros. */
    block->index[0] = done;
    block->keys = gp_smaller(a->chunk, span.end - done);
    scoring.right = panels->key + done * key_lines;
    mixing.right = panels->value + gp_value_lines(a, done) * GP_PANEL;
    mixing.accumulates = continues || done > span.first;
    gp_multiply_panels(panels, scoring, &key, block->rows, block->keys, mixing.right);
    if (mixing.accumulates) memcpy(before, softmaxes, sizeof before);
    gp_weigh(a, block, softmaxes);
    for (int64_t r = 0; mixing.accumulates && r < block->rows; r++) {
      float factor = gp_rescaling(a, before[r], softmaxes[r].max);
      float *own = mixed + r * a->mixed_pitch;
      softmaxes[r].sum += before[r].sum * factor;
      for (int64_t i = 0; i < a->width; i += GP_LANES) gp_write(own + i, gp_read(own + i) * factor);
    }
    gp_packing value = gp_value_packing(a, block->keys);
    value.factors = panels->weight_factors + done;
    done += block->keys;
    const float *after = panels->key + (done < span.end ? done : span.first) * key_lines;
    gp_multiply_panels(panels, mixing, &value, block->rows, a->width, after);
  } while (done < span.end);
}

/* Adds the keys outside the span after all. A rounded value can only start with a chunk. */
static void gp_attend_rest(const gp_attention_plan *a, gp_block *block, const gp_panels *panels,
                           gp_span span, float *mixed, gp_softmax *softmaxes) {
  const gp_span all = {0, a->keys}, before = {0, span.first}, after = {span.end, a->keys};
  if (gp_rounds(a)) return gp_attend_span(a, block, panels, all, false, mixed, softmaxes);
  if (before.first < before.end) gp_attend_span(a, block, panels, before, true, mixed, softmaxes);
  if (after.first < after.end) gp_attend_span(a, block, panels, after, true, mixed, softmaxes);
}

static void gp_attend_packed(const gp_attention_plan *a, gp_block *block, const gp_panels *panels,
                             float *mixed) {
  gp_softmax softmaxes[GP_QUERY_BLOCK];
  float least;
  gp_load_queries(a, block);
  gp_span span = gp_span_of(a, block, panels, &least);
  /* The scales of a rounded value lie at the start of each chunk. */
  if (gp_rounds(a)) span.first -= span.first % a->chunk;
  if (a->product->is_rotated) span.end = gp_smaller(gp_round_up(span.end, a->chunk), a->keys);
  gp_attend_span(a, block, panels, span, false, mixed, softmaxes);
  if (a->spans && span.end - span.first < a->keys) {
    bool outweighs_hidden = true;
    for (int64_t r = 0; r < block->rows; r++) outweighs_hidden &= softmaxes[r].max >= least;
    if (outweighs_hidden) gp_trace("attention/skipped");
    else gp_attend_rest(a, block, panels, span, mixed, softmaxes);
  }
  for (int64_t r = 0; r < block->rows; r++)
    gp_store_result(a, block, r, mixed + r * a->mixed_pitch, softmaxes[r].sum);
}

static void gp_packed_blocks(void *argument, int64_t first, int64_t end) {
  gp_attention_plan *a = argument;
  const int64_t keys = gp_round_up(a->keys, GP_PANEL);
  const int64_t rows = gp_smaller(a->queries, GP_QUERY_BLOCK);
  gp_block block;
  gp_panels panels;
  float *mixed;
  const int64_t wide = gp_larger((a->depth + 1) * keys, a->chunk * a->mixed_pitch);
  const gp_packing key = gp_key_packing(a), value = gp_value_packing(a, a->chunk);
  const int64_t rounded = gp_larger(gp_rounded_floats(&key, rows), gp_rounded_floats(&value, rows));
  const int64_t factors =
      gp_round_up(gp_larger(gp_factor_floats(&key), gp_factor_floats(&value)), GP_LINE_FLOATS);
  const gp_buffer sizes[] = {
      {.pointer = &panels.key, .floats = keys / GP_PANEL * key.panel_words},
      {.pointer = &panels.value, .floats = gp_value_lines(a, keys) * a->mixed_pitch},
      {.pointer = &panels.wide, .floats = gp_rounds(a) * wide},
      {.pointer = &block.weights, .floats = rows * a->scores_pitch},
      {.pointer = &block.scores, .floats = a->attention->has_score_ops * rows * a->scores_pitch},
      {.pointer = &mixed, .floats = rows * a->mixed_pitch},
      {.pointer = &block.queries, .floats = gp_round_up(rows * a->depth, GP_LANES)},
      {.pointer = &panels.rows, .floats = rounded},
      {.pointer = &panels.query_factors, .floats = factors},
      {.pointer = &panels.inverses, .floats = factors},
      {.pointer = &panels.weight_factors, .floats = gp_rounds(a) * keys + factors},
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
    if (own_key != packed_key) gp_pack_key(a, &panels, own_key);
    if (own_value != packed_value) gp_pack_value(a, &panels, own_value);
    packed_key = own_key;
    packed_value = own_value;
    gp_attend_packed(a, &block, &panels, mixed);
  }
  gp_workspace_close(&workspace);
}

static OrtStatus *gp_run_packed(gp_attention_plan *a) {
  gp_trace(a->attention->has_score_ops ? "attention/scored" : "attention/plain");
  const int64_t most = gp_rounds(a) ? a->product->block : GP_PACKED_KEYS;
  a->chunk = gp_part_size(gp_larger(a->keys, 1), most, GP_PANEL);
  a->scores_pitch = gp_odd_lines(a->chunk);
  if (gp_rounds(a)) gp_trace(a->product->attention_variant);
  if (a->keys > a->chunk) gp_trace("attention/chunked");
  gp_job job = {
      .run = gp_packed_blocks,
      .argument = a,
      .items = a->heads * gp_divide_up(a->queries, GP_QUERY_BLOCK),
      .tasks = gp_attention_tasks(a),
  };
  gp_plan_spans(a);
  OrtStatus *status = gp_in_parallel(a->call, job);
  free(a->spans);
  return status;
}
