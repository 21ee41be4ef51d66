/*
 * The interface of a tensorcall agent's gateway. Generate a client with the stock compiler:
 *
 *   thrift --gen py gateway.thrift
 *
 * Use the framed transport, with the binary or the compact protocol. Call login first, within five seconds.
 */
namespace * tensorcall_gateway

/** A dense tensor. */
struct Tensor {
  /** PyTorch's name without "torch.", such as "float32", "bfloat16", "int64" or "bool". */
  1: string dtype
  /** Empty for a single element. */
  2: list<i64> shape
  /** The elements, row-major and little-endian. */
  3: binary data
}

/** Plain data. Nothing in it is ever unpickled or run. */
union Value {
  /** Python's None. Whether this is true or false does not matter. */
  1: bool none
  2: bool flag
  3: i64 integer
  4: double real
  /** UTF-8. */
  5: string text
  6: binary data
  7: Tensor tensor
  /** A list. Tuples and sets in a result come as this too. */
  8: list<Value> items
  /** A dict. */
  9: map<string, Value> entries
}

enum ErrorKind {
  /** No login, or a wrong secret. */
  UNAUTHENTICATED = 1
  /** The request is malformed, or past a limit. */
  BAD_REQUEST = 2
  /** No function of that name is exported. */
  UNKNOWN_FUNCTION = 3
  /** They do not fit the function's parameters. */
  WRONG_ARGUMENTS = 4
  /** The function has thrown. */
  FUNCTION_FAILED = 5
  /** The function has run, and no Value can hold its result, or that is past a limit. */
  BAD_RESULT = 6
  TIMED_OUT = 7
  /** The agent is overloaded, has not joined its group yet, or has left it. */
  UNAVAILABLE = 8
}

exception GatewayError {
  1: ErrorKind kind
  2: string message
  /** For FUNCTION_FAILED, the class of the function's exception. */
  3: string type_name
  /** False if the function has not run and never will, so that it is safe to call again. */
  4: bool may_have_run
}

struct FunctionStatistics {
  1: i64 calls
  /** Those of the calls that ended in a GatewayError. */
  2: i64 errors
}

/** What the agent has exchanged with one member of its group, which may be itself. */
struct MemberStatistics {
  1: i32 rank
  2: string name
  /** Empty before the first connection. */
  3: string transport
  4: i64 bytes_sent
  5: i64 bytes_received
}

struct Statistics {
  /** Calls through this gateway, for each exported function. */
  1: map<string, FunctionStatistics> functions
  /** Those that are logged in now. */
  2: i32 connections
  /** Frames through this gateway. */
  3: i64 bytes_sent
  4: i64 bytes_received
  5: list<MemberStatistics> members
}

service Gateway {
  /** Once for each connection. After a wrong secret the connection is closed. */
  void login(1: string secret) throws (1: GatewayError failure)

  /**
   * Calls an exported function. Only one in Python takes keywords.
   * The timeout is in seconds, and 0 means the agent's own.
   */
  Value call(1: string name, 2: list<Value> positional, 3: map<string, Value> keywords, 4: double timeout)
      throws (1: GatewayError failure)

  /** The names that call takes, sorted. */
  list<string> list_functions() throws (1: GatewayError failure)

  Statistics statistics() throws (1: GatewayError failure)
}
