// Fetches blocks in parcels, from their publishers and from the receivers that those point to. All of it
// happens on the thread that calls `run`.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "training/condition.h"
#include "training/sync/pull_target.h"

namespace tensorcall::training {

class Download {
 public:
  using Deliver = std::function<void(std::span<const Need>, Parcel)>;

  // Without a relay, everything comes from the publishers.
  Download(const Service& service, std::vector<Source>& sources, Relay* relay, std::span<const Need> needs);
  Download(const Download&) = delete;
  Download& operator=(const Download&) = delete;
  // Cancels the calls that are still out.
  ~Download();

  // Delivers each need once, in any order, and returns the bytes that they took. Throws TimeoutError once
  // nothing has arrived for the service's timeout.
  std::size_t run(const Deliver& deliver);

 private:
  // What one parcel is to bring.
  struct Order {
    std::span<const Need> needs;
    Digest id;
    bool has_arrived = false;
  };
  // What comes from one source.
  struct Part {
    Source* source;
    std::vector<Order> parcels;
    std::size_t lacking = 0;
    Clock::time_point last_report;
  };
  class Inbox;

  void cut_into_parcels(Source& source, std::span<const Need> needs);
  template <class Result, class Handle>
  void on_end(Future<Result> call, Handle handle);
  void join(Part& part);
  void await_assignments(Part& part, Future<std::vector<Assignment>> call);
  void fetch(Part& part, const Assignment& assignment);
  void on_parcel(Part& part, const Assignment& assignment, Parcel blocks);
  void report(Part& part, const std::optional<Assignment>& assignment, bool has_arrived);

  const Service& service_;
  Relay* const relay_;
  std::vector<Part> parts_;
  const std::shared_ptr<Inbox> inbox_;
  std::vector<Future<void>> calls_;
  const Deliver* deliver_ = nullptr;
  std::size_t bytes_ = 0;
  Clock::time_point deadline_;
};

}  // namespace tensorcall::training
