/* Asking for memory a few cache lines at a time, between the tiles of a product. What the epilogue
 * and the next block need then arrives while the multipliers are busy. */
#pragma once

#include "vector.h"
#include "view.h"

enum { GP_LINE_BYTES = 64, GP_MAX_REGIONS = 6, GP_MAX_LINES_AT_ONCE = 24 };

/* Rows of floats, in planes. */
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
} gp_ahead;

static void gp_start_ahead(gp_ahead *ahead) {
  ahead->count = ahead->lines = ahead->lines_at_once = ahead->row = 0;
  ahead->next = ahead->end = NULL;
}

/* The regions are fetched from the last to the first. */
static void gp_expect(gp_ahead *ahead, gp_region region) {
  if (region.length <= 0 || region.rows <= 0 || region.planes <= 0 || ahead->count == GP_MAX_REGIONS) return;
  if (region.length == region.row_stride) region.length *= region.rows, region.rows = 1;
  ahead->regions[ahead->count++] = region;
  ahead->lines += (region.length * sizeof(float) / GP_LINE_BYTES + 1) * region.rows * region.planes;
}

static void gp_spread_over(gp_ahead *ahead, int64_t tiles) {
  ahead->lines_at_once = gp_smaller(gp_divide_up(ahead->lines, tiles), GP_MAX_LINES_AT_ONCE);
}

static bool gp_advance(gp_ahead *ahead) {
  if (!ahead->count) return ahead->lines_at_once = 0;
  gp_region *region = &ahead->regions[ahead->count - 1];
  const float *row = region->start + ahead->row * region->row_stride;
  ahead->next = (const char *)((uintptr_t)row & -GP_LINE_BYTES), ahead->end = (const char *)(row + region->length);
  if (++ahead->row == region->rows) {
    ahead->row = 0, region->start += region->plane_stride;
    ahead->count -= --region->planes == 0;
  }
  return true;
}

GP_INLINE void gp_fetch_some(gp_ahead *ahead) {
  for (int64_t lines = ahead->lines_at_once; lines > 0 && (ahead->next < ahead->end || gp_advance(ahead));) {
    const char *next = ahead->next, *end = ahead->end;
    for (; lines > 0 && next < end; lines--, next += GP_LINE_BYTES) gp_prefetch(next);
    ahead->next = next;
  }
}
