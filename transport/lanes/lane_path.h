// The bulk path that spreads large frames over several TCP connections and threads.
#pragma once

#include <memory>

#include "transport/bulk/bulk_routes.h"
#include "transport/lanes/lane_set.h"

namespace tensorcall::transport::lanes {

// For a connection that keeps the order of what it has written, as TCP's does.
BulkRoute lane_route(std::shared_ptr<LaneSet> lanes);

}  // namespace tensorcall::transport::lanes
