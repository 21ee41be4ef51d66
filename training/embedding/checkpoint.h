// A table to a folder and back; docs/embeddings.md has the format. The rows pass through the calling rank a
// few megabytes at a time, so the servers need neither the folder nor room for a copy. Any thread may call
// these.
#pragma once

#include <filesystem>

#include "training/embedding/spec.h"
#include "training/service.h"

namespace tensorcall::training {

void save_table(const Service& service, const TableSpec& spec, const std::filesystem::path& folder);
void load_table(const Service& service, const TableSpec& spec, const std::filesystem::path& folder);

}  // namespace tensorcall::training
