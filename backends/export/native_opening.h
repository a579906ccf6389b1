#if !defined(__GNUC__) || __SIZEOF_LONG__ != 8
#error "This file needs GCC or Clang, on a system whose long has 64 bits"
#endif

/* Under a strict -std, the C library would hide posix_memalign and madvise. */
#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE 1
#endif

/* The kernels were tested with these options. Clang takes them from the command line only. */
#ifndef __clang__
#pragma GCC optimize("wrapv", "no-strict-aliasing", "fp-contract=fast", "tree-vectorize", "no-delete-null-pointer-checks")
#endif

/* Generated code repeats types, compares as its kernel did, and has branches that are never taken. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Weverything"
#else
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wbool-compare"
#pragma GCC diagnostic ignored "-Wint-in-bool-context"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Woverflow"
#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wpedantic"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#endif
