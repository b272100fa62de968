/* A narrow product multiplies integers of 16 or 8 bits, which are rounded from floats. Its depth is
 * cut into blocks, and each block of each row and column has a scale of its own.
 *
 * The scales bound the Euclidean lengths of the integers. By Cauchy-Schwarz no sum then overflows,
 * whatever the data. With 8 bits, that keeps the sum over each half of the words within 16 bits,
 * which doubles the speed on a CPU without dot products. All CPUs compute the same integers.
 *
 *     a row, for each block       scale, word, word, ...
 *     a panel, for each block     a line of scales, with 8 bits a line of sums, a line for each
 * word
 *
 * graphpass/backends/cpu/rounding.py makes the weights, and docs/layouts.md has a picture. */
#pragma once

#include "product/panel.h"
#include "view.h"

enum {
  GP_SHORTS_IN_BLOCK = 256,
  GP_MOST_SHORTS_IN_BLOCK = 512, /* the lengths leave room for the rounding of so many */
  GP_BYTES_IN_BLOCK = 64,
  GP_ROW_LENGTH = 32750,
  GP_COLUMN_LENGTH = 65500,
  GP_BYTES_LENGTH = 178,      /* of each half of a block, on either side */
  GP_NARROW_SLACK = GP_PANEL, /* the floats that may be written after the last row */
};

static bool gp_is_narrow(int bits) { return bits == 8 || bits == 16; }

typedef struct {
  int bits;
  int64_t depth;
  int64_t blocks, items, words; /* the last two are those of one block, with its padding */
} gp_narrow_format;

static gp_narrow_format gp_format_in_blocks(int bits, int64_t depth, int64_t most_items) {
  const int64_t blocks = gp_larger(gp_divide_up(depth, most_items), 1);
  const int64_t items = gp_round_up(gp_divide_up(depth, blocks), 8); /* an even number of words */
  return (gp_narrow_format){bits, depth, blocks, items, items * bits / 32};
}

/* This is the format in which models store their weights. */
static gp_narrow_format gp_stored_format(int bits, int64_t depth) {
  return gp_format_in_blocks(bits, depth, bits == 8 ? GP_BYTES_IN_BLOCK : GP_SHORTS_IN_BLOCK);
}

static int64_t gp_row_words(const gp_narrow_format *f) { return f->blocks * (1 + f->words); }

static int gp_header_lines(int bits) { return bits == 8 ? 2 : 1; }

static int64_t gp_panel_lines(const gp_narrow_format *f) {
  return f->blocks * (gp_header_lines(f->bits) + f->words);
}
