// One end of a shared-memory connection. An input is a list of Steps, most of them the peer's, which may
// write anything anywhere in the rings and send any note.
#include "transport/shm/ring.h"

#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "tests/fuzz/streams.h"
#include "transport/shm/shared_file.h"
#include "transport/shm/slab_path.h"

namespace tensorcall::fuzz {
namespace {

using core::Descriptor;
using core::Mapping;
using transport::Note;
using transport::Ring;

enum class Step : std::uint8_t {
  // The peer's.
  write,    // a length, and bytes for a well-formed record
  fill,     // a number of KiB: a well-formed frame of that size, to get further round the ring
  poke,     // the index of a word in the rings, and a value
  note,     // a Note, and a File
  read,     // takes what this end has written
  hang_up,  // closes the socket
  // This end's.
  poll,
  echo,  // sends the last frame back, as a gift where that can be
  send,  // a number of KiB
  sleep,
  trim,
  count,
};

enum class File : std::uint8_t {
  none,
  slab,
  odd_size,
  one_page,
  empty,
  unsealed,
  write_sealed,
  socket,
  count
};

constexpr std::size_t kSlab = 8 * Mapping::kPage;
constexpr std::size_t kWords = 2 * sizeof(Ring) / sizeof(std::uint64_t);
constexpr std::size_t kMostSteps = 24;

template <class Enum>
Enum read_enum(Cursor& input) {
  return static_cast<Enum>(input.read<std::uint8_t>() % static_cast<int>(Enum::count));
}

Descriptor memory_file(int seals) {
  Descriptor file(::memfd_create("fuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  require(::ftruncate(file.get(), kSlab) == 0 && ::fcntl(file.get(), F_ADD_SEALS, seals) == 0,
          "a memfd can be made");
  return file;
}

Descriptor make_file(File file) {
  // clang-format off
  switch (file) {
    case File::slab: return transport::create_shared_file("fuzz", kSlab);
    case File::odd_size: return transport::create_shared_file("fuzz", Mapping::kPage + 1);
    case File::one_page: return transport::create_shared_file("fuzz", Mapping::kPage);
    case File::empty: return transport::create_shared_file("fuzz", 0);
    case File::unsealed: return memory_file(F_SEAL_GROW);
    case File::write_sealed: return memory_file(F_SEAL_SHRINK | F_SEAL_WRITE);
    case File::socket: return Descriptor::socket(AF_UNIX, SOCK_SEQPACKET);
    default: return {};
  }
  // clang-format on
}

Frame frame_of_kib(std::uint8_t size) {
  static const Buffer kZeros = exact_buffer(std::size_t{256} << 10);
  return {.parts = {{kZeros.slice(0, std::size_t{size} << 10)}}};
}

class Session {
 public:
  Session() {
    std::array<int, 2> ends{};
    require(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends.data()) == 0,
            "sockets can be made");
    peer_.emplace(Descriptor(ends[0]));
    own_.emplace(std::make_unique<transport::ShmConnection>(transport::SideChannel(Descriptor(ends[1])),
                                                            std::move(memory_), 0),
                 std::make_shared<transport::SharedMemory>());
    // AddressSanitizer knows no bounds within a mapping. After each ring's records lies either the other's
    // salt, which has been read by now, or a spare page.
    for (const Ring* next : {rings_ + 1, rings_ + 2}) ASAN_POISON_MEMORY_REGION(next, kGuard);
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    for (const Ring* next : {rings_ + 1, rings_ + 2}) ASAN_UNPOISON_MEMORY_REGION(next, kGuard);
  }

  void take(Cursor& input) {
    // clang-format off
    switch (read_enum<Step>(input)) {
      case Step::write: return write(input.take(input.read<std::uint8_t>()));
      case Step::fill: return fill(input.read<std::uint8_t>());
      case Step::poke: return poke(input);
      case Step::note: return note(input);
      case Step::read: return read();
      case Step::hang_up: return peer_.reset();
      case Step::echo: return echo();
      case Step::send: return send(frame_of_kib(input.read<std::uint8_t>()));
      case Step::sleep: return sleep();
      case Step::trim: return own_->trim();
      default: return poll();
    }
    // clang-format on
  }

  // Ends, whatever is in the rings, since the peer writes nothing meanwhile.
  void poll() {
    own_->on_ready();
    std::vector<Frame> finished;
    while (own_->flush(finished)) {
    }
    for (Frame frame;; frame = {}) {
      const Connection::Step step = own_->receive(frame, intake_);
      if (step == Connection::Step::idle) return;
      if (step != Connection::Step::frame) continue;
      require(frame.size() <= kLimits.max_message_bytes, "a frame is within the limits");
      for (const Frame::Part& part : frame.parts) require_readable(part.buffer.bytes());
      last_ = std::move(frame);
    }
  }

 private:
  static constexpr std::size_t kGuard = offsetof(Ring, released);

  void write(ByteSpan bytes) {
    if (!bytes.empty()) writer_.write({{{const_cast<std::byte*>(bytes.data()), bytes.size()}}});
    writer_.must_wake_reader();
  }

  void fill(std::uint8_t size) {
    const Frame frame = frame_of_kib(size);
    write(serde::bytes_of(packed(transport::ChunkHeader{.buffer_count = 1}, frame.size())));
    write(frame.parts[0].buffer.bytes());
  }

  void poke(Cursor& input) {
    std::uint64_t* word = reinterpret_cast<std::uint64_t*>(rings_) + input.read<std::uint32_t>() % kWords;
    const auto value = input.read<std::uint64_t>();
    if (word < &rings_[1].salt || word >= &rings_[1].salt + kGuard / sizeof *word) *word = value;
  }

  void note(Cursor& input) {
    const auto note = input.read<Note>();
    files_.push_back(make_file(read_enum<File>(input)));
    if (peer_) peer_->send(note, files_.back());
  }

  void read() {
    static const Buffer kSink = exact_buffer(Ring::kCapacity);
    while (reader_.read({{{kSink.data(), kSink.size()}}}) != 0) reader_.must_wake_writer();
  }

  // By now this end may have mapped the peer's files, so this is when shrinking them would hurt.
  void echo() {
    for (const Descriptor& file : files_) std::ignore = ::ftruncate(file.get(), 0);
    for (const Frame::Part& part : last_.parts) part.buffer.storage()->offer();
    send(std::exchange(last_, {}));
  }

  void send(Frame frame) { own_->send(frame, false); }

  void sleep() {
    if (own_->arm({}).now) own_->disarm();
  }

  const Intake intake_ = exact_intake();
  // The connection takes it over.
  Mapping memory_ = Mapping::anonymous(2 * sizeof(Ring) + Mapping::kPage);
  Ring* const rings_ = reinterpret_cast<Ring*>(memory_.data());
  transport::RingReader reader_{rings_[0]};
  transport::RingWriter writer_{rings_[1]};
  std::optional<transport::SideChannel> peer_;
  std::vector<Descriptor> files_;
  std::optional<transport::SlabPath> own_;
  Frame last_;
};

std::string writing(const std::string& bytes) {
  return packed(Step::write, static_cast<std::uint8_t>(bytes.size())) + bytes;
}

// Changes the size of the record at that offset in the peer's ring.
std::string resizing(std::size_t offset, std::uint64_t size) {
  const std::size_t word = (sizeof(Ring) + offsetof(Ring, records) + offset) / sizeof size + 1;
  return packed(Step::poke, static_cast<std::uint32_t>(word), size);
}

}  // namespace

std::vector<std::string> seeds() {
  const auto kib = [](Step step, std::uint8_t size) { return packed(step, size); };
  const std::string small = streamed({.head = {std::byte{1}}, .parts = {{exact_buffer(8)}}});
  const std::string chunks = interleaved();
  const std::string lap = kib(Step::fill, 254) + packed(Step::poll);
  std::vector<std::string> inputs = {
      writing(small) + resizing(0, small.size()) + packed(Step::sleep, Step::poll, Step::echo, Step::hang_up),
      writing(chunks.substr(0, 200)) + packed(Step::poll) + writing(chunks.substr(200)),
      lap + kib(Step::fill, 2) + resizing(Ring::kCapacity - 960, 944) + packed(Step::poll) + lap,
      kib(Step::send, 255) + kib(Step::send, 15) + packed(Step::sleep, Step::read, Step::poll, Step::trim) +
          packed(Step::poke, std::uint32_t{offsetof(Ring, released) / 8}, std::uint64_t{128 << 10}) +
          kib(Step::send, 20) + kib(Step::send, 20) + kib(Step::send, 200),
  };
  const std::array<transport::Location, 1> in_first_slab = {std::uint64_t{1} << 32 | 1};
  for (const Note::Type type : {Note::Type::arena, Note::Type::gift_slab, Note::Type::shared_slab}) {
    inputs.push_back(packed(Step::note, Note{type, 1}, File::slab) +
                     writing(streamed(frame_of_kib(20), in_first_slab)) + packed(Step::poll, Step::echo) +
                     packed(Step::note, Note{Note::Type::forget, 1}, File::none));
  }
  return inputs;
}

void test_one(ByteSpan input) {
  Session session;
  try {
    Cursor cursor(input);
    for (std::size_t steps = 0; steps != kMostSteps && !cursor.at_end(); ++steps) session.take(cursor);
    session.poll();
  } catch (const Error&) {
  }
}

}  // namespace tensorcall::fuzz
