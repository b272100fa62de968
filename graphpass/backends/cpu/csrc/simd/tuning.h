/* These sizes depend on the instruction set: on the width of its vectors, and on how many it holds.
 *
 * GP_GEMM_ROWS, GP_GEMM_PANELS  The largest tile of the matrix microkernel.
 * GP_GEMV_PANELS                Its width for a single row.
 * GP_CONV_FILTERS               The height of a tile of the convolution's microkernel.
 * GP_MIN_WINOGRAD_POSITIONS     Fewer do not repay the transform of the weights. */
#pragma once

#include "simd/vector.h"

#if GP_LANES == 16 /* AVX-512 has 32 registers. */
enum { GP_GEMM_ROWS = 8, GP_GEMM_PANELS = 3, GP_GEMV_PANELS = 8 };
enum { GP_CONV_FILTERS = 8, GP_MIN_WINOGRAD_POSITIONS = 384 };
#elif defined(__aarch64__) /* NEON has 32. */
enum { GP_GEMM_ROWS = 6, GP_GEMM_PANELS = 1, GP_GEMV_PANELS = 4 };
enum { GP_CONV_FILTERS = 8, GP_MIN_WINOGRAD_POSITIONS = 96 };
#elif GP_LANES == 8        /* AVX2 has 16. */
enum { GP_GEMM_ROWS = 6, GP_GEMM_PANELS = 1, GP_GEMV_PANELS = 4 };
enum { GP_CONV_FILTERS = 4, GP_MIN_WINOGRAD_POSITIONS = 96 };
#else                      /* SSE2 has 16. */
enum { GP_GEMM_ROWS = 3, GP_GEMM_PANELS = 1, GP_GEMV_PANELS = 2 };
enum { GP_CONV_FILTERS = 4, GP_MIN_WINOGRAD_POSITIONS = 96 };
#endif
