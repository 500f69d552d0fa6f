// Linux and Android, beside `posix.cc`.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "../os.h"

namespace shoehorn::os {
namespace {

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

// The memory that a control group and those above it still allow.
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

}  // namespace

const char kCudaDriver[] = "libcuda.so.1";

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

size_t ResidentBytes() {
  size_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * PageBytes();
}

Allowance Committable() {
  rlimit limit;
  if (getrlimit(RLIMIT_DATA, &limit) || limit.rlim_cur == RLIM_INFINITY) return {};
  size_t most = limit.rlim_cur;
  return {most - std::min(most, KernelBytes("/proc/self/status", "VmData:")), "ulimit -d"};
}

void Discard(Range pages) {
  madvise(reinterpret_cast<void*>(pages.start), pages.size, MADV_DONTNEED);
}

int TakeRoom(File file, Range bytes) {
  if (bytes.end() > LongestFile().bytes) return EFBIG;
  int error;
  while ((error = posix_fallocate(file, bytes.start, bytes.size)) == EINTR) continue;
  return error;
}

void GiveRoomBack(File file, Range bytes) {
  fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, bytes.start, bytes.size);
}

size_t FreeDiskBytes(File file) {
  struct statfs disk;
  return !fstatfs(file, &disk) && disk.f_blocks ? disk.f_bavail * disk.f_bsize : SIZE_MAX;
}

bool IsInRam(File file) {
  struct statfs disk;
  return !fstatfs(file, &disk) && (disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC);
}

uint64_t ThreadId() { return syscall(SYS_gettid); }

}  // namespace shoehorn::os
