// Marks the names that the shared library exports. Everything else is hidden.
#pragma once

#define TENSORCALL_API __attribute__((visibility("default")))
