// What an agent would find on this machine, without making one.

#include <tensorcall/detail/inspection.h>

#include "agents/auth/listen_ports.h"
#include "agents/config/addresses.h"
#include "agents/config/token.h"
#include "agents/config/validate_options.h"
#include "transport/cuda/nvml.h"
#include "transport/ucx/rdma_ports.h"

namespace tensorcall::detail {
namespace {

using Entries = std::vector<Value::Entry>;

// Each part has what it has found out, and why it has got no further.
template <class Survey>
Value surveyed(Survey survey) {
  Entries entries;
  try {
    survey(entries);
  } catch (const Error& error) {
    entries.emplace_back("failure", error.what());
  }
  return Value::dict(std::move(entries));
}

void survey_address(Options options, Entries& found) {
  options.elastic = true;
  options.rank = -1;
  options = agents::checked(std::move(options));
  if (const std::string own = agents::call_host(options); !own.empty()) {
    found = {
        {"address", own},
        {"chosen_by", options.network_interface.empty() ? "MASTER_ADDR" : "TENSORCALL_NETWORK_INTERFACE"}};
  } else if (agents::meets_through_store(options)) {
    found = {{"address", agents::outward_addresses().front()},
             {"chosen_by", "the first interface that is up"}};
  } else {
    std::future<agents::Lookup> pending = agents::look_up(options.master_addr);
    if (pending.wait_for(std::chrono::seconds(10)) != std::future_status::ready)
      throw Error("the name server has not answered for " + options.master_addr);
    const agents::Lookup master = pending.get();
    if (master.addresses.empty()) throw Error(master.failure);
    found = {{"address", agents::address_towards(master.addresses.front())},
             {"chosen_by", "the route to " + options.master_addr}};
  }
}

void survey_token(const Options& options, Entries& found) {
  const bool is_given = !agents::trimmed(options.token).empty();
  found.reserve(2);  // Or GCC 12.4 warns, wrongly, of a write out of bounds.
  found.emplace_back("source", is_given ? "TENSORCALL_TOKEN" : agents::token_path().native());
  found.emplace_back("length", agents::secret_of(options).token.size());
}

void survey_gpus(Entries& found) {
  std::vector<Value> all;
  for (const transport::cuda::Gpu* gpu : transport::cuda::gpus()) {
    const transport::cuda::GpuLoad load =
        transport::cuda::load_of(gpu->uuid()).value_or(transport::cuda::GpuLoad());
    all.push_back(
        Value::dict({{"index", gpu->index()}, {"name", load.name}, {"total_bytes", load.total_bytes}}));
  }
  found.emplace_back("all", Value::list(std::move(all)));
}

void survey_rdma(Entries& found) {
  const std::vector<std::string> ports = transport::ucx::rdma_ports();
  found.emplace_back("ports", Value::list({ports.begin(), ports.end()}));
}

}  // namespace

Value survey_machine(const Options& options) {
  return Value::dict({{"address", surveyed([&](Entries& found) { survey_address(options, found); })},
                      {"token", surveyed([&](Entries& found) { survey_token(options, found); })},
                      {"gpus", surveyed(survey_gpus)},
                      {"rdma", surveyed(survey_rdma)}});
}

}  // namespace tensorcall::detail
