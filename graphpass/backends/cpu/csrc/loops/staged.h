/* A staged sweep takes any layout. It gathers blocks of operands into buffers, and scatters the
 * results. So the row function gets long runs even where the innermost axis is short. */
#pragma once

#include "loops/walk.h"

/* Copies `count` elements from `index` on between an operand and a dense buffer. */
static void gp_transfer(const gp_operand *operand, const gp_shape *shape, const int64_t *start,
                        int64_t count, char *buffer, bool into_buffer) {
  const int64_t length = shape->dims[0], *strides = operand->strides;
  const int bytes = operand->item_bytes;
  int64_t index[GP_MAX_RANK];
  memcpy(index, start, sizeof index);
  for (; count > 0; gp_next_row(index, shape)) {
    char *address = gp_address(operand, index, shape->rank);
    int64_t run = gp_smaller(count, length - index[0]), rows = 1;
    if (run == length && shape->rank > 1)
      rows = gp_smaller(count / length, shape->dims[1] - index[1]);
    if (rows > length) { /* The longer loop goes inside. */
      for (int64_t j = 0; j < length; j++) {
        char *column = address + j * strides[0], *staged = buffer + j * bytes;
        if (into_buffer) gp_copy(staged, length * bytes, column, strides[1], rows, bytes);
        else gp_copy(column, strides[1], staged, length * bytes, rows, bytes);
      }
      index[1] += rows - 1;
      run *= rows;
    } else if (into_buffer) {
      gp_copy(buffer, bytes, address, strides[0], run, bytes);
    } else {
      gp_copy(address, strides[0], buffer, bytes, run, bytes);
    }
    buffer += run * bytes;
    count -= run;
  }
}

/* Whether the operand has the same row all along the second axis, as a bias has. */
static bool gp_repeats_rows(const gp_operand *operand, const gp_shape *shape) {
  return shape->rank > 1 && operand->strides[1] == 0;
}

/* A buffer holds `count` elements of the row at `row`, over and over. */
typedef struct {
  const char *row;
  int64_t count;
} gp_repetition;

static void gp_sweep_staged(const gp_sweep *sweep, int64_t position, int64_t end) {
  const gp_shape *shape = &sweep->shape;
  const int64_t length = shape->dims[0], wanted = gp_divide_up(end - position, GP_LANES);
  const int64_t vectors = gp_smaller(wanted, gp_larger(GP_STAGE_VECTORS / sweep->count, 1));
  _Alignas(64) char buffers[sweep->count][vectors * GP_VECTOR_BYTES];
  gp_stream streams[sweep->count];
  gp_repetition held[sweep->count];
  memset(held, 0, sizeof held);
  for (int64_t count, index[GP_MAX_RANK]; position < end; position += count) {
    gp_locate(index, shape, position);
    count = gp_smaller(end - position, vectors * GP_LANES);
    /* If blocks end with a row, a buffer of repeated rows serves the next block as it is. */
    if (count < end - position && count > length) count -= (index[0] + count) % length;
    bool is_short = count < GP_LANES;
    bool is_in_plane =
        shape->rank > 1 && !index[0] && count <= (shape->dims[1] - index[1]) * length;
    for (int k = 0; k < sweep->count; k++) {
      const gp_operand *operand = &sweep->operands[k];
      streams[k] = (gp_stream){.data = buffers[k], .mask = operand->data ? -1 : 0};
      if (!operand->data) {
        memset(buffers[k], 0, GP_VECTOR_BYTES);
      } else if (!is_short && gp_is_contiguous(operand, shape)) {
        streams[k].data = operand->data + position * operand->item_bytes;
      } else if (!gp_is_store(sweep, k)) {
        bool repeats = is_in_plane && gp_repeats_rows(operand, shape);
        const char *row = repeats ? gp_address(operand, index, shape->rank) : NULL;
        if (row && row == held[k].row && count <= held[k].count) continue;
        if (is_short) memset(buffers[k], 0, GP_VECTOR_BYTES);
        gp_transfer(operand, shape, index, count, buffers[k], true);
        held[k] = (gp_repetition){.row = row, .count = count};
      }
    }
    gp_run_row(sweep, streams, count);
    for (int k = 0; k < sweep->count; k++)
      if (gp_is_store(sweep, k) && sweep->operands[k].data && streams[k].data == buffers[k])
        gp_transfer(&sweep->operands[k], shape, index, count, buffers[k], false);
  }
}
