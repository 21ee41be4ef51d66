#include "python/native/convert/pickle_check.h"

#include <algorithm>
#include <limits>
#include <vector>

#include <tensorcall/detail/value_access.h>

#include "python/native/errors.h"
#include "serde/pickle/opcodes.h"

namespace tensorcall::python {
namespace {

using detail::Tag;
using detail::ValueAccess;
using serde::ByteSpan;
using serde::kMaxDepth;
using serde::Op;
using serde::refuse;

// The opcodes that objects need beyond those of plain data. The names are pickle.py's.
enum class ObjectOp : std::uint8_t {
  pop = '0',
  pop_mark = '1',
  newobj = 0x81,
  newobj_ex = 0x92,
  ext1 = 0x82,
  ext2 = 0x83,
  ext4 = 0x84,
};

// Hashing this many bytes counts as visiting one value.
constexpr std::uint64_t kBytesPerValue = 256;
// `repr` writes up to this many characters for one.
constexpr std::uint64_t kLongestEscape = 10;

// What a class makes of its arguments. The numbers are those of tensorcall._pickle_roles.Role.
enum class Role : std::uint8_t {
  instance,      // keeps them, and is freed without recursion
  holder,        // keeps them
  sequence,      // copies their items
  set,           // and hashes those
  mapping,       // and takes them for pairs
  text,          // may print them
  tensor,        // makes a leaf, and may copy attributes to it
  class_finder,  // returns the class that they name
  closed,        // copies their items, and makes something that may have far more, as a range does
};

struct Node {
  Role role = Role::text;
  bool hashes_contents = false;
  // A class or a function. The two above then describe what it makes.
  bool is_global = false;
  // For the walks.
  bool is_on_path = false;
  std::uint32_t height = 0;
  // Its bytes, apart from the children's.
  std::uint64_t size = 0;
  // For a str in the stream.
  const std::byte* text = nullptr;
  std::vector<std::uint32_t> children;
};

std::uint64_t size_of_leaf(const Value& leaf) {
  const Tag tag = ValueAccess::tag(leaf);
  if (tag == Tag::pickled || leaf.kind() >= Value::Kind::dict)
    refuse("its pickle comes with something that is not a tensor");
  std::uint64_t size = kBytesPerValue;
  if (leaf.kind() >= Value::Kind::list) {
    for (const Value& item : leaf.items()) size += size_of_leaf(item);
  } else if (leaf.kind() == Value::Kind::big_integer ||
             (leaf.kind() >= Value::Kind::text && leaf.kind() <= Value::Kind::bytearray)) {
    size += ValueAccess::bytes(leaf).size();
  }
  return size;
}

class Checker {
 public:
  Checker(ByteSpan stream, const Value& leaves, nb::handle reader, Allowance& allowance)
      : input_(stream), reader_(reader), allowance_(allowance) {
    for (const Value& leaf : leaves.items()) leaf_size_ = std::max(leaf_size_, size_of_leaf(leaf));
    // A constructor may both copy and hash what the stream holds once.
    allowance_.extend(2 * stream.size());
  }

  void run() {
    for (Op op = input_.read<Op>(); op != Op::stop; op = input_.read<Op>()) {
      const std::size_t before = input_.remaining();
      execute(op);
      // The unpickler would drop the rest of the frame, and so read other opcodes than these.
      if (op != Op::frame && before >= after_frame_ && input_.remaining() < after_frame_)
        refuse("its pickle has an opcode that crosses the end of a frame");
    }
    for (Id id = 0; id != nodes_.size(); ++id) measure(id, 0);
  }

 private:
  using Id = std::uint32_t;
  using Ids = std::vector<Id>;
  // Stands for every small number, and for None.
  static constexpr Id kAtom = 0;

  void execute(Op op) {
    // clang-format off
    switch (op) {
      case Op::proto: input_.take(1); return;
      case Op::frame: return begin_frame();
      case Op::mark: return marks_.push_back(stack_.size());

      case Op::none: case Op::newtrue: case Op::newfalse: return push_atom(0);
      case Op::binint1: return push_atom(1);
      case Op::binint2: return push_atom(2);
      case Op::binint: return push_atom(4);
      case Op::binfloat: return push_atom(8);
      case Op::long1: return push_atom(input_.read<std::uint8_t>());
      case Op::short_binunicode: case Op::short_binbytes: return push_string<std::uint8_t>();
      case Op::binunicode: case Op::binbytes: case Op::long4: return push_string<std::uint32_t>();
      case Op::binunicode8: case Op::binbytes8: case Op::bytearray8: return push_string<std::uint64_t>();

      case Op::empty_tuple: return push_tuple({});
      case Op::tuple1: return push_tuple(pop(1));
      case Op::tuple2: return push_tuple(pop(2));
      case Op::tuple3: return push_tuple(pop(3));
      case Op::tuple: return push_tuple(pop_mark());
      case Op::empty_list: return push({.role = Role::sequence});
      case Op::append: return add(pop(1), 0);
      case Op::appends: return add(pop_mark(), 0);
      case Op::empty_set: return push({.role = Role::set});
      case Op::additems: return add(pop_mark(), 1);
      case Op::frozenset: return push_frozenset(pop_mark());
      case Op::empty_dict: return push({.role = Role::mapping});
      case Op::setitem: return add(pop(2), 2);
      case Op::setitems: return add(pop_mark(), 2);

      // Protocol 4 replaced the opcodes that choose their own memo index with this one.
      case Op::memoize: return memo_.push_back(top());
      case Op::binget: return fetch(input_.read<std::uint8_t>());
      case Op::long_binget: return fetch(input_.read<std::uint32_t>());

      case Op::stack_global: return push_global(pop(2));
      case Op::reduce: return call(pop(2));
      case Op::build: return build(pop(1)[0]);
      default: break;
    }
    switch (static_cast<ObjectOp>(op)) {
      case ObjectOp::pop: pop(1); return;
      case ObjectOp::pop_mark: pop_mark(); return;
      case ObjectOp::newobj: return call(pop(2));
      case ObjectOp::newobj_ex: return call(pop(3));
      case ObjectOp::ext1: return push_extension(input_.read<std::uint8_t>());
      case ObjectOp::ext2: return push_extension(input_.read<std::uint16_t>());
      case ObjectOp::ext4: return push_extension(input_.read<std::uint32_t>());
    }
    // clang-format on
    refuse("its pickle uses opcode {:#04x}, which no message needs", static_cast<int>(op));
  }

  void begin_frame() {
    if (input_.remaining() >= after_frame_) refuse("its pickle begins a frame within another");
    const auto size = input_.read<std::uint64_t>();
    input_.need(size);
    after_frame_ = input_.remaining() - size;
  }

  // The stack.

  void push(Node node) {
    constexpr std::uint64_t kMostIds = std::numeric_limits<Id>::max();
    serde::check_limit(nodes_.size(), std::min(allowance_.max_values(), kMostIds), "max_values");
    stack_.push_back(static_cast<Id>(nodes_.size()));
    nodes_.push_back(std::move(node));
  }

  void push_atom(std::size_t size) {
    input_.take(size);
    stack_.push_back(kAtom);
  }

  template <class Length>
  void push_string() {
    const ByteSpan bytes = input_.take(input_.read<Length>());
    push({.size = bytes.size(), .text = bytes.data()});
  }

  void push_tuple(Ids items) {
    push({.role = Role::sequence, .hashes_contents = true, .children = std::move(items)});
  }

  void push_frozenset(const Ids& items) {
    push({.role = Role::set, .hashes_contents = true});
    add(items, 1);
  }

  void require(std::size_t count) const {
    if (count > stack_.size() - (marks_.empty() ? 0 : marks_.back()))
      refuse("its pickle takes more from its stack than it has put there");
  }

  Id top() const {
    require(1);
    return stack_.back();
  }

  Ids pop(std::size_t count) {
    require(count);
    Ids popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  Ids pop_mark() {
    if (marks_.empty()) refuse("its pickle closes a mark that it has not opened");
    Ids popped = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return popped;
  }

  void fetch(std::size_t index) {
    if (index >= memo_.size()) refuse("its pickle refers to memo entry {}, which it lacks", index);
    stack_.push_back(memo_[index]);
  }

  // Objects.

  // A class would be changed for the whole process, and an array converts whatever it is given.
  Ids& contents_of_top() {
    Node& node = nodes_[top()];
    if (top() == kAtom || node.is_global || node.role == Role::tensor || node.role == Role::closed)
      refuse("its pickle changes a class, a function, a number, a tensor or a standard value");
    return node.children;
  }

  // Every `key_stride`th item is hashed, unless that is 0.
  void add(const Ids& items, std::size_t key_stride) {
    for (std::size_t i = 0; key_stride != 0 && i < items.size(); i += key_stride) hash(items[i]);
    Ids& contents = contents_of_top();
    contents.insert(contents.end(), items.begin(), items.end());
  }

  nb::object name(Id id) const {
    const Node& node = nodes_[id];
    if (node.text == nullptr) refuse("its pickle names a class with something other than text");
    return checked(PyUnicode_DecodeUTF8(reinterpret_cast<const char*>(node.text),
                                        static_cast<Py_ssize_t>(node.size), "surrogatepass"));
  }

  void push_described(const nb::object& description) {
    push({.role = static_cast<Role>(nb::cast<int>(description[0])),
          .hashes_contents = nb::cast<bool>(description[1]),
          .is_global = true});
  }

  void push_global(const Ids& names) {
    push_described(reader_.attr("describe")(name(names[0]), name(names[1])));
  }

  void push_extension(std::uint32_t code) { push_described(reader_.attr("describe_extension")(code)); }

  // Pays for a copy of its items. Nothing here knows how many a tensor has.
  Ids items_of(Id id) {
    const Node& node = nodes_[id];
    if (is(id, Role::tensor) || is(id, Role::closed))
      refuse("its pickle iterates over a tensor or a standard value");
    allowance_.spend(1 + node.size + node.children.size());
    return node.children;
  }

  // The parts are the callee, its arguments, and perhaps its keyword arguments.
  void call(const Ids& parts) {
    Ids arguments;
    for (const Id part : std::span(parts).subspan(1))
      std::ranges::copy(items_of(part), std::back_inserter(arguments));
    const Node& callee = nodes_[parts[0]];
    Node made{.role = Role::instance};
    if (callee.is_global) made = {.role = callee.role, .hashes_contents = callee.hashes_contents};
    switch (made.role) {
      case Role::instance:
      case Role::holder:
        made.children = std::move(arguments);
        break;
      case Role::sequence:
      case Role::set:
      case Role::mapping:
        for (const Id argument : arguments) copy_items(argument, made);
        break;
      case Role::text: {
        const std::uint64_t before = allowance_.spent();
        for (const Id argument : arguments) print(argument, 0);
        made.size = kLongestEscape * (allowance_.spent() - before);
        break;
      }
      case Role::tensor:
        for (const Id part : parts_of_state(arguments.empty() ? kAtom : arguments.back())) {
          Node attributes{.role = Role::mapping};
          if (is(part, Role::mapping)) copy_items(part, attributes);
        }
        made.size = leaf_size_;
        break;
      case Role::closed:
        for (const Id argument : arguments)
          allowance_.spend(nodes_[argument].size + nodes_[argument].children.size());
        made.children = std::move(arguments);
        break;
      case Role::class_finder:
        return push_described(reader_.attr("describe_local")(name(arguments.empty() ? kAtom : arguments[0])));
    }
    push(std::move(made));
  }

  void copy_items(Id source, Node& target) {
    const bool has_pairs = target.role == Role::mapping && nodes_[source].role != Role::mapping;
    const auto copy = [&](Id item) {
      if (target.role != Role::sequence) hash(item);
      target.children.push_back(item);
    };
    for (const Id item : items_of(source))
      has_pairs ? void(std::ranges::for_each(items_of(item), copy)) : copy(item);
  }

  bool is(Id id, Role role) const { return nodes_[id].role == role && !nodes_[id].is_global; }

  // A state is mostly a dict whose entries are copied, or a pair of those.
  Ids parts_of_state(Id state) {
    return is(state, Role::sequence) && nodes_[state].children.size() == 2 ? items_of(state) : Ids{state};
  }

  void build(Id state) {
    for (const Id part : parts_of_state(state))
      is(part, Role::mapping) ? add(items_of(part), 2) : add({part}, 0);
  }

  // The walks.

  static void check_depth(std::uint32_t depth) {
    if (depth > kMaxDepth) refuse("its pickle nests more than {} containers", kMaxDepth);
  }

  // Only code in Python can hash what contains itself, and then fails at its first attempt or does not look.
  template <class Visit>
  void descend(Node& node, std::uint32_t depth, Visit visit) {
    if (node.is_on_path || node.children.empty()) return;
    check_depth(depth + 1);
    node.is_on_path = true;
    for (const Id child : node.children) visit(child);
    node.is_on_path = false;
  }

  void hash(Id id, std::uint32_t depth = 0) {
    Node& node = nodes_[id];
    allowance_.spend(1 + node.size / kBytesPerValue);
    if (node.hashes_contents) descend(node, depth, [&](Id child) { hash(child, depth + 1); });
  }

  void print(Id id, std::uint32_t depth) {
    Node& node = nodes_[id];
    allowance_.spend(1 + node.size);
    descend(node, depth, [&](Id child) { print(child, depth + 1); });
  }

  // Freeing a container may recurse into what it holds. A long chain of instances is safe, and common.
  std::uint32_t measure(Id id, std::uint32_t depth) {
    Node& node = nodes_[id];
    if (node.role == Role::instance || node.height != 0) return node.height;
    descend(node, depth,
            [&](Id child) { node.height = std::max(node.height, 1 + measure(child, depth + 1)); });
    check_depth(node.height);
    return node.height;
  }

  serde::Cursor input_;
  const nb::handle reader_;
  Allowance& allowance_;
  // Of the largest.
  std::uint64_t leaf_size_ = 0;
  // How much of the stream follows the current or the last frame.
  std::size_t after_frame_ = std::numeric_limits<std::size_t>::max();
  std::vector<Node> nodes_{1};
  Ids stack_;
  Ids memo_;
  std::vector<std::size_t> marks_;
};

}  // namespace

void check_pickle(ByteSpan stream, const Value& leaves, nb::handle reader, Allowance& allowance) {
  Checker(stream, leaves, reader, allowance).run();
}

}  // namespace tensorcall::python
