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
  9: i64 incarnation
  10: i64 heartbeat_timeout_ns
  // From a dialer: the connection is for membership, and not for calls.
  11: bool control
  // TLS begins after this message. Such a Hello has only this, the version, the group and tls_is_automatic.
  12: bool tls
  // From a dialer: where it believes the acceptor to listen.
  13: string dialled_host
  14: i32 dialled_port
  // From a dialer: it is no member, and asks only for a Report.
  15: bool observer
  // The sender has no setting for TLS. It decides by the peer's address, and agrees if such a peer wants TLS.
  16: bool tls_is_automatic
  // The sender's own address on this connection, unless that is loopback.
  17: string local_host
  // From a dialer: it is no member, and makes calls.
  18: bool client
  // From a dialer, unless 0: the connection is a lane of the one for which its Hello had this hash.
  19: i64 lane_of
  // From a dialer: the acceptor is its relay for the roster.
  20: bool roster
}

struct Greeting {
  // An encoded Hello.
  1: binary hello
  2: binary proof
  // The other side's proof was wrong.
  3: bool refused
  // The dialer's proof was right, but it dialled some other place, from which it was relayed.
  4: bool misdirected
}

// Calls

enum FailureKind {
  EXCEPTION = 0
  UNKNOWN_FUNCTION = 1
  WRONG_ARGUMENTS = 2
  SERIALIZATION = 3
  EXPIRED = 4
  DEVICE = 5
  OVERLOADED = 6
  // Only for the value of a reference.
  LOST = 7
  TIMED_OUT = 8
}

// Thrift would cast a later release's number to the enum, which is undefined behaviour. So the fields are i32.
struct Failure {
  // A FailureKind.
  1: i32 kind
  2: binary type_name
  3: binary text
  // From a Python handler.
  4: optional binary traceback
  // The handler ran. For an exception that goes without saying.
  5: bool ran
  // The call went through a reference, and this is the failure of the function that was to make its value.
  6: optional binary maker
}

// References

struct Claim {
  1: i64 creator
  2: i64 number
  3: bool held
  // From the creator, whose call has failed.
  4: optional Failure failure
}

// The argument of "tensorcall:claim".
struct Claims {
  1: i64 holder
  2: i64 owner
  // An owner ignores a batch whose number is not the highest so far from that holder.
  3: i64 sequence
  4: list<Claim> claims
}

// Membership

struct Address {
  1: string transport
  // Empty means rank 0's host.
  2: string host
  3: i32 port
}

enum MemberState {
  PRESENT = 0
  // It seems to have exited, or was unreachable for too long. It may come back.
  LOST = 1
  // It said that it leaves, or another has taken its name.
  LEFT = 2
}

struct Member {
  // In a Join, -1 asks for one.
  1: i32 rank
  2: string name
  3: list<Address> addresses
  4: i64 incarnation
  // A MemberState.
  5: i32 state
  6: bool behind_nat
}

struct Join {
  1: Member member
  // -1 for an elastic group.
  2: i32 world_size
  // The address from which it believes to be connecting, unless that is loopback.
  3: string local_host
  4: bool tls_is_off
}

// In an elastic group, each coordinator numbers the states of its roster from 1.
struct RosterPosition {
  // Its incarnation.
  1: i64 coordinator
  // The version that the member has, or 0 for none.
  2: i64 since
  // The version that it gets. In a FetchRoster or a RosterWanted, the lowest that will do.
  3: i64 version
}

// Replaces the entries of these ranks.
struct Roster {
  1: list<Member> members
  // It has every entry that the sender has.
  2: bool is_whole
  // It is the first roster of a large fixed group. The member answers rank 0 with RosterReceived, and sends
  // the same bytes to each member that asks with RosterWanted.
  3: bool is_relayed
  4: optional RosterPosition position
}

// Answers a Join in place of the Roster, which that member has or will have. With a position, that member also
// sends all later updates, and the message may come at any time.
struct FetchRoster {
  1: Member relay
  2: optional RosterPosition position
}

// To the relay, or to the coordinator if the relay fails.
struct RosterWanted {
  1: optional RosterPosition position
}

// A member whose relay has not delivered this version yet gives it up.
struct RosterDue {
  1: i64 version
}

struct RosterReceived {}

struct Refusal {
  1: string reason
  2: bool timed_out
}

// A member whose join is timing out asks for a Refusal that says who is missing.
struct JoinTimingOut {}

// A member goes on with this connection as its link to the coordinator.
struct Resume {
  1: Member member
  // It has called shutdown.
  2: bool arrived
  // The entries that the coordinator's whole roster has lacked.
  3: list<Member> known
  // Counts the member's Resumes. If two connections have one, the later replaces the earlier.
  4: i64 number
  // For how long it has been a member.
  5: i64 age_ns
  // A hash of the ranks and incarnations in its roster. If the coordinator's is the same, it sends only the
  // entries that either of them has as lost or left.
  6: i64 digest
  // The ranks that its roster has as lost or left.
  7: list<i32> absent
}

struct Leave {}

// Asks a member for a Pong, because another claims its name or rank.
struct Ping {}

struct Pong {}

// Asks the member `to_rank` to dial `from_rank`. With a refusal, says why `from_rank` cannot dial `to_rank`.
struct DialBack {
  1: i32 from_rank
  2: i32 to_rank
  3: string refusal
  // From the coordinator: the member holds the message back until its roster has this version.
  4: i64 roster_version
}

// The answer to any message of an observer's.
struct Report {
  1: binary job_id
  2: binary rendezvous_file
  // Those that are present.
  3: list<Member> members
  // A reply's head, with a dict of plain data. It is empty unless the question was "figures".
  4: binary figures
  5: binary group
}

// Shutdown

// The member has called shutdown.
struct Arrived {}

// Asks a member to answer with Quiet once it has nothing in flight.
struct Round {
  1: i64 number
}

struct Quiet {
  // Changes whenever the member has made or served a call.
  1: i64 activity
  2: i64 round
}

struct Finished {}

// Another Control, compressed as in RFC 1951.
struct Deflated {
  1: i32 size
  2: binary bytes
}

union Control {
  1: Join join
  2: Roster roster
  3: Refusal refusal
  4: Arrived arrived
  5: Round round
  6: Quiet quiet
  7: Finished finished
  8: JoinTimingOut join_timing_out
  9: Resume resume
  10: Leave leave
  11: Ping ping
  12: Pong pong
  13: DialBack dial_back
  14: Deflated deflated
  15: FetchRoster fetch_roster
  16: RosterWanted roster_wanted
  17: RosterReceived roster_received
  18: RosterDue roster_due
}
