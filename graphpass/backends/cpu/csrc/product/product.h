/* Every matrix product is a record, and one driver runs them all:
 *
 *     for each strip of columns, if the product loads or widens its weights first
 *       for each slice of the depth, which stays in the cache
 *         for each column of tiles
 *           for each tile, the microkernel of its size
 *
 * A microkernel keeps its tile of the result in registers. Operands are addressed in words of 32
 * bits, whatever they hold. */
#pragma once

#include "product/formats.h"
#include "simd/prefetch.h"
#include "simd/tuning.h"

enum {
  GP_PANEL_VECTORS = GP_PANEL / GP_LANES,
  GP_STRIP = GP_GEMM_PANELS * GP_PANEL,
  GP_COLUMN_UNIT = GP_LANES > 8 ? GP_LANES : 8, /* results are written in multiples of this */
  GP_UNROLL = 4, /* the steps of depth in one turn of a microkernel's loop */
  GP_TURN_BYTES = GP_UNROLL * GP_LINE_BYTES, /* what such a turn reads of a panel */
  GP_MAX_TILE = 8,                           /* the most rows, and the most units of columns */
  GP_QUANTIZED_ROWS = 6,                     /* of the usual tile of a quantized product */
  GP_TASK_PRODUCTS = 1 << 19,                /* the multiply-adds for which waking a thread pays */
};

_Static_assert(GP_PANEL % GP_LANES == 0, "a panel is whole vectors");
_Static_assert(GP_PANEL * sizeof(float) == GP_LINE_BYTES, "a row of a panel is one cache line");

/* The rows of an indirect left operand are scattered in runs of equal depth, as the taps of a
 * convolution are. Run i of row r is at starts[i * stride + r] + offset. */
typedef struct {
  const float *const *starts;
  int64_t count, stride, offset;
  const float *zeros; /* a tile skips a run that starts here in all of its rows */
} gp_runs;

/* result[r][c] (+)= sum over k of left[r][k] * right[k][c] */
typedef struct {
  const gp_product *product;
  const void *details; /* what else that product's microkernels need */
  const float *left;
  int64_t left_stride;
  gp_runs runs; /* if there are any, they replace `left`, and `depth` is that of each */
  const float *right;
  int64_t panel_stride;
  /* If not NULL, `right` is a slab with its lines at these offsets, and `left` has the weights. */
  const int32_t *offsets;
  int64_t depth;
  int64_t slice; /* the most steps of the depth that are taken at a time, or 0 for all */
  float *result;
  int64_t result_stride;
  bool accumulates;
  /* Each of these may be NULL. */
  const float *bias;         /* is added to each row, and read in whole column units */
  const float *bounds;       /* the lowest and the highest result */
  gp_prefetcher *prefetcher; /* is served during the last slice, or with a slab during all */
  float *widened; /* has space for one slice of a strip, which is then multiplied as float32 */
} gp_gemm_args;

/* This tells a microkernel where its tile is. */
typedef struct {
  int64_t row, column;
  int64_t rows, columns; /* what is left of the result, which may be less than the tile */
  const float *right;    /* its first panel */
  /* A panel comes from memory once and then serves a whole column of tiles. So each prefetches its
   * share of the next panels, `step` bytes for each turn, and moves `next` on by that. */
  const char *next;
  int64_t step;
} gp_gemm_tile;

typedef void gp_microkernel(const gp_gemm_args *, gp_gemm_tile *);

/* A product has tiles in a few sizes, which tiles.h defines. Widths are in units of columns. */
typedef struct {
  int unit;                    /* a power of two */
  int widest[GP_MAX_TILE + 1]; /* by the rows of the whole product; the last is also for more */
  struct {
    unsigned heights; /* has a bit for each microkernel */
    gp_microkernel *microkernels[GP_MAX_TILE + 1];
  } by_width[GP_MAX_TILE + 1];
} gp_tiling;

/* This is how the operands of a product lie in memory, for one depth. */
typedef struct {
  const gp_product *product;
  bool has_dot_product;
  int64_t depth;
  int64_t blocks, items, words; /* the last two are those of one block, with its padding */
  int64_t row_words, panel_words, line_stride;
  /* Each step of the depth is multiplied by its factor before it is rounded. The other
   * operand has been divided by it. A line beyond the last block is read. */
  const float *factors;
} gp_packing;

struct gp_product {
  const gp_tiling *tiling;
  int bits;       /* of a weight */
  bool is_sliced; /* if not, its tiles take the whole depth at once */
  /* Each hook may be NULL. This one prepares the details for the strip that starts at `column`. */
  void (*load_strip)(const gp_gemm_args *, int64_t column, int64_t columns);
  /* Writes the slice that starts at step `first` to `widened`, as panels of float32. Returns how
   * many rows it has computed on the way. */
  int64_t (*widen)(const gp_gemm_args *, gp_gemm_tile *, int64_t first);

  /* Only a quantized product has the rest. See quantized.h. */
  int block;        /* the most steps of the depth that share a scale in a stored weight */
  int header_lines; /* of each block of a panel */
  bool is_rotated;  /* if so, a block is multiplied whole or not at all */
  const char *matmul_variant, *region_variant, *conv_variant, *attention_variant;
  /* Packs the left operand. */
  void (*round_rows)(float *to, const float *from, int64_t stride, int64_t rows,
                     const gp_packing *);
  /* Does the same for whole vectors of columns, or is NULL. Each stride is from line to line. */
  void (*round_columns)(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                        int64_t columns, const gp_packing *);
  /* Leaves a line of floats for each of `count` steps of a panel's depth, from `first` on. It
   * may be NULL. */
  void (*widen_panel)(float *to, const float *panel, int64_t first, int64_t count,
                      const gp_packing *);
};

static bool gp_is_quantized(const gp_product *product) { return product->block; }

static int64_t gp_block_lines(const gp_packing *f) { return f->product->header_lines + f->words; }

static gp_packing gp_packing_for(const gp_product *product, const gp_state *state, int64_t depth) {
  gp_packing f = {product, state->has_dot_product, depth, .row_words = depth,
                  .line_stride = GP_PANEL};
  f.panel_words = depth * GP_PANEL * product->bits / 32;
  if (!gp_is_quantized(product)) return f;
  const int64_t unit = product->is_rotated ? GP_ROTATED_LINE : 8; /* an even number of words */
  f.blocks = gp_larger(gp_divide_up(depth, product->block), 1);
  f.items = gp_round_up(gp_divide_up(depth, f.blocks), unit);
  f.words = f.items * product->bits / 32;
  f.row_words = f.blocks * (1 + f.words);
  f.panel_words = f.blocks * gp_block_lines(&f) * GP_PANEL;
  return f;
}

static int64_t gp_factor_floats(const gp_packing *f) {
  return gp_is_quantized(f->product) ? f->blocks * f->items + GP_ROTATED_LINE : 0;
}

/* Rounded weights end with their factors. Returns whether `words` come before those. */
static bool gp_find_factors(gp_packing *f, const gp_view *weights, int64_t words) {
  const int64_t factors = gp_factor_floats(f);
  if (gp_bytes(weights) != (words + factors) * (int64_t)sizeof(float)) return false;
  if (factors) f->factors = (const float *)weights->data + words;
  return true;
}

/* Returns the floats that so many rounded rows take. */
static int64_t gp_rounded_floats(const gp_packing *f, int64_t rows) {
  return gp_is_quantized(f->product) ? gp_round_up(rows * f->row_words, GP_LINE_FLOATS) : 0;
}

/* The registers hold a tile of this many panels for this many rows. */
#define GP_WIDEST(rows)                                                 \
  ((rows) == 1                                         ? GP_GEMV_PANELS \
   : (rows) * 2 <= GP_GEMM_ROWS && GP_GEMM_PANELS == 1 ? 2              \
                                                       : GP_GEMM_PANELS)

#define gp_gemm GP_EXTERN(gp_gemm)

/* Computes whole column units, so the result needs space for them. The caller will read the weights
 * at `after` next, which are prefetched. */
void gp_gemm(const gp_gemm_args *, int64_t rows, int64_t columns, const float *after);

/* Spreads the footprint over the tiles of this many results. Returns NULL if it is empty. */
static gp_prefetcher *gp_prefetch_during(gp_prefetcher *prefetcher, gp_footprint footprint,
                                         int64_t results) {
  gp_prefetch_reset(prefetcher);
  gp_prefetch_add(prefetcher, footprint);
  gp_prefetch_set_rate(prefetcher, gp_divide_up(results, GP_GEMM_ROWS * GP_STRIP));
  return prefetcher->count ? prefetcher : NULL;
}
