// The serving side of a table.
#pragma once

#include "training/embedding/restart_detector.h"
#include "training/embedding/spec.h"
#include "training/service.h"

namespace tensorcall::training {

// Makes the rows of the server with that index, and serves them until the agent leaves.
void serve_table(const Service& service, const TableSpec& spec, std::int64_t server, Used used);

}  // namespace tensorcall::training
