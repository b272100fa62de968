/* The number of cores, as each operating system tells it. */
#pragma once

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static inline long gp_core_count(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }
#else
#include <unistd.h>

static inline long gp_core_count(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#endif
