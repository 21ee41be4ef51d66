// The machine's RDMA devices, as the kernel lists them. This header needs none of UCX's.
#pragma once

#include <string>
#include <vector>

namespace tensorcall::transport::ucx {

// The active ports that UCX can drive, by its names for them, such as "mlx5_0:1".
std::vector<std::string> rdma_ports();

}  // namespace tensorcall::transport::ucx
