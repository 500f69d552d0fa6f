#include "backing.h"

#include <cerrno>
#include <utility>

namespace shoehorn {
namespace {

constexpr size_t kLeastChunk = size_t{2} << 20;  // a huge page
constexpr size_t kMostChunksInRam = 16384;       // a quarter of the usual `vm.max_map_count`
constexpr size_t kLeftUnpinned = size_t{4} << 30;  // for the compiler, and for other programs
constexpr size_t kMostMovedAtOnce = size_t{1} << 30;  // macOS and Windows count it in 32 bits

}  // namespace

size_t PinnableBytes() {
  size_t unused = os::UnusedHostBytes();
  return unused - std::min(unused, std::min(os::HostBytes() / 16, kLeftUnpinned));
}

std::string AddressAdvice() {
  return os::HasAddressLimit()
             ? "Raise or lift `ulimit -v`."
             : "The process has no range left that is four times as large as the memory.";
}

HostBacking::HostBacking(size_t page_bytes) {
  name = "host memory";
  page = page_bytes;
  available = os::HostBytes();
  chunk_ = std::max(kLeastChunk, page);
  while (available / chunk_ > kMostChunksInRam) chunk_ *= 2;
  // Under `ulimit -v`, fewer spare addresses will do.
  for (size_t size : {AddressesFor(available, page), RoundUp(4 * available, page)}) {
    size_t whole_chunks = size + 3 * chunk_;
    size_t start = os::Reserve(whole_chunks);
    if (!start) continue;
    mapping_ = {start, whole_chunks};
    addresses = {RoundUp(mapping_.start, chunk_), size};
    return;
  }
}

HostBacking::~HostBacking() {
  if (addresses.size) os::Release(mapping_);
}

// Vectorised kernels may read a little past the end of a buffer, so a page needs the next byte too.
Range HostBacking::ChunksOnlyFor(Range pages) const {
  auto is_needed = [&](size_t chunk) {
    auto next = committed_.From(chunk - 1);
    return next && next->start < chunk + chunk_;
  };
  size_t start = RoundDown(pages.start, chunk_), end = RoundUp(pages.end() + 1, chunk_);
  if (is_needed(start)) start += chunk_;
  if (is_needed(end - chunk_)) end -= chunk_;
  return {start, end > start ? end - start : 0};
}

bool HostBacking::Commit(Range pages) {
  Range chunks = ChunksOnlyFor(pages);
  if (chunks.size && !os::Commit(chunks)) return false;
  committed_.Add(pages);
  return true;
}

void HostBacking::Decommit(Range pages) {
  committed_.Erase(pages);
  os::Discard(pages);
  if (Range chunks = ChunksOnlyFor(pages); chunks.size) os::Decommit(chunks);
}

size_t HostBacking::Spare() const {
  size_t left = os::Committable().bytes;
  // Python and the compiler draw on the same limit, and don't survive its end.
  return std::min(available, left - left / 8);
}

const char* HostBacking::Ulimit() const {
  return Spare() < available ? os::Committable().ulimit : nullptr;
}

FileBacking::FileBacking(const std::string& folder) {
  name = "a file in " + folder;
  page = os::PageBytes();
  available = size_t{1} << 43;
  memory = Memory::kFile;
  file_ = os::CreateTemporary(folder);
  if (file_ != os::kNoFile) addresses = {page, available};
}

FileBacking::~FileBacking() {
  if (file_ != os::kNoFile) os::Close(file_);
}

bool FileBacking::Commit(Range pages) {
  // Asking for more than is left would fill the disk for a moment, and fail others' writes.
  if (pages.size > Spare()) return false;
  int error = os::TakeRoom(file_, pages);
  if (error) Decommit(pages);
  return !error;
}

size_t FileBacking::Spare() const {
  return std::min({os::FreeDiskBytes(file_), os::LongestFile().bytes, available});
}

const char* FileBacking::Ulimit() const {
  os::Allowance longest = os::LongestFile();
  return Spare() == longest.bytes ? longest.ulimit : nullptr;
}

// A child that outlived its parent would otherwise keep the file on the disk.
bool FileBacking::Inherit() {
  if (file_ != os::kNoFile) os::Close(std::exchange(file_, os::kNoFile));
  return false;
}

int FileBacking::Move(bool to_file, size_t host_address, size_t offset, size_t size) const {
  if (to_file && offset + size > os::LongestFile().bytes) return EFBIG;
  for (size_t done = 0; done < size;) {
    void* host = reinterpret_cast<void*>(host_address + done);
    Range part{offset + done, std::min(size - done, kMostMovedAtOnce)};
    ptrdiff_t moved = os::Transfer(file_, to_file, host, part);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      return moved ? errno : EIO;
    }
  }
  return 0;
}

}  // namespace shoehorn
