// The Thrift messages: membership, failures, references, and the handshake, which strangers can reach. An
// input is a Form and then the message.
#include "serde/control/control.h"

#include "agents/auth/handshake.h"
#include "rpc/message/failure.h"
#include "rpc/references/owner_table.h"
#include "serde/control_types.h"
#include "serde/extension.h"
#include "tests/fuzz/support.h"

namespace tensorcall::fuzz {
namespace {

using agents::Handshake;
using agents::Role;

enum class Form : std::uint8_t { control, failure, hello, greeting, extension, claims };

Handshake handshake(Role role, const char* token, bool tls = false) {
  return {role, {.token = token, .group_id = "fuzz"}, agents::Purpose::calls, {.tls = tls}};
}

std::string written(const serde::Extension& extension) {
  serde::Preamble preamble;
  Frame frame;
  frame.head.resize(sizeof preamble);
  extension.add_to(preamble, frame);
  return std::string(serde::chars_of(ByteSpan(frame.head).subspan(sizeof preamble)));
}

void check_extension(ByteSpan bytes) {
  serde::Extension extension;
  try {
    extension = serde::Extension::read(bytes);
  } catch (const SerializationError&) {
    return;
  }
  require(serde::Extension::read(serde::bytes_of(written(extension))) == extension,
          "an extension changes when it is written and read again");
}

template <class Message>
void check_round_trip(ByteSpan bytes) {
  Message message;
  try {
    message = serde::from_thrift<Message>(bytes);
  } catch (const SerializationError&) {
    return;
  }
  require(serde::from_thrift<Message>(serde::bytes_of(serde::to_thrift(message))) == message,
          "a message is equal after being encoded again");
}

// Every Failure is an error, and anything but an Error is a finding.
void report(ByteSpan failure) {
  try {
    rpc::decode_failure({.parts = {{Buffer::view(failure.data(), failure.size())}}}).raise("call");
  } catch (const Error&) {
  }
}

void claim(ByteSpan bytes) {
  rpc::Claims claims;
  try {
    claims = rpc::Claims::decode(Bytes(bytes));
  } catch (const SerializationError&) {
    return;
  }
  rpc::OwnerTable owned(claims.owner, 2);
  owned.apply(claims);
  for (int i = 0; i != 2; ++i)
    owned.tick([](std::uint64_t /*incarnation*/) { return rpc::Presence::absent; });
  require(owned.size() == 0, "nothing is kept for those who have gone");
}

// No side takes more than three messages.
void greet(Role role, std::string_view greeting) {
  for (const bool tls : {false, true}) {
    Handshake side = handshake(role, "a token that no seed was made with", tls);
    try {
      for (int i = 0; i != 3; ++i) {
        side.receive(greeting);
        side.begin_tls();
      }
    } catch (const Error&) {
    }
    require(!side.done(), "no handshake succeeds without the token");
  }
}

std::string greeting_with(ByteSpan hello) {
  wire::Greeting greeting;
  greeting.hello = serde::chars_of(hello);
  return serde::to_thrift(greeting);
}

wire::Control every_control() {
  wire::Member member;
  member.name = "trainer";
  member.addresses.emplace_back().transport = "tcp";
  wire::Control control;
  control.join.member = control.resume.member = member;
  control.roster.members = control.resume.known = {member, member};
  control.refusal.reason = "no";
  return control;
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  // Only the first 15 fields of a struct have a header of one byte.
  constexpr int kCompactStruct = 12;
  for (int field = 1; field <= 15; ++field)
    inputs.push_back(packed(Form::control, static_cast<char>(field << 4 | kCompactStruct), '\0', '\0'));
  wire::Control control = every_control();
  control.__isset.join = control.__isset.roster = control.__isset.refusal = control.__isset.resume = true;
  inputs.push_back(packed(Form::control) + serde::to_thrift(control));

  Frame frame;
  serde::Preamble preamble;
  rpc::encode_failure({.text = "text", .type_name = "ValueError", .traceback = "line 1"}, 4096, preamble,
                      frame);
  inputs.push_back(packed(Form::failure).append(rpc::bytes_of(frame)));

  const serde::Extension::Reference reference{.number = 1};
  inputs.push_back(packed(Form::extension) +
                   written({.references = {reference}, .result = reference, .maker = "make"}));
  const rpc::Claims claims{1, 2, 3, {{{2, 1, 1}, {true, std::make_shared<rpc::Failure>()}}, {{2, 4, 1}, {}}}};
  inputs.push_back(packed(Form::claims).append(serde::chars_of(claims.encode().buffer().bytes())));

  Handshake dialer = handshake(Role::dialer, "seed");
  const std::string first = *handshake(Role::acceptor, "seed").take_message();
  dialer.receive(first);
  inputs.push_back(packed(Form::hello) + serde::from_thrift<wire::Greeting>(serde::bytes_of(first)).hello);
  inputs.push_back(packed(Form::greeting) + first);
  inputs.push_back(packed(Form::greeting) + *dialer.take_message());
  inputs.push_back(packed(Form::greeting) + *handshake(Role::acceptor, "seed", true).take_message());
  return inputs;
}

void test_one(ByteSpan input) {
  if (input.empty()) return;
  const ByteSpan message = input.subspan(1);
  switch (static_cast<Form>(input[0])) {
    case Form::control:
      return check_round_trip<wire::Control>(message);
    case Form::failure:
      check_round_trip<wire::Failure>(message);
      return report(message);
    case Form::hello:
      check_round_trip<wire::Hello>(message);
      return greet(Role::dialer, greeting_with(message));
    case Form::greeting:
      check_round_trip<wire::Greeting>(message);
      greet(Role::acceptor, serde::chars_of(message));
      return greet(Role::dialer, serde::chars_of(message));
    case Form::extension:
      return check_extension(message);
    case Form::claims:
      return claim(message);
  }
}

}  // namespace tensorcall::fuzz
