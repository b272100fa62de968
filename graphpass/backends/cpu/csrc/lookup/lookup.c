/* An item of work is one item of the batch. Its rows go from the tables straight to their place. */
#include "lookup/lookup.h"

#include "ort/call.h"
#include "simd/prefetch.h"
#include "simd/shuffle.h"

enum {
  GP_TASK_FLOATS = 1 << 15, /* the elements for which waking a thread pays */
  GP_BLOCK_ITEMS = 16,      /* their results stay in the cache from one part to the next */
  GP_ROWS_AHEAD = 24,       /* so many are on their way from memory */
};

typedef struct {
  const gp_call *call;
  gp_indices floats;
  float *result;
  int64_t items, item_floats;
} gp_lookup_plan;

/* Many embeddings are shorter than a vector. */
GP_INLINE void gp_copy_row(float *to, const float *from, int64_t width) {
  if (width >= GP_LANES || width < 4) return gp_copy_floats(to, from, 1, width);
  for (int64_t next = 0; next < width; next += 4) {
    const int64_t i = gp_smaller(next, width - 4);
    memcpy(to + i, from + i, 4 * sizeof(float));
  }
}

static void gp_copy_part(const gp_lookup_plan *p, int k, float *to, int64_t first, int64_t end) {
  const gp_view *part = gp_anchor_operand(p->call, 2 * k);
  const gp_view *table = gp_anchor_operand(p->call, 2 * k + 1);
  const int64_t floats = p->floats.items[k];
  if (!table) {
    for (int64_t item = first; item < end; item++, to += p->item_floats)
      gp_copy_row(to, (const float *)part->data + item * floats, floats);
    return;
  }
  const int64_t width = table->shape.dims[0], rows = table->shape.dims[1];
  const int64_t *indices = (const int64_t *)part->data;
  const int64_t count = floats / width, last = p->items * count - 1;
  const float *data = (const float *)table->data;
  for (int64_t i = first * count; i < end * count; to += p->item_floats)
    for (int64_t place = 0; place < floats; place += width, i++) {
      const int64_t ahead = indices[gp_smaller(i + GP_ROWS_AHEAD, last)] * width;
      for (int64_t c = 0; c < width; c += GP_LINE_FLOATS)
        gp_prefetch(data + gp_larger(ahead, 0) + c);
      const int64_t row = indices[i] < 0 ? indices[i] + rows : indices[i];
      gp_copy_row(to + place, data + row * width, width);
    }
}

static void gp_join_items(void *argument, int64_t first, int64_t end) {
  const gp_lookup_plan *p = argument;
  for (int64_t item = first; item < end; item += GP_BLOCK_ITEMS) {
    float *to = p->result + item * p->item_floats;
    for (int k = 0; k < p->floats.count; to += p->floats.items[k++])
      gp_copy_part(p, k, to, item, gp_smaller(item + GP_BLOCK_ITEMS, end));
  }
}

static bool gp_are_in_table(const gp_view *indices, int64_t rows) {
  const int64_t *items = (const int64_t *)indices->data, count = gp_size(&indices->shape);
  for (int64_t i = 0; i < count; i++)
    if (items[i] < -rows || items[i] >= rows) return false;
  return true;
}

OrtStatus *GP_EXTERN(gp_run_lookup)(gp_call *call) {
  const gp_lookup_parameters *lookup = call->kernel->parameters;
  gp_lookup_plan p = {.call = call, .floats = lookup->floats};
  for (int k = 0; k < p.floats.count; k++) {
    const gp_view *part = gp_anchor_operand(call, 2 * k),
                  *table = gp_anchor_operand(call, 2 * k + 1);
    if (table && (table->shape.rank != 2 || !table->shape.dims[0] ||
                  p.floats.items[k] % table->shape.dims[0]))
      return gp_refuse(call, "a table does not fit its lookup");
    if (table && !gp_are_in_table(part, table->shape.dims[1]))
      return gp_refuse(call, "indices element out of data bounds");
    const int64_t floats = gp_size(&part->shape) * (table ? table->shape.dims[0] : 1);
    if (k == 0) p.items = floats / p.floats.items[k];
    if (floats != p.items * p.floats.items[k])
      return gp_refuse(call, "the shapes of a Concat's inputs do not match");
    p.item_floats += p.floats.items[k];
  }

  gp_view result = {.shape.rank = lookup->dims.count + 1};
  for (int i = 0; i < lookup->dims.count; i++) result.shape.dims[i] = lookup->dims.items[i];
  result.shape.dims[lookup->dims.count] = p.items;
  ORT_TRY(gp_allocate_output(call, 0, &result));
  p.result = (float *)result.data;
  gp_trace("lookup/joined");
  const int64_t tasks = gp_task_count(call, (double)p.items * p.item_floats / GP_TASK_FLOATS);
  return gp_in_parallel(call, (gp_job){gp_join_items, &p, p.items, tasks});
}
