// What a Python Stream takes its items from. Needs the GIL.
#pragma once

#include "python/native/pending.h"
#include "rpc/stream/item_receiver.h"

namespace tensorcall::python {

class Items {
 public:
  Items(detail::Ref<rpc::ItemReceiver> source, const Receiver& receiver, std::shared_ptr<GilTaskQueue> urgent,
        nb::object into);
  Items(Items&&) noexcept = default;
  Items& operator=(Items&&) = delete;
  ~Items();

  // Null at the end. Unless it `waits`, it returns `otherwise` if there is no item yet.
  nb::object take(bool waits, nb::handle otherwise = {});
  Pending when_ready();
  void close();

 private:
  detail::Ref<rpc::ItemReceiver> source_;
  std::shared_ptr<GilTaskQueue> urgent_;
  Receiver receiver_;
  nb::object classes_;
  nb::object into_;
};

void bind_items(nb::module_& module);

}  // namespace tensorcall::python
