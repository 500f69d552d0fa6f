#include "backing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace shoehorn {

HostBacking::HostBacking(size_t page_bytes) {
  page = page_bytes;
  available = size_t(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  size_t size = RoundUp(kAddressesPerByte * available, page);
  mapping_ = mmap(nullptr, size + page, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ != MAP_FAILED) addresses = {RoundUp(size_t(mapping_), page), size};
}

HostBacking::~HostBacking() {
  if (addresses.size) munmap(mapping_, addresses.size + page);
}

void HostBacking::Decommit(Range pages) {
  madvise(reinterpret_cast<void*>(pages.start), pages.size, MADV_DONTNEED);
}

FileBacking::FileBacking(int descriptor) : descriptor_(descriptor) {
  page = getpagesize();
  available = size_t{1} << 43;
  addresses = {page, available};
}

bool FileBacking::Commit(Range pages) {
  if (posix_fallocate(descriptor_, pages.start, pages.size) == 0) return true;
  Decommit(pages);
  return false;
}

void FileBacking::Decommit(Range pages) {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, pages.start, pages.size);
}

}  // namespace shoehorn
