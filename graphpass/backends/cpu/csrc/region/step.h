/* A step is a stage with the sizes of one call. It is measured, and then computed in pieces. */
#pragma once

#include "ort/call.h"
#include "product/product.h"
#include "region/region.h"

enum { GP_MOVE_COST = 8 };    /* of reading and writing an element, in multiply-adds */
enum { GP_FEW_CHANNELS = 4 }; /* an import of so few has no padding between its pixels */

/* An image is channels-last: [item][y][x][pitch]. Its rows and its pixels are counted through the
 * whole batch. A step may read a vector beyond a pixel's channels, and may write up to the
 * next column unit. */
typedef struct {
  float *data;
  int64_t items, size[2], channels, pitch;
} gp_image;

typedef struct {
  int64_t first, end;
} gp_range;

typedef struct gp_step gp_step;

/* A piece is some rows and channels of a step's image. In a chain, only the rows that it reads of
 * `source` and writes of `result` are in memory. */
typedef struct {
  const gp_step *step;
  gp_image source, result; /* the source is the first input */
  gp_range rows, channels;
  float *kept;    /* is the step's own, from one piece of a task to the next */
  float *scratch; /* is shared by the steps of a chain */
} gp_piece;

/* Each kind of stage has such a function. It sets the sizes of the image, which start as the
 * source's, and chooses how the step is computed. Returns why it cannot be, or NULL. */
typedef const char *gp_measure(gp_step *, const gp_call *);

struct gp_step {
  const gp_stage *stage;
  gp_step *all; /* the steps of the region */
  gp_image image;
  int64_t pads[2];
  const gp_view *tensor, *bias; /* the tensor is the weights, or what is imported or exported */
  gp_packing packing;           /* of each tap of a convolution */

  /* Returns the rows of the source that these need. Without it, a step starts a chain. */
  gp_range (*rows_read)(const gp_step *, gp_range rows);
  void (*prepare)(const gp_piece *); /* fills `kept`; may be NULL */
  void (*compute)(const gp_piece *); /* is NULL for a view */

  /* Measuring also leaves these for the planning of chains. */
  int64_t cost;         /* of one element, in multiply-adds */
  int64_t weights;      /* how many floats each piece reads anew */
  int64_t least_pixels; /* a smaller piece does not repay reading them */
  int64_t row_unit;     /* within an item, a piece starts at a multiple of this */
  int64_t kept_floats, scratch_floats;
  bool splits_channels; /* whether a piece may have only some channels, in whole panels */
  bool is_channelwise;  /* whether it then reads only those */

  /* The image lies in the buffer of its owner, from the channel `offset` on. */
  gp_step *owner;
  int64_t offset;
  float *buffer;
  int readers, last_use;
};

static gp_step *gp_input(const gp_step *step, int k) {
  return &step->all[step->stage->inputs.items[k]];
}

static const gp_image *gp_source(const gp_step *step) { return &gp_input(step, 0)->image; }
static int64_t gp_rows(const gp_image *image) { return image->items * image->size[GP_Y]; }
static int64_t gp_area(const gp_image *image) { return image->size[GP_Y] * image->size[GP_X]; }
static int64_t gp_pixel_count(const gp_image *image) { return image->items * gp_area(image); }
static int64_t gp_length(gp_range range) { return range.end - range.first; }

static bool gp_same_pixels(const gp_image *a, const gp_image *b) {
  return a->items == b->items && a->size[GP_Y] == b->size[GP_Y] && a->size[GP_X] == b->size[GP_X];
}

static float *gp_pixel(const gp_image *image, int64_t row, int64_t x) {
  return image->data + (row * image->size[GP_X] + x) * image->pitch;
}

static gp_range gp_pixels_of(const gp_image *image, gp_range rows) {
  return (gp_range){rows.first * image->size[GP_X], rows.end * image->size[GP_X]};
}

static gp_range gp_same_rows(const gp_step *step, gp_range rows) { return rows; }

/* Pixels that lie a large power of two apart would compete for a few sets of the cache. */
static int64_t gp_pitch_for(int64_t channels) {
  int64_t pitch = gp_round_up(channels, GP_COLUMN_UNIT);
  return pitch % (8 * GP_LINE_FLOATS) ? pitch : gp_odd_lines(pitch);
}

gp_measure GP_EXTERN(gp_measure_import), GP_EXTERN(gp_measure_export), GP_EXTERN(gp_measure_concat);
gp_measure GP_EXTERN(gp_measure_dense), GP_EXTERN(gp_measure_transposed);
gp_measure GP_EXTERN(gp_measure_depthwise), GP_EXTERN(gp_measure_map), GP_EXTERN(gp_measure_resize);
gp_measure GP_EXTERN(gp_measure_pool), GP_EXTERN(gp_measure_global_average);
