#include "blockwise/tiles.h"
#include "call.h"
#include "conv/microkernel.h"
#include "isa/features.h"

void gp_trace(const char *variant) {}

/* A spy has the sizes of the tiling under test, and notes each before it hands the tile on. */
static const gp_product *watched;
static unsigned listed[GP_MAX_TILE + 1], seen[GP_MAX_TILE + 1];

static void spy_on(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int width) {
  gp_gemm_args own = *p;
  own.product = watched;
  seen[width] |= 1 << rows;
  watched->tiling->by_width[width].microkernels[rows](&own, t);
}

#define EVERY(...) 1
GP_DEFINE_TILING(spies, spy_on, 1, EVERY, EVERY);

void run(const call *c, gp_gemm_args p) {
  watched = p.product;
  gp_tiling tiling = *watched->tiling;
  for (int width = 0; width <= GP_MAX_TILE; width++)
    memcpy(tiling.by_width[width].microkernels, spies.by_width[width].microkernels,
           sizeof tiling.by_width[width].microkernels);
  gp_product spy = *watched;
  spy.tiling = &tiling;
  if (!p.widened) p.product = &spy;
  p.right = c->right;
  p.offsets = c->offsets;
  p.depth = c->depth;
  p.slice = c->slice;
  p.result = c->result;
  p.result_stride = c->result_stride;
  p.accumulates = c->accumulates;
  p.bias = c->bias;
  p.bounds = c->bounds;
  gp_gemm(&p, c->rows, c->columns, NULL);
  for (int width = 0; width <= GP_MAX_TILE; width++) listed[width] = tiling.by_width[width].heights;
}

/* Returns how many tiles of the last product have not run. */
GP_EXPORTED int count_idle_tiles(void) {
  int count = 0;
  for (int width = 0; width <= GP_MAX_TILE; width++)
    count += __builtin_popcount(listed[width] & ~seen[width]);
  return count;
}

GP_EXPORTED int column_unit(void) { return GP_COLUMN_UNIT; }

GP_EXPORTED bool has_form(gp_dot_form form) {
  if (form == GP_DOT_NATIVE) return GP_MAY_HAVE_DOT && gp_cpu_features() & GP_BYTE_DOT;
  return form == GP_DOT_WIDENED || GP_HAS_PAIRS;
}

/* With runs, `left` is [run][row][depth], and each run is packed by itself. */
static void multiply(const call *c, const gp_product *product) {
  const gp_state state = {.has_dot_product = c->form == GP_DOT_NATIVE};
  gp_packing f = gp_packing_for(product, &state, c->depth);
  const int64_t runs = gp_larger(c->runs, 1);
  const float *left = c->left, *starts[runs * c->rows];
  if (product->round_rows) {
    f.factors = (const float *)c->right + c->all_columns / GP_PANEL * runs * f.panel_words;
    product->round_rows(c->scratch, left, c->depth, runs * c->rows, &f);
    left = c->scratch;
  }
  for (int64_t i = 0; i < runs * c->rows; i++) starts[i] = left + i * f.row_words;
  run(c, (gp_gemm_args){.product = product,
                        .details = &f,
                        .left = left,
                        .left_stride = f.row_words,
                        .runs = {.starts = starts, .count = c->runs, .stride = c->rows},
                        .panel_stride = runs * f.panel_words,
                        .widened = c->widens ? c->scratch : NULL});
}

#define EXPORT_PRODUCT(name) \
  GP_EXPORTED void multiply_##name(const call *c) { multiply(c, &GP_EXTERN(gp_##name)); }
NUMBER_TYPES(EXPORT_PRODUCT);

GP_EXPORTED void multiply_filters(const call *c) {
  const gp_conv_details details = {.bias = c->terms};
  run(c, (gp_gemm_args){.product = &gp_filter_panels,
                        .details = &details,
                        .left = c->left,
                        .left_stride = c->depth * GP_PANEL});
}

GP_EXPORTED void multiply_blockwise(const call *c) {
  const gp_blockwise_parameters op = {
      .bits = c->bits, .block = c->block, .rounds_left = c->rounds_left};
  const gp_blockwise_plan w = {
      .product = gp_blockwise_product(c->bits),
      .op = &op,
      .blocks = c->depth / c->block,
      .block_words = c->block * c->bits / 32,
      .scales = c->scales,
      .zeros = c->zeros,
      .form = c->form,
      .left_scales = (float *)c->left_scales,
      .left_sums = (float *)c->left_sums,
  };
  gp_strip strip = gp_strip_in(c->scratch, &w, 0, 0);
  run(c, (gp_gemm_args){.product = &w.product,
                        .details = &strip,
                        .left = c->left,
                        .left_stride = c->rounds_left ? c->depth / 4 : c->depth,
                        .panel_stride = w.blocks * w.block_words * GP_PANEL,
                        .widened = c->widens ? c->scratch + gp_strip_floats(&w) : NULL});
}

GP_EXPORTED void multiply_without_tiles(void) {
  const gp_tiling tiling = {.unit = GP_PANEL, .widest = {1, 1}};
  gp_gemm(&(gp_gemm_args){.product = &(gp_product){&tiling}}, 1, 1, NULL);
}
