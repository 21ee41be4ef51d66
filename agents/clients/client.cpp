#include <tensorcall/client.h>
#include <tensorcall/detail/inspection.h>

#include "agents/group.h"

namespace tensorcall {
namespace {

Options with_address(std::string_view address, Options options) {
  detail::read_address(address, options);
  return options;
}

}  // namespace

Client::Client(std::string_view address, Options options)
    : Client(std::make_unique<detail::Group>(with_address(address, std::move(options)),
                                             detail::Group::Role::client)) {
  owned_->join();
}

Client::Client(std::unique_ptr<detail::Group> group) : Caller(group.get()), owned_(std::move(group)) {}

Client::~Client() { detail::Group::end(owned_, lineage_); }

std::vector<Member> Client::members() const { return group().members(); }

}  // namespace tensorcall
