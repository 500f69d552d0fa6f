#include "backing.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <utility>

namespace shoehorn {
namespace {

constexpr size_t kLeastChunk = size_t{2} << 20;  // a huge page
constexpr size_t kMostChunksInRam = 16384;       // a quarter of the usual `vm.max_map_count`
constexpr size_t kLeftUnpinned = size_t{4} << 30;  // for the compiler, and for other programs

size_t SoftLimit(int resource) {
  rlimit limit;
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

// Going past `ulimit -f` would raise a signal.
size_t LongestFile() { return SoftLimit(RLIMIT_FSIZE); }

// The figure after a name, in one of the kernel's files. 0 if it has none.
size_t KernelFigure(const std::string& file, const char* name) {
  std::ifstream words(file);
  size_t figure = 0;
  for (std::string word; words >> word && word != name;) continue;
  words >> figure;
  return figure;
}

size_t KernelBytes(const char* file, const char* name) { return KernelFigure(file, name) << 10; }

// Containers and job schedulers limit memory by either version of these.
struct ControlGroups {
  const char *mark, *root, *limit, *usage, *caches[2];
};
constexpr ControlGroups kControlGroups[] = {
    {"0::", "/sys/fs/cgroup", "/memory.max", "/memory.current", {"active_file", "inactive_file"}},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
};

// By a group and by those above it.
size_t LeftByGroups(const ControlGroups& version, std::string path) {
  size_t left = SIZE_MAX;
  for (path.insert(0, "/"); !path.empty(); path.erase(path.rfind('/'))) {
    std::string folder = version.root + path;
    size_t limit, usage;
    if (!(std::ifstream(folder + version.limit) >> limit)) continue;
    if (!(std::ifstream(folder + version.usage) >> usage)) continue;
    for (const char* cache : version.caches) {
      usage -= std::min(usage, KernelFigure(folder + "/memory.stat", cache));
    }
    left = std::min(left, limit - std::min(limit, usage));
  }
  return left;
}

void* MapInaccessible(Range range, int flags) {
  return mmap(reinterpret_cast<void*>(range.start), range.size, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

}  // namespace

int ReserveInFile(int descriptor, Range bytes) {
  if (bytes.end() > LongestFile()) return EFBIG;
  int error;
  while ((error = posix_fallocate(descriptor, bytes.start, bytes.size)) == EINTR) continue;
  return error;
}

size_t HostBytes() { return size_t(sysconf(_SC_PHYS_PAGES)) * getpagesize(); }

size_t UnusedHostBytes() {
  size_t unused = KernelBytes("/proc/meminfo", "MemAvailable:");
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const ControlGroups& version : kControlGroups) {
      size_t at = line.find(version.mark);
      if (at == line.npos) continue;
      unused = std::min(unused, LeftByGroups(version, line.substr(at + strlen(version.mark))));
    }
  }
  return unused;
}

size_t PinnableBytes() {
  size_t unused = UnusedHostBytes();
  return unused - std::min(unused, std::min(HostBytes() / 16, kLeftUnpinned));
}

std::string AddressAdvice() {
  return SoftLimit(RLIMIT_AS) == RLIM_INFINITY
             ? "The process has no range left that is four times as large as the memory."
             : "Raise or lift `ulimit -v`.";
}

HostBacking::HostBacking(size_t page_bytes) {
  name = "host memory";
  page = page_bytes;
  available = HostBytes();
  chunk_ = std::max(kLeastChunk, page);
  while (available / chunk_ > kMostChunksInRam) chunk_ *= 2;
  // Under `ulimit -v`, fewer spare addresses will do.
  for (size_t size : {AddressesFor(available, page), RoundUp(4 * available, page)}) {
    size_t whole_chunks = size + 3 * chunk_;
    void* start = MapInaccessible({0, whole_chunks}, 0);
    if (start == MAP_FAILED) continue;
    mapping_ = {size_t(start), whole_chunks};
    addresses = {RoundUp(mapping_.start, chunk_), size};
    return;
  }
}

HostBacking::~HostBacking() {
  if (addresses.size) munmap(reinterpret_cast<void*>(mapping_.start), mapping_.size);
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
  void* start = reinterpret_cast<void*>(chunks.start);
  if (chunks.size && mprotect(start, chunks.size, PROT_READ | PROT_WRITE)) return false;
  committed_.Add(pages);
  return true;
}

void HostBacking::Decommit(Range pages) {
  committed_.Erase(pages);
  madvise(reinterpret_cast<void*>(pages.start), pages.size, MADV_DONTNEED);
  // After mprotect, strict overcommit would go on counting them.
  if (Range chunks = ChunksOnlyFor(pages); chunks.size) MapInaccessible(chunks, MAP_FIXED);
}

size_t HostBacking::Spare() const {
  size_t most = SoftLimit(RLIMIT_DATA);
  if (most == RLIM_INFINITY) return available;
  size_t left = most - std::min(most, KernelBytes("/proc/self/status", "VmData:"));
  // Python and the compiler draw on the same limit, and don't survive its end.
  return std::min(available, left - left / 8);
}

const char* HostBacking::Ulimit() const { return Spare() < available ? "ulimit -d" : nullptr; }

size_t HostBacking::InUse() const {
  size_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * getpagesize();
}

FileBacking::FileBacking(const std::string& folder) {
  name = "a file in " + folder;
  page = getpagesize();
  available = size_t{1} << 43;
  memory = Memory::kFile;
  std::string path = folder + "/shoehorn-XXXXXX";
  descriptor_ = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor_ >= 0 && unlink(path.c_str()) == 0) addresses = {page, available};
}

FileBacking::~FileBacking() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool FileBacking::Commit(Range pages) {
  // Asking for more than is left would fill the disk for a moment, and fail others' writes.
  if (pages.size > Spare()) return false;
  int error = ReserveInFile(descriptor_, pages);
  if (error) Decommit(pages);
  return !error;
}

void FileBacking::Decommit(Range pages) {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, pages.start, pages.size);
}

size_t FileBacking::Spare() const {
  struct statfs disk;
  bool has_size = fstatfs(descriptor_, &disk) == 0 && disk.f_blocks;
  return std::min(has_size ? disk.f_bavail * disk.f_bsize : available, LongestFile());
}

const char* FileBacking::Ulimit() const { return Spare() == LongestFile() ? "ulimit -f" : nullptr; }

// A child that outlived its parent would otherwise keep the file on the disk.
bool FileBacking::Inherit() {
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
  return false;
}

int FileBacking::Move(bool to_file, size_t host_address, size_t offset, size_t size) const {
  if (to_file && offset + size > LongestFile()) return EFBIG;
  for (size_t done = 0; done < size;) {
    void* host = reinterpret_cast<void*>(host_address + done);
    ssize_t moved = to_file ? pwrite(descriptor_, host, size - done, offset + done)
                            : pread(descriptor_, host, size - done, offset + done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      return moved ? errno : EIO;
    }
  }
  return 0;
}

bool FileBacking::IsInRam() const {
  struct statfs disk;
  return fstatfs(descriptor_, &disk) == 0 &&
         (disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC);
}

}  // namespace shoehorn
