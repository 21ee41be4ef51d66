#include "serde/file/identify_format.h"

#include <algorithm>
#include <cctype>

namespace tensorcall::serde::file {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::size_t offset;
  std::string_view bytes;
  std::string_view description;
};

constexpr Signature kSignatures[] = {
    {0, "\x93NUMPY", "a NumPy .npy file: open it with numpy.load"},
    {0, "\x1f\x8b", "compressed with gzip: decompress it first"},
    {0, "BZh", "compressed with bzip2: decompress it first"},
    {0, "\3757zXZ", "compressed with xz: decompress it first"},
    {0, "\x28\xb5\x2f\xfd", "compressed with zstd: decompress it first"},
    {0, "7z\xbc\xaf", "a 7-Zip archive: unpack it first"},
    {0, "././@PaxHeader", "a tar archive: unpack it first"},
    {257, "ustar", "a tar archive: unpack it first"},
    {0, "\x89HDF", "an HDF5 file: open it with h5py"},
    {0, "GGUF", "a GGUF file: open it with gguf"},
    {0, "version https://git-lfs", "a Git LFS pointer, not the file itself: fetch that with `git lfs pull`"},
};

// A legacy file starts with a pickle of this number, as a long or in protocols 0 and 1 as text.
bool is_legacy(std::string_view start) {
  return start.substr(0, 32).find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") !=
             std::string_view::npos ||
         start.starts_with("L119547037146038801333356L");
}

bool is_pickle(std::string_view start) {
  return start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
}

// The length of a JSON header, and then the header.
bool is_safetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv;
}

bool is_text(std::string_view start) {
  return std::ranges::all_of(start, [](unsigned char c) { return c >= ' ' || std::isspace(c) != 0; });
}

bool is_html(std::string_view start) {
  std::string lower(start);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower.find("<html") != std::string::npos || lower.find("<!doctype html") != std::string::npos;
}

}  // namespace

bool starts_as_zip(ByteSpan start) noexcept {
  const std::string_view four = chars_of(start).substr(0, 4);
  return !four.empty() && ("PK\3\4"sv.starts_with(four) || four == "PK\5\6");
}

std::string describe_file(ByteSpan start, std::uint64_t size) {
  const std::string_view chars = chars_of(start);
  if (size == 0) return "it is empty";
  if (is_legacy(chars)) {
    return "it is in PyTorch's legacy format, from before version 1.6 or "
           "_use_new_zipfile_serialization=False: "
           "convert it with torch.load and torch.save";
  }
  // Before the signatures, since the length of its header can look like one.
  if (is_safetensors(chars)) return "it is a safetensors file: open it with the safetensors package";
  for (const auto& [offset, bytes, description] : kSignatures) {
    if (chars.substr(std::min(offset, chars.size())).starts_with(bytes))
      return fmt::format("it is {}", description);
  }
  if (is_pickle(chars))
    return "it is a plain pickle, which may run code: if you trust it, open it with pickle.load";
  if (is_text(chars)) {
    if (is_html(chars)) return "it is an HTML page, as a failed download leaves: download the file again";
    return fmt::format("it is a text file that starts with '{}'",
                       printable(chars.substr(0, chars.find('\n'))));
  }
  if (chars.find_first_not_of('\0') == std::string_view::npos)
    return "it starts with nothing but zeros: writing or copying it did not finish";
  return "it is in an unknown format, and not the zip archive that torch.save writes";
}

std::string describe_archive(std::span<const std::string_view> paths) {
  if (paths.empty()) return "it is an empty zip archive";
  if (std::ranges::all_of(paths, [](std::string_view path) { return path.ends_with(".npy"); }))
    return "it is a NumPy .npz archive: open it with numpy.load";
  if (std::ranges::any_of(paths, [](std::string_view path) { return path.ends_with("/archive_format"); }))
    return "it is a torch.export archive: open it with torch.export.load";
  return fmt::format(
      "it is a zip archive of '{}'{}, with no data.pkl: if a checkpoint is in it, unpack that first",
      printable(paths[0]), paths.size() == 1 ? "" : fmt::format(" and {} more", paths.size() - 1));
}

}  // namespace tensorcall::serde::file
