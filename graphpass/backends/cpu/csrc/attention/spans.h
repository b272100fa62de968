/* A block of queries skips the keys that a mask hides from all of them, at either end.
 *
 * Where f is monotone, a score lies between what f makes of the least and the largest product. So f
 * runs on those two, which needs only the mask. A key is hidden if both come out far below 0. The
 * block then has to show that its products are within the bound, that the values are finite, and
 * that each of its queries has a score far above the hidden ones. */
#pragma once

#include "attention/panels.h"
#include "attention/softmax.h"

enum {
  GP_QUERY_BLOCK = 48, /* each pass over the packed key and value serves this many queries */
  GP_VANISHING = 104,  /* a score this far below the largest has a weight of 0 in float32 */
  GP_MIN_MASKED_PRODUCTS = 1 << 21, /* fewer multiply-adds do not repay a look at their mask */
  GP_BOUNDS = 2,
};

/* The first bound on the products suits a fill of -10000, and the second one of -1e9. */
static const float gp_bounds[GP_BOUNDS] = {0x1p12f, 0x1p26f};

/* These are the keys that a block needs. The first starts a panel. */
typedef struct {
  int64_t first, end;
} gp_span;

/* Whichever task needs a span first finds it for all. Until then, its end is 0. */
struct gp_shared_span {
  _Atomic int64_t first, end;
};

/* Widens the span to the panels in which a score of the block may be above the hidden ones. */
static void gp_widen_to_seen(const gp_attention_plan *a, const gp_block *block, float product,
                             gp_span *span) {
  const int64_t pitch = a->scores_pitch;
  for (int64_t r = 0; r < block->rows; r++)
    for (int64_t i = 0; i < block->keys; i += GP_LANES)
      gp_write(block->weights + r * pitch + i, gp_splat(product));
  const float *scores = gp_score(a, block);
  const float ceiling = -fabsf(product) - GP_VANISHING;
  for (int64_t i = 0; i < block->keys; i += GP_LANES) {
    gp_bool is_seen = {0}; /* A NaN counts as seen. */
    for (int64_t r = 0; r < block->rows; r++)
      is_seen |= ~(gp_read(scores + r * pitch + i) < ceiling);
    if (!gp_any(is_seen & gp_lanes_between(0, block->keys - i))) continue;
    const int64_t panel = (block->index[0] + i) / GP_PANEL * GP_PANEL;
    span->first = gp_smaller(span->first, panel);
    span->end = gp_larger(span->end, gp_smaller(panel + GP_PANEL, a->keys));
  }
}

/* Widens the span to those of the keys `among` that the block's queries may see. */
static void gp_scan_keys(const gp_attention_plan *a, gp_block block, gp_span among, float bound,
                         gp_span *span) {
  for (int64_t done = among.first; done < among.end; done += a->chunk) {
    block.index[0] = done;
    block.keys = gp_smaller(a->chunk, among.end - done);
    gp_widen_to_seen(a, &block, bound, span);
    const bool is_covered = span->first <= done && span->end >= done + block.keys;
    if (!is_covered) gp_widen_to_seen(a, &block, -bound, span);
  }
}

/* Returns the span of one query among some keys. Its end is 0 if the query sees none. */
static gp_span gp_scan_query(const gp_attention_plan *a, gp_block block, int64_t query,
                             gp_span among, float bound) {
  gp_span span = {a->keys, 0};
  block.index[1] = query;
  block.rows = 1;
  gp_scan_keys(a, block, among, bound, &span);
  return span;
}

/* The first and the last query mostly settle the span, so the others scan only what is outside. */
static gp_span gp_find_span(const gp_attention_plan *a, gp_block block, float bound) {
  const gp_span all = {0, a->keys};
  const gp_span top = gp_scan_query(a, block, block.index[1], all, bound);
  const gp_span bottom = gp_scan_query(a, block, block.index[1] + block.rows - 1, all, bound);
  if (!top.end || !bottom.end) return all; /* A query that sees no key weighs them all. */
  gp_span span = {gp_smaller(top.first, bottom.first), gp_larger(top.end, bottom.end)};
  bool has_rows = false;
  for (int k = 0; k < a->call->kernel->loads.count; k++)
    has_rows |= k != gp_anchor_load(a->call->kernel) && a->loads[k].strides[1];
  if (!has_rows) return span;
  gp_scan_keys(a, block, (gp_span){0, span.first}, bound, &span);
  gp_scan_keys(a, block, (gp_span){span.end, a->keys}, bound, &span);
  return span;
}

/* Returns the span of a block whose products are within the bound at this `level`. */
static gp_span gp_span_within(const gp_attention_plan *a, const gp_block *block, int level) {
  int64_t position = 0;
  for (int axis = a->masks.rank - 1; axis >= 2; axis--)
    if (a->masks.dims[axis] > 1) position = position * a->masks.dims[axis] + block->index[axis];
  position = position * gp_divide_up(a->queries, GP_QUERY_BLOCK) + block->index[1] / GP_QUERY_BLOCK;
  gp_shared_span *shared = &a->spans[position * GP_BOUNDS + level];
  if (!shared->end) {
    const gp_span span = gp_find_span(a, *block, gp_bounds[level]);
    shared->first = span.first;
    shared->end = span.end;
  }
  return (gp_span){shared->first, shared->end};
}

/* Tries two corners of each mask. Padding, a window and a triangle all hide one of them. */
static bool gp_seems_to_hide(const gp_attention_plan *a) {
  _Alignas(GP_LINE_BYTES) float products[GP_PANEL], scores[GP_PANEL];
  gp_block block = {.weights = products, .scores = scores};
  const gp_span start = {0, GP_PANEL}, end = {a->keys - GP_PANEL, a->keys};
  const int64_t early = gp_smaller(a->queries, GP_QUERY_BLOCK) - 1;
  const int64_t late = (a->queries - 1) / GP_QUERY_BLOCK * GP_QUERY_BLOCK;
  for (int64_t mask = 0, count = gp_size(&a->masks); mask < count; mask++) {
    gp_locate(block.index, &a->masks, mask);
    if (!gp_scan_query(a, block, early, end, gp_bounds[0]).end ||
        !gp_scan_query(a, block, late, start, gp_bounds[0]).end)
      return true;
  }
  return false;
}

/* Gives the plan its spans, which have to be freed, if there may be keys to skip. */
static void gp_plan_spans(gp_attention_plan *a) {
  const gp_kernel *kernel = a->call->kernel;
  const bool has_mask = a->attention->has_score_ops
                            ? a->attention->is_monotone && kernel->loads.count > 1
                            : a->extras.key_bias != NULL;
  a->spans = NULL;
  if (!has_mask || a->extras.is_causal || a->keys < 2 * GP_PANEL) return;
  a->masks = a->scores;
  for (int axis = 0; axis < a->masks.rank; axis++) {
    bool varies = false;
    for (int k = 0; axis >= 2 && k < kernel->loads.count; k++)
      varies |= k != gp_anchor_load(kernel) && a->loads[k].strides[axis];
    if (!varies) a->masks.dims[axis] = 1;
  }
  const int64_t masks = gp_size(&a->masks), blocks = gp_divide_up(a->queries, GP_QUERY_BLOCK);
  const double products = (double)a->heads * a->queries * a->keys * (a->depth + a->width);
  if (products < (double)masks * GP_MIN_MASKED_PRODUCTS || !gp_seems_to_hide(a)) return;
  a->spans = calloc(masks * blocks * GP_BOUNDS, sizeof *a->spans);
}

/* Returns the length of the block's longest query, or Inf if one is not finite. */
static float gp_longest_query(const gp_attention_plan *a, const gp_block *block) {
  const int64_t depth = a->depth, whole = depth / GP_LANES * GP_LANES;
  gp_f32 longest = gp_splat(0);
  for (int64_t r = 0; r < block->rows; r++) {
    const float *query = block->queries + r * depth;
    gp_f32 squares = whole < depth ? gp_read_part(query + whole, depth - whole) : gp_splat(0);
    squares *= squares;
    for (int64_t k = 0; k < whole; k += GP_LANES)
      squares = gp_fma(gp_read(query + k), gp_read(query + k), squares);
    longest = gp_larger_of(gp_nan_as_infinity(gp_sum_of_lanes(squares)), longest);
  }
  return sqrtf(longest[0]);
}

/* Returns the keys that a block needs, provided that each of its queries has a score of `*least` or
 * more among them. Its queries are loaded. */
static gp_span gp_span_of(const gp_attention_plan *a, const gp_block *block,
                          const gp_panels *panels, float *least) {
  const gp_span all = {0, a->keys};
  *least = -INFINITY;
  if (a->extras.is_causal)
    return (gp_span){0, gp_smaller(a->keys, a->extras.past + block->index[1] + block->rows)};
  if (!a->spans) return all;
  const gp_span shortest = gp_span_within(a, block, 0);
  if (shortest.end - shortest.first == a->keys) return all;
  if (!panels->has_finite_values) return all;
  /* The factor leaves room for rounding. */
  const float largest_product = gp_longest_query(a, block) * panels->longest_key * 1.0625f;
  for (int level = 0; level < GP_BOUNDS; level++) {
    if (!(largest_product < gp_bounds[level])) continue;
    *least = -gp_bounds[level];
    return gp_span_within(a, block, level);
  }
  return all;
}
