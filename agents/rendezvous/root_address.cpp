#include "agents/rendezvous/root_address.h"

#include <algorithm>
#include <cctype>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "agents/config/addresses.h"
#include "agents/config/validate_options.h"
#include "agents/rendezvous/file_store.h"
#include "core/os/clock.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// A container's name may appear, or move, only once rank 0 has started.
constexpr Duration kLookUpEvery = 1s;
// Each address is dialled, so a forged value must not list thousands.
constexpr std::size_t kMostAddresses = 64;

std::string advice_on_absence(const Options& options) {
  std::string advice;
  if (names_loopback(options.master_addr)) {
    advice = ". If it runs on another machine, set MASTER_ADDR to that one's name";
  } else if (options.rendezvous_port == 0) {
    advice = ". If a firewall or a Service lets only one port through, set TENSORCALL_RENDEZVOUS_PORT to it";
  }
  if (options.elastic)
    advice += ". An elastic group needs one member that is given the rank 0 by RANK or its program";
  return advice;
}

class MasterLocator final : public RootAddress {
 public:
  explicit MasterLocator(const Options& options)
      : host_(options.master_addr),
        needs_lookup_(options.rendezvous_transport == "tcp" && !is_address(host_)),
        advice_(advice_on_absence(options)),
        location_{.ports = rendezvous_ports(options)} {
    if (waits_on_master_port(options))
      location_.ports.push_back(static_cast<std::uint16_t>(options.master_port));
  }

  Location poll() override {
    if (!needs_lookup_) {
      location_.hosts = {host_};
    } else if (!lookup_.valid()) {
      if (core::Clock::now() >= next_lookup_) lookup_ = look_up(host_);
    } else if (lookup_.wait_for(0s) == std::future_status::ready) {
      take_answer();
    }
    return location_;
  }

  std::string describe_failure(const std::string& refusal) const override {
    return fmt::format("on {} at port {} ({}){}", host_, fmt::join(location_.ports, ", "),
                       location_.hosts.empty() ? lookup_failure_ : refusal, advice_);
  }

 private:
  void take_answer() {
    next_lookup_ = core::after(kLookUpEvery);
    Lookup answer = lookup_.get();
    lookup_failure_ = std::move(answer.failure);
    if (!answer.addresses.empty()) location_.hosts = std::move(answer.addresses);
  }

  const std::string host_;
  const bool needs_lookup_;
  const std::string advice_;
  Location location_;
  std::future<Lookup> lookup_;
  core::Time next_lookup_;
  std::string lookup_failure_ = "the lookup of that name has not ended";
};

// A file holds one address, so each named group has its own beside it.
std::string file_of(const Options& options) {
  return options.group.empty() ? options.rendezvous_file : options.rendezvous_file + "." + options.group;
}

std::shared_ptr<Store> store_of(const Options& options) {
  return options.store ? options.store : std::make_shared<FileStore>(file_of(options));
}

// Jobs that share a store have a key each.
std::string key_of(const Options& options) {
  std::string key = fmt::format("tensorcall/{}/{}", options.master_port, options.job_id);
  if (!options.group.empty()) key += "/" + options.group;
  std::ranges::replace_if(
      key, [](unsigned char c) { return c > 127 || std::isgraph(c) == 0; }, '_');
  return key;
}

// The value is "NONCE PORT ADDRESS...". Anything else gives no hosts, until rank 0 replaces it.
Location parse(const std::string& value) {
  std::istringstream words(value);
  Location location{.ports = {0}};
  words >> location.nonce >> location.ports.front();
  for (std::string word; location.hosts.size() < kMostAddresses && words >> word && is_address(word);)
    location.hosts.push_back(word);
  return location;
}

class StoreLocator final : public RootAddress {
 public:
  explicit StoreLocator(const Options& options)
      : store_(store_of(options)),
        key_(key_of(options)),
        name_(options.store ? "the store" : file_of(options)) {}

  Location poll() override { return location_ = parse(store_->get(key_).value_or("")); }

  std::string describe_failure(const std::string& refusal) const override {
    if (location_.hosts.empty()) {
      return fmt::format(
          "through {}, which has no address under '{}'. Rank 0 has not started, does not share it, or, with "
          "a "
          "store, has another MASTER_PORT or job id",
          name_, key_);
    }
    return fmt::format(
        "on {} at port {} ({}). That is what {} says: either it is from an earlier run and rank 0 has not "
        "started, or the network does not let this rank through",
        fmt::join(location_.hosts, ", "), location_.ports.front(), refusal, name_);
  }

 private:
  const std::shared_ptr<Store> store_;
  const std::string key_;
  const std::string name_;
  Location location_;
};

}  // namespace

std::unique_ptr<RootAddress> find_root_address(const Options& options) {
  if (meets_through_store(options)) return std::make_unique<StoreLocator>(options);
  return std::make_unique<MasterLocator>(options);
}

void publish(const Options& options, const Location& location) {
  store_of(options)->set(key_of(options), fmt::format("{} {} {}", location.nonce, location.ports.front(),
                                                      fmt::join(location.hosts, " ")));
}

}  // namespace tensorcall::agents
