// The collectives of an Agent. Its own value is never converted back: Python keeps the object.

#include "python/native/agent.h"
#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

// The others have counted this collective, so a rank that cannot take part must too. They get a UsageError.
void withdraw(const ProcessGroupAgent& agent, const CallOptions& options, const std::vector<int>& ranks) {
  interruptibly([&] {
    try {
      detail::Group::of(agent).collect(agent.with_options(options), "collective whose value it cannot encode",
                                       ranks, std::nullopt, {});
    } catch (const Error&) {
      // That the ranks differ is the point.
    }
  });
}

Value to_offer(nb::handle object, nb::handle classes, const ProcessGroupAgent& agent,
               const CallOptions& options, const std::vector<int>& ranks) {
  try {
    return to_value(object, Use::encode, classes);
  } catch (...) {
    withdraw(agent, options, ranks);
    rethrow_in("cannot encode the value of a collective");
  }
}

nb::object from_offer(const Value& value, const Receiver& receiver, nb::handle into) {
  try {
    return to_python(value, receiver, into);
  } catch (...) {
    rethrow_in("cannot read the value of a collective");
  }
}

}  // namespace

void Agent::barrier(const CallOptions& options, const std::vector<int>& ranks) const {
  interruptibly([&] { in_cpp().with_options(options).barrier(ranks); });
}

nb::object Agent::broadcast(const CallOptions& options, nb::handle object, int root,
                            const std::vector<int>& ranks, nb::handle into) const {
  Value value = root == rank() ? to_offer(object, classes_, in_cpp(), options, ranks) : Value();
  interruptibly([&] { value = in_cpp().with_options(options).broadcast(value, root, ranks); });
  return root == rank() ? nb::borrow(object) : from_offer(value, receiver_, into);
}

nb::list Agent::all_gather(const CallOptions& options, nb::handle object, const std::vector<int>& ranks,
                           nb::handle into) const {
  const Value own = to_offer(object, classes_, in_cpp(), options, ranks);
  std::vector<Value> values;
  interruptibly([&] { values = in_cpp().with_options(options).all_gather(own, ranks); });
  const auto place =
      ranks.empty() ? rank() : std::ranges::count_if(ranks, [&](int each) { return each < rank(); });
  nb::list objects;
  for (std::size_t i = 0; i != values.size(); ++i) {
    objects.append(std::cmp_equal(i, place) ? nb::borrow(object)
                                            : from_offer(values[i], receiver_, item_of(into, i)));
  }
  return objects;
}

}  // namespace tensorcall::python
