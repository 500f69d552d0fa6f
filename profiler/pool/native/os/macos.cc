// macOS, beside `posix.cc`.
#include <fcntl.h>
#include <mach/mach.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <cerrno>

#include "../os.h"

namespace shoehorn::os {

const char kCudaDriver[] = "libcuda.dylib";

// Only a GPU's tiers ask, and macOS has none.
size_t UnusedHostBytes() { return 0; }

size_t ResidentBytes() {
  mach_task_basic_info task;
  mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
  auto answer = reinterpret_cast<task_info_t>(&task);
  return task_info(mach_task_self(), MACH_TASK_BASIC_INFO, answer, &count) ? 0 : task.resident_size;
}

Allowance Committable() { return {}; }

// Here madvise is only a hint.
void Discard(Range pages) {
  mmap(reinterpret_cast<void*>(pages.start), pages.size, PROT_READ | PROT_WRITE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// Space can be allocated only at a file's end. In a hole, a full disk shows when it is written to.
int TakeRoom(File file, Range bytes) {
  if (bytes.end() > LongestFile().bytes) return EFBIG;
  struct stat status;
  if (fstat(file, &status)) return errno;
  off_t missing = off_t(bytes.end()) - status.st_size;
  if (missing <= 0) return 0;
  fstore_t request{F_ALLOCATEALL, F_PEOFPOSMODE, 0, missing, 0};
  if (fcntl(file, F_PREALLOCATE, &request) && errno == ENOSPC) return ENOSPC;
  return Truncate(file, bytes.end());
}

void GiveRoomBack(File file, Range bytes) {
  fpunchhole_t hole{0, 0, off_t(bytes.start), off_t(bytes.size)};
  fcntl(file, F_PUNCHHOLE, &hole);
}

size_t FreeDiskBytes(File file) {
  struct statfs disk;
  return !fstatfs(file, &disk) && disk.f_blocks ? disk.f_bavail * disk.f_bsize : SIZE_MAX;
}

bool IsInRam(File) { return false; }

uint64_t ThreadId() {
  uint64_t id = 0;
  pthread_threadid_np(nullptr, &id);
  return id;
}

}  // namespace shoehorn::os
