/* A prefetcher asks for memory a few cache lines at a time, between two calls of a microkernel.
 * What the epilogue and the next block need then arrives while the multipliers are busy. */
#pragma once

#include "simd/vector.h"
#include "view.h"

enum { GP_MAX_REGIONS = 6, GP_MAX_LINES_AT_ONCE = 24 };

/* A region is rows of floats, in planes. */
typedef struct {
  const float *start;
  int64_t length, rows, row_stride, planes, plane_stride;
} gp_region;

typedef struct {
  gp_region regions[GP_MAX_REGIONS];
  int count;
  int64_t lines, lines_at_once;
  int64_t row; /* in the first plane of the last region */
  const char *next, *end;
} gp_prefetcher;

/* It leaves the regions as they are, because clearing them would show in a small product. */
static void gp_prefetch_reset(gp_prefetcher *prefetcher) {
  prefetcher->count = 0;
  prefetcher->lines = 0;
  prefetcher->lines_at_once = 0;
  prefetcher->row = 0;
  prefetcher->next = NULL;
  prefetcher->end = NULL;
}

/* The regions are fetched from the last to the first. */
static void gp_prefetch_add_region(gp_prefetcher *prefetcher, gp_region region) {
  if (region.length <= 0 || region.rows <= 0 || region.planes <= 0 ||
      prefetcher->count == GP_MAX_REGIONS)
    return;
  if (region.length == region.row_stride) {
    region.length *= region.rows;
    region.rows = 1;
  }
  prefetcher->regions[prefetcher->count] = region;
  prefetcher->count++;
  prefetcher->lines +=
      (region.length * sizeof(float) / GP_LINE_BYTES + 1) * region.rows * region.planes;
}

/* Spreads the regions over this many calls of gp_prefetch_some. */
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
  gp_region *region = &prefetcher->regions[prefetcher->count - 1];
  const float *row = region->start + prefetcher->row * region->row_stride;
  prefetcher->next = (const char *)((uintptr_t)row & -GP_LINE_BYTES);
  prefetcher->end = (const char *)(row + region->length);
  prefetcher->row++;
  if (prefetcher->row == region->rows) {
    prefetcher->row = 0;
    region->start += region->plane_stride;
    region->planes--;
    if (!region->planes) prefetcher->count--;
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
