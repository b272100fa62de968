/* A reduction over a short row would spend its time on adding up lanes. So each lane takes a row of
 * its own instead: a group of rows is transposed into buffers, and the results back. */
#pragma once

#include "loops/walk.h"
#include "simd/shuffle.h"

enum {
  GP_SHORT_ROW = 64, /* rows below this length go across the lanes */
  /* From memory, the longer of them come several times more slowly than in order. */
  GP_SHORT_UNCACHED_ROW = 32,
  GP_CACHED_ELEMENTS = 1 << 17,
  GP_MAX_COLUMNS = 512, /* the vectors that the buffers of all operands may hold */
};

static bool gp_should_go_across(const gp_sweep *sweep) {
  const int64_t length = sweep->shape.dims[0];
  const int64_t limit = sweep->size > GP_CACHED_ELEMENTS ? GP_SHORT_UNCACHED_ROW : GP_SHORT_ROW;
  return length < limit && length * sweep->count <= GP_MAX_COLUMNS &&
         (length < GP_LANES || sweep->size >= length * GP_LANES);
}

/* Finds `count` rows from `start` on. The lanes after them get the last again. */
static void gp_find_rows(char **rows, const gp_operand *operand, const gp_shape *shape,
                         const int64_t *start, int64_t count) {
  char *row = gp_address(operand, start, shape->rank);
  if (count == GP_LANES && start[1] + count <= shape->dims[1]) {
    GP_UNROLLED(lane, GP_LANES) rows[lane] = row + lane * operand->strides[1];
    return;
  }
  int64_t index[GP_MAX_RANK];
  memcpy(index, start, sizeof index);
  GP_EACH_LANE(lane) {
    rows[lane] = gp_address(operand, index, shape->rank);
    if (lane + 1 < count) gp_next_row(index, shape);
  }
}

static bool gp_has_squares(const gp_operand *operand, int64_t length) {
  return length >= GP_LANES && operand->item_bytes == sizeof(float);
}

static void gp_gather_columns(char *columns, char *const *rows, const gp_operand *operand,
                              int64_t length) {
  const int bytes = operand->item_bytes;
  float *floats = (float *)columns;
  if (gp_has_squares(operand, length)) {
    for (int64_t next = 0; next < length; next += GP_LANES) {
      const int64_t j = gp_smaller(next, length - GP_LANES);
      gp_f32 square[GP_LANES];
      GP_UNROLLED(n, GP_LANES) square[n] = gp_read((float *)rows[n] + j);
      gp_transpose_vectors(square);
      GP_UNROLLED(n, GP_LANES) gp_write(floats + (j + n) * GP_LANES, square[n]);
    }
  } else if (bytes == sizeof(float)) {
    for (int64_t j = 0; j < length; j++) {
      gp_f32 column;
      GP_UNROLLED(lane, GP_LANES) column[lane] = ((float *)rows[lane])[j];
      gp_write(floats + j * GP_LANES, column);
    }
  } else {
    GP_EACH_LANE(lane)
      gp_copy(columns + lane * bytes, GP_LANES * bytes, rows[lane], bytes, length, bytes);
  }
}

static void gp_scatter_columns(char *const *rows, const char *columns, const gp_operand *operand,
                               int64_t length) {
  const int bytes = operand->item_bytes;
  const float *floats = (const float *)columns;
  if (gp_has_squares(operand, length)) {
    for (int64_t next = 0; next < length; next += GP_LANES) {
      const int64_t j = gp_smaller(next, length - GP_LANES);
      gp_f32 square[GP_LANES];
      GP_UNROLLED(n, GP_LANES) square[n] = gp_read(floats + (j + n) * GP_LANES);
      gp_transpose_vectors(square);
      GP_UNROLLED(n, GP_LANES) gp_write((float *)rows[n] + j, square[n]);
    }
  } else if (bytes == sizeof(float)) {
    GP_UNROLLED(lane, GP_LANES) {
      float *row = (float *)rows[lane];
      for (int64_t j = 0; j < length; j++) row[j] = floats[j * GP_LANES + lane];
    }
  } else {
    GP_EACH_LANE(lane)
      gp_copy(rows[lane], bytes, columns + lane * bytes, GP_LANES * bytes, length, bytes);
  }
}

/* Whether every row of the operand is the same one. */
static bool gp_has_one_row(const gp_operand *operand, const gp_shape *shape) {
  for (int axis = 1; axis < shape->rank; axis++)
    if (operand->strides[axis]) return false;
  return true;
}

/* Each operand is either dense or constant along a row. The range is whole rows. */
GP_OUT_OF_LINE void gp_sweep_across(const gp_sweep *sweep, int64_t position, int64_t end) {
  gp_trace("rows/across");
  const gp_shape *shape = &sweep->shape;
  const gp_operand *operands = sweep->operands;
  const gp_row_mode mode = {.hoisted = sweep->hoisted, .is_across = true};
  const int64_t length = shape->dims[0], total = (end - position) / length;
  int bytes = sizeof(float);
  for (int k = 0; k < sweep->count; k++) bytes = gp_larger(bytes, operands[k].item_bytes);
  /* An operand that takes no part may be of any type, and has one vector. */
  _Alignas(64) char buffers[sweep->count][gp_larger(length * GP_LANES * bytes, GP_VECTOR_BYTES)];
  gp_stream streams[sweep->count];
  int64_t columns[sweep->count], index[GP_MAX_RANK];
  for (int k = 0; k < sweep->count; k++) {
    columns[k] = operands[k].strides[0] ? length : 1;
    streams[k] = (gp_stream){.data = buffers[k], .mask = operands[k].strides[0] ? -1 : 0};
    if (!operands[k].data) memset(buffers[k], 0, GP_VECTOR_BYTES);
  }
  gp_locate(index, shape, position);
  for (int64_t done = 0; done < total; done += GP_LANES) {
    const int64_t count = gp_smaller(GP_LANES, total - done);
    char *rows[GP_LANES];
    for (int k = 0; k < sweep->count; k++) {
      if (!operands[k].data || gp_is_store(sweep, k)) continue;
      if (done > 0 && gp_has_one_row(&operands[k], shape)) continue;
      gp_find_rows(rows, &operands[k], shape, index, count);
      gp_gather_columns(buffers[k], rows, &operands[k], columns[k]);
    }
    sweep->kernel->row_in_mode(streams, length * GP_LANES, mode);
    for (int k = 0; k < sweep->count; k++) {
      if (!operands[k].data || !gp_is_store(sweep, k)) continue;
      gp_find_rows(rows, &operands[k], shape, index, count);
      gp_scatter_columns(rows, buffers[k], &operands[k], columns[k]);
    }
    if (count == GP_LANES && index[1] + count < shape->dims[1]) index[1] += count;
    else
      for (int64_t n = 0; n < count; n++) gp_next_row(index, shape);
  }
}
