/* The microkernel sums a block in integers, and then adds it to a tile of floats, with its scales.
 */
#include "narrow/product.h"

#include "simd/dot.h"

enum {
  GP_LOW_ROWS = (GP_GEMM_ROWS + 1) / 2,
  GP_ROW_PANELS = GP_LANES > 4 ? 4 : 2, /* of a tile of one row */
  GP_TILE_COLUMNS = 4 * GP_PANEL,
  GP_MAX_PREFETCHED_LINES = 32, /* for each block */
};

/* Some floats, in rows. With a stride of 0 they are all one row. */
typedef struct {
  float *data;
  int64_t stride;
} gp_float_rows;

typedef struct {
  const gp_gemm_args *p;
  const gp_narrowing *narrowing;
  int64_t row, rows; /* the count is what is left of the result */
  const float *panels;
  gp_float_rows initial, totals;
  const char *next; /* is in the panels that the next column of tiles reads */
  int64_t prefetched_lines;
} gp_narrow_tile;

/* The weights of 8 bits come with minus their sum in each half, which undoes the other side's 128.
 */
GP_INLINE gp_i32 gp_start_block(const float *header, int bits, gp_dot_form form) {
  if (bits == 16) return (gp_i32){0};
  const gp_i32 sums = gp_read_words(header + GP_PANEL);
#if defined(GP_X86)
  if (form == GP_DOT_PAIRS) return (gp_i32)((gp_shorts)sums << 7);
#endif
  return gp_dot_of_shorts((gp_i32){0}, sums, (gp_i32){0} + 0x00800080, GP_DOT_WIDENED);
}

/* In pairs, each half of a lane has a sum of its own. It may wrap around on the way to its end. */
GP_INLINE gp_i32 gp_add_word(gp_i32 sum, gp_i32 item, gp_i32 weights, int bits, gp_dot_form form) {
  if (bits == 16) return gp_dot_of_shorts(sum, item, weights, form);
#if defined(GP_X86)
  if (form == GP_DOT_PAIRS) {
    GP_MULTIPLY_AND_ADD("vpmaddubsw", "vpaddw", sum, item, weights);
    return sum;
  }
#endif
  return gp_dot(sum, item, weights, form);
}

GP_INLINE gp_f32 gp_end_block(gp_i32 sum, int bits, gp_dot_form form) {
#if defined(GP_X86)
  if (bits == 8 && form == GP_DOT_PAIRS) sum = GP_X86_INTEGER(madd_epi16, sum, (gp_shorts){0} + 1);
#endif
  return __builtin_convertvector(sum, gp_f32);
}

/* The block starts at the word `first` of each row. */
GP_INLINE void gp_add_block(gp_float_rows to, gp_float_rows from, const float *const *left,
                            int64_t first, const float *right, int64_t panel_stride,
                            int64_t line_stride, int64_t words, int height, int vectors, int bits,
                            gp_dot_form form) {
#define GP_COLUMNS(line, v) \
  (line + v / GP_PANEL_VECTORS * panel_stride + v % GP_PANEL_VECTORS * GP_LANES)
  gp_i32 sums[GP_GEMM_ROWS][GP_TILE_COLUMNS / GP_LANES], held[GP_TILE_COLUMNS / GP_LANES];
  GP_UNROLLED(v, vectors) {
    const gp_i32 start = gp_start_block(GP_COLUMNS(right, v), bits, form);
    GP_UNROLLED(r, height) sums[r][v] = start;
  }
  const float *line = right + gp_header_lines(bits) * line_stride;
  int64_t k = first;
  do {
    GP_UNROLLED(turn, 2) {
      GP_UNROLLED(v, vectors) held[v] = gp_read_words(GP_COLUMNS(line, v));
      GP_UNROLLED(r, height) {
        const gp_i32 item = gp_splat_word(left[r] + k + 1 + turn);
        GP_UNROLLED(v, vectors) sums[r][v] = gp_add_word(sums[r][v], item, held[v], bits, form);
      }
      line += line_stride;
    }
    k += 2;
    GP_OPAQUE(k);
  } while (k < first + words);
  GP_UNROLLED(r, height) {
    const gp_f32 scale = gp_splat(left[r][first]);
    GP_UNROLLED(v, vectors) {
      const gp_f32 sum = gp_end_block(sums[r][v], bits, form) * gp_read(GP_COLUMNS(right, v));
      gp_write(to.data + v * GP_LANES, gp_fma(sum, scale, gp_read(from.data + v * GP_LANES)));
    }
    to.data += to.stride;
    from.data += from.stride;
    GP_OPAQUE(to.data);
    GP_OPAQUE(from.data);
  }
#undef GP_COLUMNS
}

/* Returns whether there is anything to multiply. Rows beyond the result repeat its last. */
GP_INLINE bool gp_find_rows(const gp_narrow_tile *t, const float **left, int64_t run, int height) {
  const gp_gemm_args *p = t->p;
  const int64_t last = t->rows - 1;
  if (!p->runs.count) {
    GP_UNROLLED(r, height) left[r] = p->left + (t->row + gp_smaller(r, last)) * p->left_stride;
    return true;
  }
  const float *const *starts = p->runs.starts + run * p->runs.stride + t->row;
  GP_UNROLLED(r, height) left[r] = starts[gp_smaller(r, last)];
  bool is_zero = run > 0; /* The first run also brings the initial values. */
  GP_UNROLLED(r, height) is_zero = is_zero && left[r] == p->runs.zeros;
  return !is_zero;
}

/* The last four are constants wherever this is inlined. */
GP_INLINE void gp_narrow_microkernel(gp_narrow_tile *t, int height, int panels, int bits,
                                     gp_dot_form form) {
  const gp_gemm_args *p = t->p;
  const gp_narrowing *n = t->narrowing;
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t words = n->format.words, blocks = n->format.blocks;
  const int64_t block_stride = (gp_header_lines(bits) + words) * GP_PANEL;
  gp_float_rows from = t->initial;
  int64_t run = 0;
  do {
    const float *left[GP_GEMM_ROWS];
    if (!gp_find_rows(t, left, run, height)) continue;
    for (int64_t b = run * blocks, first = 0; b < (run + 1) * blocks; b++, first += 1 + words) {
      for (int64_t i = 0; i < t->prefetched_lines; i++) gp_prefetch(t->next + i * GP_LINE_BYTES);
      t->next += t->prefetched_lines * GP_LINE_BYTES;
      const float *right = t->panels + (n->offsets ? n->offsets[b] : b * block_stride);
      gp_add_block(t->totals, from, left, first, right, p->panel_stride, n->line_stride, words,
                   height, vectors, bits, form);
      from = t->totals;
    }
  } while (++run < p->runs.count);
  if (!p->bounds) return;
  const float low = p->bounds[0], high = p->bounds[1];
  GP_UNROLLED(r, height)
    GP_UNROLLED(v, vectors) {
      float *total = from.data + r * from.stride + v * GP_LANES;
      gp_write(total, gp_clamp(gp_read(total), low, high));
    }
}

/* Each size has a microkernel for both numbers of bits, with dot products and without. */
typedef void gp_narrow_kernel(gp_narrow_tile *);

typedef struct {
  int height, panels;
  gp_narrow_kernel *by_form[2][2];
} gp_tile_size;

#define GP_DEFINE_FORM(name, height, panels, bits, form, may_run) \
  static void name(gp_narrow_tile *t) {                           \
    if (may_run && panels <= GP_WIDEST(height))                   \
      gp_narrow_microkernel(t, height, panels, bits, form);       \
  }
#define GP_DEFINE_SIZE(name, height, panels)                                                    \
  GP_DEFINE_FORM(name##_shorts, height, panels, 16, GP_DOT_WIDENED, true)                       \
  GP_DEFINE_FORM(name##_bytes, height, panels, 8, GP_HAS_PAIRS ? GP_DOT_PAIRS : GP_DOT_WIDENED, \
                 true)                                                                          \
  GP_DEFINE_FORM(name##_dot_shorts, height, panels, 16, GP_DOT_NATIVE, GP_MAY_HAVE_DOT)         \
  GP_DEFINE_FORM(name##_dot_bytes, height, panels, 8, GP_DOT_NATIVE, GP_MAY_HAVE_DOT)           \
  static const gp_tile_size name = {                                                            \
      height, panels, {{name##_shorts, name##_bytes}, {name##_dot_shorts, name##_dot_bytes}}};

GP_DEFINE_SIZE(gp_wide_row, 1, GP_ROW_PANELS)
GP_DEFINE_SIZE(gp_low_tile, GP_LOW_ROWS, 1)
GP_DEFINE_SIZE(gp_tall_tile_1, GP_GEMM_ROWS, 1)
GP_DEFINE_SIZE(gp_tall_tile_2, GP_GEMM_ROWS, 2)
GP_DEFINE_SIZE(gp_tall_tile_3, GP_GEMM_ROWS, 3)

static void gp_copy_tile(gp_float_rows to, gp_float_rows from, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c += GP_LANES) {
      GP_OPAQUE(c); /* or the loop becomes a call of memcpy, which is slow for short rows */
      gp_write(to.data + r * to.stride + c, gp_read(from.data + r * from.stride + c));
    }
}

/* Computes tiles of one size from the tile's row down, for as long as more than `spared` rows are
 * left. One that reaches beyond the result goes by way of a buffer. */
static void gp_run_tiles(gp_narrow_tile *t, const gp_tile_size *size, int64_t column,
                         int64_t columns, int64_t spared) {
  static const float zeros[GP_TILE_COLUMNS];
  const gp_gemm_args *p = t->p;
  const gp_narrowing *n = t->narrowing;
  gp_narrow_kernel *const microkernel =
      size->by_form[GP_MAY_HAVE_DOT && n->has_dot_product][n->format.bits == 8];
  const int64_t width =
      gp_smaller(gp_round_up(columns - column, GP_COLUMN_UNIT), size->panels * GP_PANEL);
  t->panels = p->right + column / GP_PANEL * p->panel_stride;
  for (; t->rows > spared; t->row += size->height, t->rows -= size->height) {
    const gp_float_rows result = {p->result + t->row * p->result_stride + column, p->result_stride};
    const gp_float_rows row = {(float *)(p->bias ? p->bias + column : zeros), 0};
    t->initial = p->accumulates ? result : row;
    t->totals = result;
    if (p->prefetcher) gp_prefetch_some(p->prefetcher);
    if (t->rows >= size->height && width == size->panels * GP_PANEL) {
      microkernel(t);
      continue;
    }
    _Alignas(GP_LINE_BYTES) float buffer[GP_GEMM_ROWS * GP_TILE_COLUMNS];
    const int64_t rows = gp_smaller(t->rows, size->height);
    t->totals = (gp_float_rows){buffer, GP_TILE_COLUMNS};
    gp_copy_tile(t->totals, (gp_float_rows){(float *)zeros, 0}, size->height,
                 size->panels * GP_PANEL);
    gp_copy_tile(t->totals, t->initial, rows, width);
    t->initial = t->totals;
    microkernel(t);
    gp_copy_tile(result, t->totals, rows, width);
  }
}

/* Computes the next few panels of every row, and returns how many those are. */
static int gp_next_panels(gp_narrow_tile t, int64_t column, int64_t columns) {
  static const gp_tile_size *const tall_tiles[] = {&gp_tall_tile_1, &gp_tall_tile_2,
                                                   &gp_tall_tile_3};
  const int64_t left = gp_divide_up(columns - column, GP_PANEL);
  if (t.rows == 1 && left >= GP_ROW_PANELS) {
    gp_run_tiles(&t, &gp_wide_row, column, columns, 0);
    return GP_ROW_PANELS;
  }
  /* A narrow tile has more loads than products, so the last two share what is left. */
  const int panels = gp_smaller(left == 4 ? 2 : left, GP_GEMM_PANELS);
  t.next = (const char *)(t.p->right + (column / GP_PANEL + panels) * t.p->panel_stride);
  gp_run_tiles(&t, tall_tiles[panels - 1], column, columns, GP_LOW_ROWS);
  for (int n = 0; n < panels; n++) {
    gp_narrow_tile low = t;
    gp_run_tiles(&low, &gp_low_tile, column + n * GP_PANEL, columns, 0);
  }
  return panels;
}

/* A panel comes from memory once and then serves every row, so each tile prefetches its share of
 * the next. With few rows, the CPU sees them coming. */
void gp_narrow_gemm(const gp_gemm_args *p, const gp_narrowing *n, int64_t rows, int64_t columns) {
  gp_narrow_tile t = {.p = p, .narrowing = n, .rows = rows};
  const int64_t lines = GP_GEMM_PANELS * (gp_header_lines(n->format.bits) + n->format.words);
  if (!n->offsets && rows > GP_GEMM_ROWS)
    t.prefetched_lines =
        gp_smaller(gp_divide_up(lines, rows / GP_GEMM_ROWS), GP_MAX_PREFETCHED_LINES);
  for (int64_t column = 0; column < columns;)
    column += gp_next_panels(t, column, columns) * GP_PANEL;
}
