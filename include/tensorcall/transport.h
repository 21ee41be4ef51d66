// The interface that a way of moving frames implements. A transport knows nothing of calls, deadlines or
// authentication: the agent provides those on top of it. docs/writing-a-transport.md has the contract.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <shared_mutex>
#include <span>
#include <string>
#include <vector>

#include <tensorcall/buffer.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/frame.h>
#include <tensorcall/limits.h>

namespace tensorcall {

// Where a transport listens or connects.
struct Endpoint {
  // Whatever the transport's `connect` understands. For a listener, empty means every address.
  std::string host;
  std::uint16_t port = 0;
};

// The storage of a caller's own memory, which it lends for a reply and takes back when the call ends.
// Thread-safe.
class TENSORCALL_API LentMemory final : public detail::Storage {
 public:
  LentMemory() noexcept { mark_as_lent_memory(); }

  // Null unless the buffer is lent.
  static LentMemory* of(const Buffer& buffer) noexcept {
    detail::Storage* storage = buffer.storage();
    return storage != nullptr && storage->is_lent_memory() ? static_cast<LentMemory*>(storage) : nullptr;
  }

  // The only way to write to the memory. Calls `write`, which must not block, or returns false if the memory
  // has been taken back.
  template <class Write>
  bool unless_taken_back(Write&& write) {
    // This first look keeps writers that overlap each other from holding `take_back` off for ever.
    if (is_taken_back_) return false;
    const std::shared_lock lock(mutex_);
    if (is_taken_back_) return false;
    write();
    return true;
  }
  // Returns once nothing writes to the memory any more.
  void take_back() noexcept;
  bool is_taken_back() const noexcept { return is_taken_back_; }

 private:
  std::shared_mutex mutex_;
  std::atomic<bool> is_taken_back_{false};
};

// The limits and the memory with which a connection receives frames.
struct TENSORCALL_API Intake {
  // Gets a frame's head and the sizes of its buffers. Returns nothing, or else a buffer for each size, which
  // is either empty or lent. All that are lent have the same LentMemory.
  using Place =
      std::function<std::vector<Buffer>(std::span<const std::byte>, std::span<const std::uint64_t>)>;

  Limits limits;
  // Memory for a received buffer. Throws if the agent cannot take one on that device.
  std::function<Buffer(std::size_t, Device)> allocate = allocate_on_host;
  // The receiver's own choice of memory, for `add_parts`. It may be null.
  Place place;

  static Buffer allocate_on_host(std::size_t size, Device device);

  // Throws SerializationError if a frame of these sizes is past the limits. Call it before allocating.
  void check(std::uint64_t head_bytes, std::uint64_t buffer_count, std::uint64_t total_bytes) const;
  // An optional replacement for `allocate`, for use within Connection::receive. It gives a frame whose head
  // has arrived a part of each size. Some may be LentMemory, and if that is taken back, the frame must still
  // arrive, but its parts may then hold anything.
  void add_parts(Frame& frame, std::span<const std::uint64_t> sizes) const;
};

// A two-way channel for frames. Frames arrive whole and once, and may overtake each other.
//
// Calls come from any thread but never overlap. None blocks or works for long. Any of them may throw to
// say that the connection has ended, after which only `halt`, `traffic` and the destructor are called. The
// destructor closes the connection and lets go of every frame.
class TENSORCALL_API Connection {
 public:
  enum class Step : std::uint8_t {
    idle,      // nothing could be done
    progress,  // bytes moved
    frame,     // a whole frame has arrived
  };

  // When the connection next needs `flush` and `receive`.
  struct Wakeup {
    bool now = false;
    // Optional. It must stay the same for the life of the connection.
    int descriptor = -1;
    bool readable = false;
    bool writable = false;
    // Since `on_ready`, a read has emptied the descriptor. Saying so spares a system call for each wake-up.
    bool is_drained = false;
  };

  // Another way to ask for `flush` and `receive`. A copy may be called from any thread, at any time.
  using Waker = std::function<void()>;

  // Returns host memory of that size, or an empty buffer if it has none. Any thread may call it at any time,
  // even after the connection is gone.
  using Allocator = std::function<Buffer(std::size_t)>;

  using WakeWord = std::shared_ptr<std::atomic<std::uint32_t>>;

  // Bytes moved so far, framing included. Memory that is handed over without a copy does not count.
  struct Traffic {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
  };

  virtual ~Connection() = default;

  // Returns true if the frame's memory is no longer needed. Otherwise moves from `frame`, and hands it
  // back through `flush`. With `more`, other frames follow soon, so the write may be put off.
  virtual bool send(Frame& frame, bool more) = 0;
  // Continues writing, and appends the frames that it has finished with. Returns whether bytes moved.
  virtual bool flush(std::vector<Frame>& finished) = 0;
  // Continues reading. If it returns Step::frame, it has filled `frame`, which was empty.
  virtual Step receive(Frame& frame, const Intake& intake) = 0;

  // Copies what is unsent of a held frame, so that its memory is not read again. Ignores other tickets.
  virtual void detach(std::uint64_t ticket) = 0;
  // Does about 1 MiB of `detach`, after which other calls may come. Returns whether all of it is done.
  virtual bool detach_some(std::uint64_t ticket) {
    detach(ticket);
    return true;
  }
  // Drops a held frame if it can, and returns whether it did. The frame then never arrives, its memory is not
  // read again, and it is appended to `finished`. Otherwise the agent detaches it.
  virtual bool cancel(std::uint64_t /*ticket*/, std::vector<Frame>& /*finished*/) { return false; }

  // No thread polls from here on, so the connection must say how it will ask for `flush` and `receive`. It is
  // called again after each later `send`, `flush` or `receive`.
  virtual Wakeup arm(const Waker& waker) = 0;
  // A thread polls from here on, so no wake-up is needed.
  virtual Wakeup disarm() { return {}; }
  // A futex in memory that the peer shares, if there is one. While it is not zero, the peer clears it and
  // wakes all its sleepers, in place of making an armed descriptor ready. The agent asks once.
  virtual WakeWord wake_word() { return nullptr; }
  // The descriptor became ready. `flush` and `receive` follow.
  virtual void on_ready() {}
  // Is called about once a second, to free idle memory.
  virtual void trim() {}
  // The peer has proved the group's token, and calls will follow. Until then it may be anyone.
  virtual void on_trusted() noexcept {}
  // The connection is about to be destroyed. Once this returns, no other thread reads a held frame's memory.
  virtual void halt() noexcept {}

  // Memory that `send` hands over without a copy, if there is such a thing. The agent asks once, and uses it
  // for the copies that it has to make anyway.
  virtual Allocator send_allocator() { return {}; }

  virtual Traffic traffic() const = 0;
  // A name for each way that carries its bytes at present, if there can be several.
  virtual std::vector<std::string> lanes() const { return {}; }
  // This end's address as the other end sees it, if that would mean anything on another machine.
  virtual std::string local_host() const { return {}; }
  // Likewise the other end's address as this end sees it.
  virtual std::string remote_host() const { return {}; }
};

// Accepts connections until it is destroyed. No callback runs after that.
class TENSORCALL_API Listener {
 public:
  virtual ~Listener() = default;
  // What peers pass to `connect`.
  virtual Endpoint endpoint() const = 0;
};

// Why there is no connection. It converts from and to its text.
struct Refusal {
  enum class Kind : std::uint8_t {
    other,
    // The peer's machine has answered that nothing listens there, so the peer has most likely exited.
    nobody_listens,
    // The transport reaches only this machine, and nothing listens here.
    nobody_listens_here,
  };

  Refusal() = default;
  Refusal(std::string words, Kind what = Kind::other) noexcept : text(std::move(words)), kind(what) {}
  Refusal(const char* words) : text(words) {}
  operator std::string() const { return text; }

  // In words that a user can act on.
  std::string text;
  Kind kind = Kind::other;
};

// Any thread may call a transport, and it may call back on any thread. Callbacks do not block.
class TENSORCALL_API Transport {
 public:
  using OnAccept = std::function<void(std::unique_ptr<Connection>)>;
  // Gets a connection, or null and the reason.
  using OnConnect = std::function<void(std::unique_ptr<Connection>, Refusal)>;

  virtual ~Transport() = default;

  // The name by which `Options::transports` lists it.
  virtual std::string name() const = 0;
  // Listens at `where` if that applies to this transport; port 0 means any. Throws if it cannot.
  // Returns null if the transport only dials out.
  virtual std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) = 0;
  // Starts connecting, and calls back once.
  virtual void connect(const Endpoint& where, OnConnect on_connect) = 0;
};

}  // namespace tensorcall
