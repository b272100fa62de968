/* These steps compute nothing. They move an image into the region's layout and out of it, and cut
 * and join its channels. */
#include "region/step.h"
#include "simd/shuffle.h"

enum { GP_MOVED_PIXELS = 256 }; /* their channels stay in the cache while the planes pass */

typedef float gp_quad __attribute__((vector_size(GP_FEW_CHANNELS * sizeof(float))));

/* Returns the dims of an image, from the last as a shape has them. */
static void gp_list_dims(gp_image *image, bool channels_last, int64_t *dims[4]) {
  dims[channels_last ? 0 : 2] = &image->channels;
  dims[channels_last ? 1 : 0] = &image->size[GP_X];
  dims[channels_last ? 2 : 1] = &image->size[GP_Y];
  dims[3] = &image->items;
}

static void gp_copy_pixels(gp_pixels to, gp_pixels from, int64_t pixels, int64_t channels) {
  if (to.pitch == channels && from.pitch == channels)
    return gp_copy_floats(to.data, from.data, 1, pixels * channels);
  for (int64_t i = 0; i < pixels; i++)
    gp_copy_floats(to.data + i * to.pitch, from.data + i * from.pitch, 1, channels);
}

/* A run is some pixels of one item, both in an image and in the planes of a tensor. */
typedef struct {
  gp_pixels pixels;
  float *planes;
  int64_t count, channels, area;
} gp_run;

/* A pixel's last lanes spill into the next, so the last pixel is left to the caller. Returns how
 * many are done. */
static int64_t gp_import_few(gp_run run) {
  int64_t i = 0;
  for (; i + GP_LANES + GP_FEW_CHANNELS <= run.count; i += GP_LANES) {
    gp_f32 vectors[GP_FEW_CHANNELS];
    GP_UNROLLED(c, GP_FEW_CHANNELS)
      vectors[c] = gp_read(run.planes + gp_smaller(c, run.channels - 1) * run.area + i);
    gp_zip(vectors, GP_FEW_CHANNELS);
    GP_UNROLLED(p, GP_LANES)
      memcpy(run.pixels.data + (i + p) * run.pixels.pitch, (gp_quad *)vectors + p, sizeof(gp_quad));
  }
  return i;
}

/* Transposes a square, of which only some lines may be there to read or to write. */
GP_INLINE void gp_move_square(float *to, int64_t to_stride, int64_t written, const float *from,
                              int64_t from_stride, int64_t read) {
  gp_f32 vectors[GP_LANES];
  GP_UNROLLED(i, GP_LANES) {
    vectors[i] = gp_read(from);
    if (i + 1 < read) from += from_stride;
    GP_OPAQUE(from);
  }
  gp_transpose_vectors(vectors);
  GP_UNROLLED(i, GP_LANES) {
    if (i < written) gp_write(to, vectors[i]);
    to += to_stride;
    GP_OPAQUE(to);
  }
}

/* Moves up to a vector of channels, from `first` on. The last square overlaps the one before it. */
GP_INLINE void gp_move_squares(gp_run run, int64_t first, int64_t channels, bool is_import) {
  const int64_t pitch = run.pixels.pitch, last = run.count - GP_LANES;
  for (int64_t next = 0; next < run.count; next += GP_LANES) {
    const int64_t i = gp_smaller(next, last);
    float *pixels = run.pixels.data + i * pitch + first,
          *planes = run.planes + first * run.area + i;
    if (is_import) gp_move_square(pixels, pitch, GP_LANES, planes, run.area, channels);
    else gp_move_square(planes, run.area, channels, pixels, pitch, GP_LANES);
  }
}

GP_INLINE void gp_move_vectors(gp_run run, bool is_import) {
  int64_t first = 0;
  for (; first + GP_LANES <= run.channels; first += GP_LANES)
    gp_move_squares(run, first, GP_LANES, is_import);
  if (first < run.channels) gp_move_squares(run, first, run.channels - first, is_import);
}

GP_OUT_OF_LINE void gp_import_run(gp_run run) {
  const bool is_long = run.count >= GP_LANES;
  if (is_long && run.channels > GP_FEW_CHANNELS) return gp_move_vectors(run, true);
  for (int64_t i = is_long ? gp_import_few(run) : 0; i < run.count; i++)
    for (int64_t c = 0; c < run.channels; c++)
      run.pixels.data[i * run.pixels.pitch + c] = run.planes[c * run.area + i];
}

GP_OUT_OF_LINE void gp_export_run(gp_run run) {
  if (run.count >= GP_LANES) return gp_move_vectors(run, false);
  for (int64_t c = 0; c < run.channels; c++)
    for (int64_t i = 0; i < run.count; i++)
      run.planes[c * run.area + i] = run.pixels.data[i * run.pixels.pitch + c];
}

static void gp_move(const gp_piece *piece, const gp_image *image, bool is_import) {
  const gp_range pixels = gp_pixels_of(image, piece->rows);
  const int64_t area = gp_area(image), channels = image->channels, first = piece->channels.first;
  float *tensor = (float *)piece->step->tensor->data;
  gp_run run = {.pixels = {gp_pixel(image, 0, pixels.first) + first, image->pitch},
                .channels = gp_length(piece->channels),
                .area = area};
  if (piece->step->stage->channels_last || area == 1 || channels == 1) {
    const gp_pixels outside = {tensor + pixels.first * channels + first, channels};
    if (is_import) gp_copy_pixels(run.pixels, outside, gp_length(pixels), run.channels);
    else gp_copy_pixels(outside, run.pixels, gp_length(pixels), run.channels);
    return;
  }
  for (int64_t pixel = pixels.first; pixel < pixels.end; pixel += run.count) {
    const int64_t left = gp_smaller(pixels.end - pixel, area - pixel % area);
    run.count = left < 2 * GP_MOVED_PIXELS ? left : GP_MOVED_PIXELS;
    run.planes = tensor + (pixel / area * channels + first) * area + pixel % area;
    if (is_import) gp_import_run(run);
    else gp_export_run(run);
    run.pixels.data += run.count * image->pitch;
  }
}

static void gp_compute_import(const gp_piece *piece) { gp_move(piece, &piece->result, true); }

const char *GP_EXTERN(gp_measure_import)(gp_step *step, const gp_call *call) {
  step->compute = gp_compute_import;
  const gp_stage *stage = step->stage;
  step->tensor = &call->inputs[stage->position];
  const gp_shape *shape = &step->tensor->shape;
  int64_t *dims[4];
  gp_list_dims(&step->image, stage->channels_last, dims);
  for (int axis = 0; axis < 4; axis++) *dims[axis] = axis < shape->rank ? shape->dims[axis] : 1;
  if (shape->rank != stage->rank || step->image.channels != stage->channels)
    return "an image has the wrong rank or number of channels";
  step->cost *= 2;
  return NULL;
}

static void gp_compute_export(const gp_piece *piece) { gp_move(piece, &piece->source, false); }

/* An export leaves its shape in the call's view of the output. */
const char *GP_EXTERN(gp_measure_export)(gp_step *step, const gp_call *call) {
  step->rows_read = gp_same_rows;
  step->compute = gp_compute_export;
  gp_view *output = &call->stores[step->stage->position];
  int64_t *dims[4];
  gp_list_dims(&step->image, step->stage->channels_last, dims);
  output->shape.rank = 4;
  for (int axis = 0; axis < 4; axis++) output->shape.dims[axis] = *dims[axis];
  step->tensor = output;
  step->cost *= 2;
  step->splits_channels = step->is_channelwise = true;
  return NULL;
}

static bool gp_is_in_place(const gp_step *concat, const gp_step *part, int64_t channel) {
  return part->stage->host == concat - concat->all && part->stage->host_channel == channel;
}

static void gp_compute_concat(const gp_piece *piece) {
  gp_trace("region/concat");
  const gp_range pixels = gp_pixels_of(&piece->result, piece->rows);
  for (int64_t k = 0, channel = 0; k < piece->step->stage->inputs.count; k++) {
    const gp_step *part = gp_input(piece->step, k);
    const gp_pixels from = {gp_pixel(&part->image, 0, pixels.first), part->image.pitch};
    const gp_pixels to = {gp_pixel(&piece->result, 0, pixels.first) + channel, piece->result.pitch};
    if (!gp_is_in_place(piece->step, part, channel))
      gp_copy_pixels(to, from, gp_length(pixels), part->image.channels);
    channel += part->image.channels;
  }
}

const char *GP_EXTERN(gp_measure_concat)(gp_step *step, const gp_call *call) {
  for (int64_t k = 0, channel = 0; k < step->stage->inputs.count; k++) {
    const gp_step *part = gp_input(step, k);
    /* onnxruntime does not compare the sizes of parts that are all empty. */
    const bool are_empty = !gp_pixel_count(&part->image) && !gp_pixel_count(&step->image);
    if (!are_empty && !gp_same_pixels(&part->image, &step->image))
      return "the shapes of a Concat's inputs do not match";
    if (!gp_is_in_place(step, part, channel)) step->compute = gp_compute_concat;
    channel += part->image.channels;
  }
  return NULL;
}
