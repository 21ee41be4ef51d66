// Marks a function whose loops should use the widest vectors that every recent processor has. It is compiled
// twice, and the loader picks one. Neither fuses operations, so both give the same bits.
#pragma once

// The loader's choice runs before a sanitizer is ready for it.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define TENSORCALL_VECTORISED [[gnu::target_clones("avx2", "default"), gnu::flatten]]
#else
#define TENSORCALL_VECTORISED
#endif
