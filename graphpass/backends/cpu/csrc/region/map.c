/* A map runs a generated formula on each pixel. Its inputs have its channels, and are broadcast
 * along the other axes. */
#include "region/step.h"

static bool gp_broadcast_size(int64_t *size, int64_t other) {
  if (*size == 1) *size = other;
  return other == 1 || other == *size;
}

static const gp_image *gp_operand_of(const gp_piece *piece, int k) {
  if (k == piece->step->stage->inputs.count) return &piece->result;
  return k ? &gp_input(piece->step, k)->image : &piece->source;
}

/* Returns how many rows from `row` on every operand walks with one pitch. */
static int64_t gp_rows_at_once(const gp_piece *piece, int64_t row) {
  const int64_t height = piece->result.size[GP_Y];
  int64_t rows = piece->rows.end - row;
  for (int k = 0; k < piece->step->stage->inputs.count; k++) {
    const gp_image *input = gp_operand_of(piece, k);
    if (gp_same_pixels(input, &piece->result) || gp_pixel_count(input) == 1) continue;
    if (gp_area(input) != 1 && gp_area(input) != gp_area(&piece->result)) return 1;
    rows = gp_smaller(rows, height - row % height);
  }
  return rows;
}

static gp_pixels gp_broadcast_row(const gp_image *image, const gp_image *whole, int64_t row) {
  if (gp_same_pixels(image, whole)) return (gp_pixels){gp_pixel(image, row, 0), image->pitch};
  const int64_t height = whole->size[GP_Y];
  const int64_t item = image->items > 1 ? row / height : 0;
  const int64_t y = image->size[GP_Y] > 1 ? row % height : 0;
  const bool moves = image->size[GP_X] > 1 || (whole->size[GP_X] == 1 && image->size[GP_Y] > 1);
  return (gp_pixels){gp_pixel(image, item * image->size[GP_Y] + y, 0), moves ? image->pitch : 0};
}

static void gp_compute_map(const gp_piece *piece) {
  const gp_stage *stage = piece->step->stage;
  gp_trace("region/map");
  int64_t channels = gp_length(piece->channels);
  if (!stage->reduces) channels = gp_round_up(channels, GP_LANES);
  gp_pixels operands[stage->inputs.count + 1];
  for (int64_t row = piece->rows.first, rows; row < piece->rows.end; row += rows) {
    rows = gp_rows_at_once(piece, row);
    bool is_one_run = !stage->reduces;
    for (int k = 0; k <= stage->inputs.count; k++) {
      operands[k] = gp_broadcast_row(gp_operand_of(piece, k), &piece->result, row);
      operands[k].data += piece->channels.first;
      is_one_run &= operands[k].pitch == channels;
    }
    const int64_t pixels = rows * piece->result.size[GP_X];
    if (is_one_run) stage->formula(operands, 1, pixels * channels);
    else stage->formula(operands, pixels, channels);
  }
}

const char *GP_EXTERN(gp_measure_map)(gp_step *step, const gp_call *call) {
  step->rows_read = gp_same_rows;
  step->compute = gp_compute_map;
  gp_image *image = &step->image;
  for (int k = 1; k < step->stage->inputs.count; k++) {
    const gp_image *input = &gp_input(step, k)->image;
    if (!gp_broadcast_size(&image->items, input->items) ||
        !gp_broadcast_size(&image->size[GP_Y], input->size[GP_Y]) ||
        !gp_broadcast_size(&image->size[GP_X], input->size[GP_X]))
      return "the shapes of the operands do not broadcast";
  }
  step->cost *= 2;
  step->splits_channels = step->is_channelwise = !step->stage->reduces;
  return NULL;
}
