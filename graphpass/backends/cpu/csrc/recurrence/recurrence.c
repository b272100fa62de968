/* A step is cut into tiles of the states. A tile computes its columns of every gate, and runs the
 * cell on them while they are in the cache. So a thread reads only its own columns of the weights.
 */
#include "recurrence/recurrence.h"

#include "loops/sweep.h"
#include "loops/workspace.h"
#include "product/product.h"
#include "recurrence/team.h"

enum {
  GP_TILE_ROWS = 48,
  GP_TILE_COLUMNS = 4 * GP_PANEL,
  GP_TILE_DEPTH = 512,
  GP_MEMBER_PRODUCTS = 1 << 17, /* the multiply-adds of a step that repay waiting for a thread */
};

typedef struct {
  const gp_call *call;
  const gp_recurrence_parameters *cell;
  int64_t batch, tile_rows, tile_columns, tiles_down;
  int64_t input_steps[GP_MAX_CELL_OPERANDS], output_steps[2 * GP_MAX_STATES]; /* in bytes */
  float *states; /* [2][state][batch][pitch]: a step reads one half, and writes the other */
  int64_t pitch;
  gp_team team;
} gp_recurrence_plan;

typedef struct {
  const gp_recurrence_plan *plan;
  int64_t step, row, rows, column, columns;
  float *product; /* [row][gate][tile_columns] */
  int64_t pitch;
} gp_tile;

static gp_operand gp_matrix(const float *data, int64_t pitch) {
  return (gp_operand){.data = (char *)data,
                      .item_bytes = sizeof(float),
                      .strides = {sizeof(float), pitch * sizeof(float)}};
}

static gp_operand gp_state_after(const gp_recurrence_plan *r, int state, int64_t step) {
  return gp_matrix(r->states + (step % 2 * r->cell->states + state) * r->batch * r->pitch,
                   r->pitch);
}

static gp_operand gp_at_step(const gp_view *first, int64_t step, int64_t step_bytes) {
  gp_operand operand = {0};
  gp_take_part(&operand, first, 2);
  operand.data += step * step_bytes;
  return operand;
}

static gp_operand gp_within(const gp_tile *tile, gp_operand operand) {
  operand.data = gp_address(&operand, (int64_t[]){tile->column, tile->row}, 2);
  return operand;
}

static void gp_multiply_state(const gp_tile *tile) {
  const gp_recurrence_plan *r = tile->plan;
  const int64_t hidden = r->cell->hidden, gates = r->cell->gates;
  gp_operand state = tile->step ? gp_state_after(r, 0, tile->step - 1)
                                : gp_at_step(gp_anchor_operand(r->call, 0), 0, 0);
  const float *weights = (const float *)gp_anchor_operand(r->call, 1)->data + tile->column * hidden;
  gp_gemm_args p = {
      .product = &GP_EXTERN(gp_float32),
      .left = (const float *)(state.data + tile->row * state.strides[1]),
      .left_stride = state.strides[1] / sizeof(float),
      .panel_stride = hidden * GP_PANEL,
      .depth = hidden,
      /* A single row of the microkernel's tiles reads each panel once, however deep that is. */
      .slice = tile->rows > GP_GEMM_ROWS ? gp_part_size(hidden, GP_TILE_DEPTH, 1) : 0,
      .result_stride = tile->pitch,
  };
  int64_t gate_floats = gp_round_up(hidden, GP_PANEL) * hidden, direction = tile->step % 2 ? -1 : 1;
  for (int64_t gate = direction > 0 ? 0 : gates - 1; 0 <= gate && gate < gates; gate += direction) {
    const bool is_last = gate + direction < 0 || gate + direction == gates;
    p.right = weights + gate * gate_floats;
    p.result = tile->product + gate * r->tile_columns;
    gp_gemm(&p, tile->rows, tile->columns, is_last ? p.right : p.right + direction * gate_floats);
  }
}

static gp_operand gp_tile_load(const gp_tile *tile, int k) {
  const gp_recurrence_plan *r = tile->plan;
  const gp_kernel *kernel = r->call->kernel;
  const gp_load *load = &kernel->loads.items[k];
  if (load->input == kernel->inputs.count) /* each piece of the product is a gate */
    return gp_matrix(tile->product + load->index * r->tile_columns, tile->pitch);
  int state = r->cell->carried[load->input];
  if (state != GP_NOT_CARRIED && tile->step > 0)
    return gp_within(tile, gp_state_after(r, state, tile->step - 1));
  return gp_within(tile, gp_at_step(&r->call->loads[k], tile->step, r->input_steps[load->input]));
}

static gp_operand gp_tile_store(const gp_tile *tile, int s) {
  const gp_recurrence_plan *r = tile->plan;
  if (s < r->cell->states && tile->step < r->cell->steps - 1)
    return gp_within(tile, gp_state_after(r, s, tile->step));
  return gp_within(tile, gp_at_step(&r->call->stores[s], tile->step, r->output_steps[s]));
}

static void gp_run_cell(const gp_tile *tile) {
  const gp_kernel *kernel = tile->plan->call->kernel;
  int loads = kernel->loads.count, count = loads + kernel->stores.count;
  gp_operand operands[count];
  for (int k = 0; k < count; k++)
    operands[k] = k < loads ? gp_tile_load(tile, k) : gp_tile_store(tile, k - loads);
  gp_shape shape = {.rank = 2, .dims = {tile->columns, tile->rows}};
  gp_sweep sweep = {.kernel = kernel, .shape = shape, .operands = operands, .count = count};
  gp_collapse(&sweep);
  gp_sweep_range(&sweep, 0, tile->rows * tile->columns);
}

static void gp_run_tile(void *argument, int64_t step, int64_t number) {
  gp_tile *tile = argument;
  const gp_recurrence_plan *r = tile->plan;
  tile->step = step;
  tile->row = number % r->tiles_down * r->tile_rows;
  tile->column = number / r->tiles_down * r->tile_columns;
  tile->rows = gp_smaller(r->tile_rows, r->batch - tile->row);
  tile->columns = gp_smaller(r->tile_columns, r->cell->hidden - tile->column);
  gp_multiply_state(tile);
  gp_run_cell(tile);
}

/* A task that gets no workspace leaves the work to the others. */
static void gp_run_member(void *argument, int64_t first, int64_t end) {
  gp_recurrence_plan *r = argument;
  gp_tile tile = {.plan = r, .pitch = gp_odd_lines(r->cell->gates * r->tile_columns)};
  gp_buffer buffer = {.pointer = &tile.product, .floats = r->tile_rows * tile.pitch};
  gp_workspace workspace;
  if (gp_team_is_done(&r->team) || !gp_workspace_open(&workspace, &buffer, 1)) return;
  gp_team_join(&r->team, gp_run_tile, &tile);
  gp_workspace_close(&workspace);
}

/* Slices a view to what the first step uses. Returns false if a step would leave the tensor. */
static bool gp_take_first_step(gp_view *view, gp_sequence sequence, int64_t steps,
                               int64_t *step_bytes) {
  if (!sequence.stride) return true;
  int axis = gp_axis(&view->shape, sequence.axis);
  int64_t last = sequence.first + (steps - 1) * sequence.stride;
  if (axis < 0 || gp_larger(sequence.first, last) >= view->shape.dims[axis]) return false;
  view->data += sequence.first * view->strides[axis];
  *step_bytes = sequence.stride * view->strides[axis];
  for (view->shape.rank--; axis < view->shape.rank; axis++) {
    view->shape.dims[axis] = view->shape.dims[axis + 1];
    view->strides[axis] = view->strides[axis + 1];
  }
  return true;
}

/* Finds the loads of the first step, and the shape that they broadcast to. The pass has proven that
 * every state has that shape after every step. */
static bool gp_resolve_cell(gp_recurrence_plan *r, gp_shape *shape) {
  const gp_call *call = r->call;
  const gp_kernel *kernel = call->kernel;
  const int64_t hidden = r->cell->hidden;
  *shape = gp_anchor_operand(call, 0)->shape;
  int64_t weights = r->cell->gates * gp_round_up(hidden, GP_PANEL) * hidden;
  if (shape->rank != 2 || shape->dims[0] != hidden) return false;
  if (gp_size(&gp_anchor_operand(call, 1)->shape) != weights) return false;

  gp_view inputs[kernel->inputs.count];
  for (int i = 0; i < kernel->inputs.count; i++) {
    inputs[i] = call->inputs[i];
    if (!gp_take_first_step(&inputs[i], r->cell->inputs[i], r->cell->steps, &r->input_steps[i]))
      return false;
  }
  for (int k = 0; k < kernel->loads.count; k++) {
    const gp_load *load = &kernel->loads.items[k];
    if (load->input == kernel->inputs.count) continue;
    if (!gp_resolve_load(&call->loads[k], load, inputs)) return false;
    if (!gp_broadcast_into(shape, &call->loads[k].shape)) return false;
  }
  return shape->rank == 2 && shape->dims[0] == hidden;
}

static OrtStatus *gp_place_states(gp_recurrence_plan *r, const gp_shape *state) {
  const int64_t steps = r->cell->steps, hidden = r->cell->hidden;
  const gp_shape stacks[] = {{.rank = 3, .dims = {hidden, r->batch, steps}},
                             {.rank = 3, .dims = {hidden, steps, r->batch}}};
  for (int s = 0; s < r->call->kernel->stores.count; s++) {
    gp_sequence sequence = r->cell->outputs[s];
    gp_view *store = &r->call->stores[s];
    store->shape = sequence.stride ? stacks[sequence.axis] : *state;
    ORT_TRY(gp_allocate_output(r->call, s, store));
    gp_take_first_step(store, sequence, steps, &r->output_steps[s]);
  }
  return NULL;
}

/* Returns how many threads can share a step. */
static int64_t gp_plan_tiles(gp_recurrence_plan *r) {
  const int64_t hidden = r->cell->hidden;
  r->tile_rows = gp_smaller(gp_part_size(r->batch, GP_TILE_ROWS, GP_GEMM_ROWS), r->batch);
  r->tiles_down = gp_divide_up(r->batch, r->tile_rows);
  r->tile_columns = gp_smaller(GP_TILE_COLUMNS, gp_round_up(hidden, GP_PANEL));
  r->team.rounds = r->cell->steps;
  r->team.items = r->tiles_down * gp_divide_up(hidden, r->tile_columns);
  /* With few rows the time goes into reading the weights, not into multiplying. */
  int64_t products = gp_larger(r->batch, 4) * r->cell->gates * hidden * hidden;
  int64_t worthwhile = gp_smaller(products / GP_MEMBER_PRODUCTS, r->team.items);
  return gp_larger(gp_smaller(worthwhile, r->call->threads), 1);
}

OrtStatus *GP_EXTERN(gp_run_recurrence)(gp_call *call) {
  gp_recurrence_plan r = {.call = call, .cell = call->kernel->parameters};
  gp_shape shape;
  if (!gp_resolve_cell(&r, &shape))
    return gp_refuse(call, "the operands of a recurrent cell do not fit");
  r.batch = shape.dims[1];
  ORT_TRY(gp_place_states(&r, &shape));
  if (r.batch == 0) return NULL;

  int64_t members = gp_plan_tiles(&r), claim_bytes = r.team.items * sizeof(gp_counter);
  r.pitch = gp_odd_lines(r.cell->hidden);
  int64_t state_floats = 2 * r.cell->states * r.batch * r.pitch;
  gp_buffer buffers[] = {{&r.team.claims, claim_bytes / sizeof(float)}, {&r.states, state_floats}};
  ORT_TRY(gp_allocate_buffers(call, buffers, 2));
  memset(r.team.claims, 0, claim_bytes);

  gp_trace("recurrence/tiled");
  gp_job job = {.run = gp_run_member, .argument = &r, .items = members, .tasks = members};
  ORT_TRY(gp_in_parallel(call, job));
  return gp_team_is_done(&r.team) ? NULL : gp_out_of_memory(call);
}
