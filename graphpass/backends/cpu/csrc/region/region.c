/* A region keeps its images channels-last, so that a vector runs along the channels and fills at
 * any size of image. A call measures every step, and then runs them in chains.
 *
 *     step.h       images, steps, and the function that measures each kind of stage
 *     chain.h      bands of rows, and threads
 *     moves.c      imports, exports, slices and concatenations
 *     dense.c      convolutions as matrix products, with direct.h and winograd.h
 *     depthwise.c, pool.c, resize.c, map.c */
#include "region/region.h"

#include "region/chain.h"

/* A slice has the sizes of its source, and computes nothing. */
static gp_measure *const gp_measures[] = {
    [GP_IMPORT] = GP_EXTERN(gp_measure_import),
    [GP_EXPORT] = GP_EXTERN(gp_measure_export),
    [GP_CONCAT] = GP_EXTERN(gp_measure_concat),
    [GP_DENSE] = GP_EXTERN(gp_measure_dense),
    [GP_DEPTHWISE] = GP_EXTERN(gp_measure_depthwise),
    [GP_TRANSPOSED] = GP_EXTERN(gp_measure_transposed),
    [GP_MAX_POOL] = GP_EXTERN(gp_measure_pool),
    [GP_AVERAGE_POOL] = GP_EXTERN(gp_measure_pool),
    [GP_GLOBAL_AVERAGE] = GP_EXTERN(gp_measure_global_average),
    [GP_NEAREST] = GP_EXTERN(gp_measure_resize),
    [GP_LINEAR] = GP_EXTERN(gp_measure_resize),
    [GP_MAP] = GP_EXTERN(gp_measure_map),
};

typedef struct {
  const gp_call *call;
  gp_step *steps;
  int count;
  OrtAllocator *allocator;
} gp_region_plan;

/* The product is taken in double, where it cannot wrap around. */
static bool gp_is_too_large(const gp_image *image) {
  return (double)image->items * image->size[GP_Y] * image->size[GP_X] * image->pitch > 0x1p48;
}

static void gp_start_steps(const gp_region_plan *r, const gp_stage *stages) {
  for (int i = 0; i < r->count; i++) {
    gp_step *step = &r->steps[i];
    const int64_t channels = stages[i].channels;
    /* Without padding, each row of a window is one run of floats. */
    const bool is_tight = stages[i].kind == GP_IMPORT && channels <= GP_FEW_CHANNELS;
    *step = (gp_step){
        .stage = &stages[i],
        .all = r->steps,
        .image = {.channels = channels, .pitch = is_tight ? channels : gp_pitch_for(channels)},
        .packing.product = &GP_EXTERN(gp_float32),
        .cost = GP_MOVE_COST,
        .row_unit = 1,
        .owner = step,
    };
  }
}

/* A step's scratch depends on the pitch of its source, so the owners have to be known. */
static OrtStatus *gp_measure_steps(const gp_region_plan *r) {
  for (gp_step *step = r->steps; step < r->steps + r->count; step++) {
    if (step->stage->inputs.count) {
      step->image.items = gp_source(step)->items;
      memcpy(step->image.size, gp_source(step)->size, sizeof step->image.size);
    }
    gp_measure *measure = gp_measures[step->stage->kind];
    const char *problem = measure ? measure(step, r->call) : NULL;
    if (problem) return gp_refuse(r->call, problem);
    if (gp_is_too_large(&step->image)) return gp_out_of_memory(r->call);
  }
  return NULL;
}

static void gp_lodge(gp_step *step, const gp_step *in, int64_t channel) {
  step->owner = in->owner;
  step->offset = in->offset + channel;
  step->image.pitch = in->owner->image.pitch;
}

/* Finds the owner of each image, and the last step that uses each buffer. */
static void gp_find_owners(const gp_region_plan *r) {
  for (gp_step *step = r->steps + r->count - 1; step >= r->steps; step--)
    if (step->stage->host) gp_lodge(step, &r->steps[step->stage->host], step->stage->host_channel);
  for (int i = 0; i < r->count; i++) {
    gp_step *step = &r->steps[i];
    if (step->stage->kind == GP_SLICE)
      gp_lodge(step, gp_input(step, 0), step->stage->first_channel);
    step->owner->last_use = i;
    for (int k = 0; k < step->stage->inputs.count; k++) {
      gp_input(step, k)->readers++;
      gp_input(step, k)->owner->last_use = i;
    }
  }
}

/* onnxruntime's arena keeps its pages from one run to the next, where malloc would give those of a
 * large image back to the system. The sanitizer sees only malloc. */
static float *gp_allocate_image(const gp_region_plan *r, const gp_image *image) {
  const size_t bytes = (gp_pixel_count(image) * image->pitch + GP_PANEL) * sizeof(float);
  return GP_GUARDS_BUFFERS ? malloc(bytes) : r->allocator->Alloc(r->allocator, bytes);
}

static void gp_free_image(const gp_region_plan *r, gp_step *owner) {
  if (GP_GUARDS_BUFFERS) free(owner->buffer);
  else if (owner->buffer) r->allocator->Free(r->allocator, owner->buffer);
  owner->buffer = NULL;
}

static OrtStatus *gp_place_image(const gp_region_plan *r, gp_step *step) {
  if (step->stage->kind == GP_EXPORT) return NULL;
  gp_step *owner = step->owner;
  if (!owner->buffer) owner->buffer = gp_allocate_image(r, &owner->image);
  if (!owner->buffer) return gp_out_of_memory(r->call);
  step->image.data = owner->buffer + step->offset;
  return NULL;
}

static OrtStatus *gp_run_steps(const gp_region_plan *r) {
  for (int first = 0, end; first < r->count; first = end) {
    gp_step *steps = r->steps + first;
    end = first + gp_chain_length(steps, r->count - first, r->call->threads);
    ORT_TRY(gp_place_image(r, &r->steps[end - 1]));
    if (steps->compute) ORT_TRY(gp_run_chain(r->call, steps, end - first));
    for (gp_step *step = steps; step < r->steps + end; step++)
      for (int k = 0; k < step->stage->inputs.count; k++)
        if (gp_input(step, k)->owner->last_use < end) gp_free_image(r, gp_input(step, k)->owner);
  }
  return NULL;
}

OrtStatus *GP_EXTERN(gp_run_region)(gp_call *call) {
  const gp_region_parameters *region = call->kernel->parameters;
  gp_view outputs[call->kernel->outputs.count];
  call->stores = outputs;
  gp_region_plan r = {.call = call, .count = region->stages.count};
  r.steps = gp_allocate(call, r.count * sizeof(gp_step));
  if (!r.steps) return gp_out_of_memory(call);
  gp_start_steps(&r, region->stages.items);
  gp_find_owners(&r);
  ORT_TRY(gp_measure_steps(&r));
  for (int i = 0; i < call->kernel->outputs.count; i++)
    ORT_TRY(gp_allocate_output(call, i, &outputs[i]));
  ORT_TRY(gp_open_allocator(call, &r.allocator));
  OrtStatus *status = gp_run_steps(&r);
  for (int i = 0; i < r.count; i++) gp_free_image(&r, &r.steps[i]);
  call->api->ReleaseAllocator(r.allocator);
  return status;
}
