/* A region is a network of layers in one kernel. Its description is a list of stages, each of which
 * gives one image. It mirrors graphpass/backends/cpu/families/region/stages.py. */
#pragma once

#include "image/window.h"
#include "product/formats.h"

typedef enum {
  GP_IMPORT,
  GP_EXPORT,
  GP_SLICE,
  GP_CONCAT,
  GP_DENSE,
  GP_DEPTHWISE,
  GP_TRANSPOSED,
  GP_MAX_POOL,
  GP_AVERAGE_POOL,
  GP_GLOBAL_AVERAGE,
  GP_NEAREST,
  GP_LINEAR,
  GP_MAP,
} gp_stage_kind;

typedef enum { GP_IMAGE_ONLY, GP_WITH_PADDING, GP_WHOLE_WINDOW } gp_divisor;
typedef enum { GP_ASYMMETRIC, GP_HALF_PIXEL, GP_ALIGN_CORNERS } gp_coordinates;

/* An operand of a map has `pitch` floats from one pixel to the next. With 0, it is broadcast. */
typedef struct {
  float *data;
  int64_t pitch;
} gp_pixels;

typedef struct {
  gp_stage_kind kind;
  gp_indices inputs; /* earlier stages */
  int channels;
  /* A later Concat may hold the image, from one of its channels on. That is never stage 0. */
  int host, host_channel;

  /* An import reads the kernel's input `position`, and an export writes that output. */
  int position, rank;
  bool channels_last;

  int first_channel; /* of a slice */

  gp_window window;
  gp_divisor divisor;

  /* A convolution reads the kernel's inputs `operands`: its weights, and perhaps a bias. */
  gp_indices operands;
  int groups;
  float bounds[2];
  const gp_product *product; /* only that of a dense one without groups may be quantized */
  bool use_winograd;
  float largest_weight; /* if subnormals are to be flushed, and otherwise 0 */

  int scales[2];
  gp_coordinates coordinates;

  /* A map takes its inputs and then its result. It may reduce over the channels. */
  void (*formula)(const gp_pixels *operands, int64_t pixels, int64_t channels);
  bool reduces;
} gp_stage;

typedef struct {
  GP_LIST(gp_stage) stages;
} gp_region_parameters;

/* Makes a map's formula of a generated row function. Inlined, its constants stay in registers from
 * one pixel to the next. */
#define GP_DEFINE_INNER(name, row, count)                                                 \
  static __attribute__((flatten)) void name(const gp_pixels *operands, int64_t pixels,    \
                                            int64_t channels) {                           \
    gp_pixels own[count];                                                                 \
    GP_UNROLLED(k, count) own[k] = operands[k];                                           \
    for (int64_t pixel = 0; pixel < pixels; pixel++) {                                    \
      gp_stream streams[count];                                                           \
      GP_UNROLLED(k, count)                                                               \
        streams[k] = (gp_stream){.data = own[k].data + pixel * own[k].pitch, .mask = -1}; \
      row(streams, channels);                                                             \
    }                                                                                     \
  }
