/* An item of work is one head: its past is copied, and its new rows are turned. */
#include "rotary/rotary.h"

#include "loops/sweep.h"
#include "rotary/rotate.h"

enum { GP_HEADS, GP_COS, GP_SIN, GP_PAST };
enum { GP_TASK_FLOATS = 1 << 16 }; /* the elements for which waking a thread pays */

typedef struct {
  gp_operand turned[GP_PAST], result;
  const char *past;
  gp_shape grid; /* 1, 1, and the axes of the heads */
  int64_t half, past_rows, new_rows;
} gp_rotary_plan;

static void gp_turn_heads(void *argument, int64_t first, int64_t end) {
  const gp_rotary_plan *p = argument;
  const int64_t row_bytes = 2 * p->half * sizeof(float), past_bytes = p->past_rows * row_bytes;
  int64_t index[GP_MAX_RANK];
  for (int64_t head = first; head < end; head++) {
    gp_locate(index, &p->grid, head);
    char *to = gp_address(&p->result, index, p->grid.rank);
    if (past_bytes) memcpy(to, p->past + head * past_bytes, past_bytes);
    for (to += past_bytes; index[1] < p->new_rows; index[1]++, to += row_bytes) {
      const float *rows[GP_PAST];
      for (int k = 0; k < GP_PAST; k++)
        rows[k] = (float *)gp_address(&p->turned[k], index, p->grid.rank);
      gp_rotate((float *)to, rows[GP_HEADS], rows[GP_COS], rows[GP_SIN], p->half, p->half);
    }
  }
}

OrtStatus *GP_EXTERN(gp_run_rotary)(gp_call *call) {
  const gp_rotary_parameters *rotary = call->kernel->parameters;
  const gp_view *past = gp_anchor_operand(call, GP_PAST);
  gp_view views[GP_PAST], parts[2] = {0}, result;
  gp_shape *turned = &parts[1].shape;
  for (int k = 0; k < GP_PAST; k++) {
    views[k] = *gp_anchor_operand(call, k);
    if ((k == GP_HEADS && !gp_transpose(&views[k], rotary->order)) ||
        views[k].shape.rank < 1 + (k == GP_HEADS) || views[k].shape.dims[0] != 2 * rotary->half ||
        !gp_broadcast_into(turned, &views[k].shape))
      return gp_refuse(call, "the operands of a rotary embedding do not fit");
  }
  result.shape = *turned;
  if (past) parts[0] = *past;
  if (past && (past->shape.rank != turned->rank || !gp_concatenate(&result.shape, parts, 2, 1)))
    return gp_refuse(call, "the shapes of a Concat's inputs do not match");
  ORT_TRY(gp_allocate_output(call, 0, &result));
  if (gp_size(&result.shape) == 0) return NULL;
  if (past && gp_size(turned) == 0) { /* The past alone has set the other sizes. */
    /* Empty parts whose sizes differ can make a result that onnxruntime leaves unwritten. */
    if (gp_bytes(past)) memcpy(result.data, past->data, gp_bytes(past));
    else memset(result.data, 0, gp_bytes(&result));
    return NULL;
  }

  gp_trace(past ? "rotary/appended" : "rotary/plain");
  gp_rotary_plan p = {
      .past = past ? past->data : NULL,
      .grid = result.shape,
      .half = rotary->half,
      .past_rows = past ? past->shape.dims[1] : 0,
      .new_rows = turned->dims[1],
  };
  p.grid.dims[0] = p.grid.dims[1] = 1;
  gp_take_part(&p.result, &result, p.grid.rank);
  for (int k = 0; k < GP_PAST; k++) {
    views[k].data = gp_anchor_operand(call, k)->data; /* It may have moved. */
    gp_take_part(&p.turned[k], &views[k], p.grid.rank);
  }
  const int64_t tasks = gp_task_count(call, (double)gp_size(&result.shape) / GP_TASK_FLOATS);
  return gp_in_parallel(call, (gp_job){gp_turn_heads, &p, gp_size(&p.grid), tasks});
}
