/* A prefetcher asks for memory a few cache lines at a time, between two calls of a microkernel.
 * What the epilogue and the next block need then arrives while the multipliers are busy. */
#pragma once

#include "simd/vector.h"
#include "view.h"

enum { GP_MAX_FOOTPRINTS = 6, GP_MAX_LINES_AT_ONCE = 24 };

/* A footprint is rows of floats, in planes. */
typedef struct {
  const float *start;
  int64_t length, rows, row_stride, planes, plane_stride;
} gp_footprint;

typedef struct {
  gp_footprint footprints[GP_MAX_FOOTPRINTS];
  int count;
  int64_t lines, lines_at_once;
  int64_t row; /* in the first plane of the last footprint */
  const char *next, *end;
} gp_prefetcher;

/* The footprints stay as they are, because clearing them would show in a small product. */
static void gp_prefetch_reset(gp_prefetcher *prefetcher) {
  prefetcher->count = 0;
  prefetcher->lines = 0;
  prefetcher->lines_at_once = 0;
  prefetcher->row = 0;
  prefetcher->next = NULL;
  prefetcher->end = NULL;
}

/* The footprints are fetched from the last to the first. */
static void gp_prefetch_add(gp_prefetcher *prefetcher, gp_footprint footprint) {
  if (footprint.length <= 0 || footprint.rows <= 0 || footprint.planes <= 0 ||
      prefetcher->count == GP_MAX_FOOTPRINTS)
    return;
  if (footprint.length == footprint.row_stride) {
    footprint.length *= footprint.rows;
    footprint.rows = 1;
  }
  prefetcher->footprints[prefetcher->count] = footprint;
  prefetcher->count++;
  prefetcher->lines +=
      (footprint.length * sizeof(float) / GP_LINE_BYTES + 1) * footprint.rows * footprint.planes;
}

/* Spreads the footprints over this many calls of gp_prefetch_some. */
static void gp_prefetch_set_rate(gp_prefetcher *prefetcher, int64_t calls) {
  prefetcher->lines_at_once =
      gp_smaller(gp_divide_up(prefetcher->lines, calls), GP_MAX_LINES_AT_ONCE);
}

/* Returns whether there is another row. */
static bool gp_prefetch_next_row(gp_prefetcher *prefetcher) {
  if (!prefetcher->count) {
    prefetcher->lines_at_once = 0;
    return false;
  }
  gp_footprint *footprint = &prefetcher->footprints[prefetcher->count - 1];
  const float *row = footprint->start + prefetcher->row * footprint->row_stride;
  prefetcher->next = (const char *)((uintptr_t)row & -GP_LINE_BYTES);
  prefetcher->end = (const char *)(row + footprint->length);
  prefetcher->row++;
  if (prefetcher->row == footprint->rows) {
    prefetcher->row = 0;
    footprint->start += footprint->plane_stride;
    footprint->planes--;
    if (!footprint->planes) prefetcher->count--;
  }
  return true;
}

GP_INLINE void gp_prefetch_some(gp_prefetcher *prefetcher) {
  int64_t lines = prefetcher->lines_at_once;
  while (lines > 0 && (prefetcher->next < prefetcher->end || gp_prefetch_next_row(prefetcher))) {
    const char *next = prefetcher->next, *end = prefetcher->end;
    for (; lines > 0 && next < end; lines--, next += GP_LINE_BYTES) gp_prefetch(next);
    prefetcher->next = next;
  }
}
