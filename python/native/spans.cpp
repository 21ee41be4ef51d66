#include "python/native/spans.h"

#include <nanobind/stl/string.h>

#include <optional>

#include <tensorcall/trace_span.h>

#include "python/native/agent.h"

namespace tensorcall::python {
namespace {

class Span {
 public:
  Span(const Agent& agent, std::string name, int activity)
      : agent_(agent), name_(std::move(name)), activity_(static_cast<TraceSpan::Activity>(activity)) {}

  void enter() { open_.emplace(agent_.in_cpp(), name_, activity_); }
  void exit(const nb::args& /*exception*/) noexcept { open_.reset(); }

 private:
  const Agent& agent_;
  const std::string name_;
  const TraceSpan::Activity activity_;
  std::optional<TraceSpan> open_;
};

}  // namespace

void bind_spans(nb::module_& module) {
  nb::class_<Span>(module, "Span")
      .def(nb::init<const Agent&, std::string, int>(), nb::keep_alive<1, 2>())
      .def("__enter__", &Span::enter)
      .def("__exit__", &Span::exit);
}

}  // namespace tensorcall::python
