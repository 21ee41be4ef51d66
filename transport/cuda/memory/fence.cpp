#include "transport/cuda/memory/fence.h"

#include <algorithm>
#include <tuple>

#include <tensorcall/detail/small_vector.h>

#include "transport/cuda/memory/event_poller.h"

namespace tensorcall::transport::cuda {

// Once all are recorded nothing changes, so that several threads can ask.
class Fence::Points {
 public:
  ~Points() {
    for (const Point& point : points_) {
      if (point.event != nullptr) point.gpu->recycle(point.event);
    }
  }

  void add(Gpu& gpu, Stream stream, std::shared_ptr<core::StreamLifetime> lifetime) {
    const auto is_it = [&](const Point& point) { return point.gpu == &gpu && point.stream == stream; };
    if (std::none_of(points_.begin(), points_.end(), is_it))
      points_.push_back({&gpu, stream, std::move(lifetime)});
  }

  void record() {
    for (Point& point : points_) point.event = point.gpu->record(point.stream);
  }

  void precede(Gpu& gpu, Stream stream) const {
    for (const Point& point : points_) {
      if (point.gpu == &gpu) gpu.make_wait(stream, point.event);
    }
  }

  bool have_passed() const {
    return std::all_of(points_.begin(), points_.end(),
                       [](const Point& point) { return point.gpu->has_passed(point.event); });
  }

  void wait() const {
    for (const Point& point : points_) point.gpu->wait_for(point.event);
  }

  // An error ends all of a GPU's work.
  bool have_ended(bool may_block = false) noexcept {
    bool ended = true;
    for (Point& point : points_) {
      try {
        ended = has_ended(point, may_block) && ended;
      } catch (const DeviceError&) {
      }
    }
    return ended;
  }

 private:
  struct Point {
    Gpu* gpu;
    Stream stream;
    std::shared_ptr<core::StreamLifetime> lifetime;
    Event event = nullptr;
  };

  // Records the point if that was not done, unless the event would become part of a graph.
  static bool has_ended(Point& point, bool may_block) {
    const auto record = [&] {
      if (!point.gpu->is_capturing(point.stream)) point.event = point.gpu->record(point.stream);
    };
    if (point.event == nullptr && !point.lifetime) record();
    // The stream may be gone. It may as well have been given more work since its scope ended.
    if (point.event == nullptr && point.lifetime && !point.lifetime->unless_ended(record))
      return may_block && point.gpu->wait_until_idle();
    return point.event != nullptr && point.gpu->has_passed(point.event);
  }

  detail::SmallVector<Point, 1> points_;
};

Fence::Fence() : points_(std::make_shared<Points>()) {}

Fence::~Fence() {
  if (lineage_.forked()) {
    // The parent's threads may have held the locks that letting go would take.
    std::ignore = new (std::nothrow) auto(std::pair(std::move(points_), std::move(kept_)));
  } else if (!kept_.empty() && !points_->have_ended()) {
    watch_and_free(
        [points = std::move(points_), kept = std::move(kept_)] { return points->have_ended(true); });
  }
}

void Fence::cover(Gpu& gpu, Stream stream, std::shared_ptr<core::StreamLifetime> lifetime) {
  points_->add(gpu, stream, std::move(lifetime));
}

void Fence::record() { points_->record(); }

bool Fence::has_passed() const { return points_->have_passed(); }

void Fence::wait() const { points_->wait(); }

bool Fence::ended_or_wake(const std::function<void()>& wake, bool& is_watched) const {
  if (points_->have_ended()) return true;
  if (std::exchange(is_watched, true)) return false;
  watch([points = points_, wake] {
    if (!points->have_ended()) return false;
    wake();
    return true;
  });
  return false;
}

void Fence::precede(Gpu& gpu, Stream stream) const { points_->precede(gpu, stream); }

}  // namespace tensorcall::transport::cuda
