/* A recurrence runs the steps of an unrolled recurrent cell. Each multiplies the first state by a
 * matrix of constant weights, and computes the next states from that product, element by element.
 *
 * The inputs are the first state, the weights, and the operands of the cell. The outputs are the
 * states after the last step, and then the stacks of those that are kept from every step. */
#pragma once

#include "product/formats.h"

/* At step t, a tensor is used at the index `first + t * stride` of `axis`. */
typedef struct {
  int axis;
  int64_t first, stride; /* a stride of 0 means that it is used whole */
} gp_sequence;

enum { GP_MAX_CELL_OPERANDS = 32, GP_MAX_STATES = 4, GP_NOT_CARRIED = -1 };

typedef struct {
  int64_t steps, hidden, gates; /* the weights are [hidden, gates * hidden] */
  int states;
  int carried[GP_MAX_CELL_OPERANDS]; /* for each input, the state that follows it after one step */
  gp_sequence inputs[GP_MAX_CELL_OPERANDS], outputs[2 * GP_MAX_STATES];
} gp_recurrence_parameters;
