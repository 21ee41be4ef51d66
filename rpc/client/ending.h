// The ways in which a call ends. Each needs the lock of its link, which no longer lists the call.
#pragma once

#include <exception>
#include <string>
#include <typeinfo>

#include "rpc/client/call.h"

namespace tensorcall::rpc {

// It has its reply, or is a one-way call that has been written.
void finish_call(detail::Ref<Call> call) noexcept;

using MakeError = std::exception_ptr (*)(const std::string& message, bool may_have_run);
[[gnu::cold]] void fail_call(detail::Ref<Call> call, const std::string& what, bool may_have_run,
                             const std::type_info& type, MakeError make_error);

// `what` continues a sentence that begins with the call's description.
template <class ErrorType>
void fail_call(detail::Ref<Call> call, const std::string& what, bool may_have_run = false) {
  fail_call(std::move(call), what, may_have_run, typeid(ErrorType), [](const std::string& message, bool ran) {
    return std::make_exception_ptr(ErrorType(message, ran));
  });
}

[[gnu::cold]] void fail_as_lost(detail::Ref<Call> call, const std::string& reason);

// Such as "timed out after 5 s".
std::string timed_out(const Call& call);

}  // namespace tensorcall::rpc
