// The C library's own version of a function that system_calls.cpp replaces.
#pragma once

#include <dlfcn.h>

#define REAL(name)                                                                                 \
  ([] {                                                                                            \
    static auto* const kFunction = reinterpret_cast<decltype(&::name)>(::dlsym(RTLD_NEXT, #name)); \
    return kFunction;                                                                              \
  }())
