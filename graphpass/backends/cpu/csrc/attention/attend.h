/* The attention that several families share, on views whose shapes have been checked. */
#pragma once

#include "attention/attention.h"
#include "ort/call.h"

enum { GP_QUERY, GP_KEY, GP_VALUE, GP_RESULT };

typedef struct {
  int64_t keys;
  /* With it, query i sees the keys up to i + `past`. */
  bool is_causal;
  int64_t past;
  /* If not NULL, it is added to each row of scores, and has whole vectors. */
  const float *key_bias;
} gp_attention_extras;

#define gp_attend GP_EXTERN(gp_attend)

/* The key is [..., depth, keys]. With repeats, the views of it and of the value have the query's
 * number of heads, and the stride from one of their own heads to the next. */
OrtStatus *gp_attend(const gp_call *, const gp_attention_parameters *, const gp_view views[4],
                     const gp_attention_extras *);
