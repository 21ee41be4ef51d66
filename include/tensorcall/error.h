// Every error that tensorcall throws. Each kind calls for a different next step.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include <tensorcall/detail/export.h>

namespace tensorcall {

// The base class of all of tensorcall's errors.
class TENSORCALL_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  Error(const std::string& message, bool may_have_run)
      : runtime_error(message), may_have_run_(may_have_run) {}

  // False if the call's handler has not run and never will, so that calling again cannot run it twice.
  bool may_have_run() const noexcept { return may_have_run_; }

 private:
  bool may_have_run_ = false;
};

// The deadline passed.
class TENSORCALL_API TimeoutError : public Error {
 public:
  using Error::Error;
};

// The peer could not be reached, fell silent, or the connection to it ended.
class TENSORCALL_API PeerLostError : public Error {
 public:
  using Error::Error;
};

// The call's future was cancelled.
class TENSORCALL_API CancelledError : public Error {
 public:
  using Error::Error;
};

// The peer serves no function of that name.
class TENSORCALL_API UnknownFunctionError : public Error {
 public:
  using Error::Error;
};

// The arguments do not fit the handler's parameters. The handler did not run.
class TENSORCALL_API WrongArgumentsError : public Error {
 public:
  using Error::Error;
};

// The handler threw. This holds for tensorcall's own errors too: a timeout inside a handler is not the
// caller's timeout.
class TENSORCALL_API RemoteError : public Error {
 public:
  RemoteError(const std::string& message, std::string type_name, std::string text, std::string traceback = {})
      : Error(message, true),
        type_name_(std::move(type_name)),
        text_(std::move(text)),
        traceback_(std::move(traceback)) {}

  // The exception's class, such as "std::out_of_range".
  const std::string& type_name() const noexcept { return type_name_; }
  // The exception's own message.
  const std::string& text() const noexcept { return text_; }
  // Empty unless the handler is written in Python.
  const std::string& traceback() const noexcept { return traceback_; }

 private:
  std::string type_name_;
  std::string text_;
  std::string traceback_;
};

// Too much data is already waiting to go to that peer or to come from it, or the peer has no thread for the
// call. Wait for earlier calls, and then try again.
class TENSORCALL_API OverloadedError : public Error {
 public:
  using Error::Error;
};

// A value or a tensor does not have the type that was asked for.
class TENSORCALL_API TypeError : public Error {
 public:
  using Error::Error;
};

// A message is malformed, exceeds a limit, or cannot be written in the mode that was forced.
class TENSORCALL_API SerializationError : public Error {
 public:
  using Error::Error;
};

// A GPU, here or on the peer, is missing, is out of memory or has failed. Only this call is affected.
class TENSORCALL_API DeviceError : public Error {
 public:
  using Error::Error;
};

// The group could not be formed: a wrong token, ranks that disagree, or no port to listen on.
class TENSORCALL_API JoinError : public Error {
 public:
  using Error::Error;
};

// The program asked for something that cannot work: a bad option, an unknown peer, a call before join.
class TENSORCALL_API UsageError : public Error {
 public:
  using Error::Error;
};

}  // namespace tensorcall
