/* The right operand of a matrix product is stored in panels, [columns / GP_PANEL][depth][GP_PANEL],
 * on every instruction set. docs/layouts.md has pictures. */
#pragma once

enum { GP_PANEL = 16 };
