// The messages that agents exchange among themselves, in Thrift's compact protocol.
// Fields may be added. A field's number and meaning never change.

namespace cpp tensorcall.wire

// Handshake

// What each side offers. The proofs cover its bytes.
struct Hello {
  1: i32 wire_version
  2: binary nonce
  // A hash of the group id.
  3: binary group
  4: i32 rank
  5: i64 credit_bytes
  6: i64 max_message_bytes
  7: i64 max_metadata_bytes
  8: i64 max_tensors
}

struct Greeting {
  // An encoded Hello.
  1: binary hello
  2: binary proof
  // The other side's proof was wrong.
  3: bool refused
}

// Calls

enum FailureKind {
  EXCEPTION = 0
  UNKNOWN_FUNCTION = 1
  WRONG_ARGUMENTS = 2
  SERIALIZATION = 3
  EXPIRED = 4
  DEVICE = 5
}

struct Failure {
  1: FailureKind kind
  2: binary type_name
  3: binary text
  // From a Python handler.
  4: optional binary traceback
}

// Membership

struct Address {
  1: string transport
  // Empty means rank 0's host.
  2: string host
  3: i32 port
}

struct Member {
  1: i32 rank
  2: string name
  3: list<Address> addresses
}

struct Join {
  1: Member member
  2: i32 world_size
}

struct Roster {
  1: list<Member> members
}

struct Refusal {
  1: string reason
  2: bool timed_out
}

// Shutdown

// The member has called shutdown.
struct Arrived {}

// Asks a member to answer with Quiet once it has nothing in flight.
struct Round {}

struct Quiet {
  // Changes whenever the member has made or served a call.
  1: i64 activity
}

struct Finished {}

union Control {
  1: Join join
  2: Roster roster
  3: Refusal refusal
  4: Arrived arrived
  5: Round round
  6: Quiet quiet
  7: Finished finished
}
