/* This is compiled once for each value of GP_ITEMS_ARE_SIGNED, with a NAME of its own. */
#include "product/integer.h"

#include "call.h"

GP_EXPORTED void NAME(const call *c) {
  const gp_integer_details details = {c->form, c->row_factors, c->column_factors, c->terms};
  const bool widens = gp_takes_shorts(c->form);
  if (widens) gp_widen_items(c->scratch, c->left, c->rows * c->depth);
  run(c, (gp_gemm_args){.product = &gp_integer,
                        .details = &details,
                        .left = widens ? c->scratch : c->left,
                        .left_stride = (1 + widens) * c->depth,
                        .panel_stride = c->offsets ? GP_PANEL : c->depth * GP_PANEL});
}
