// The tiers reserve addresses by the size of RAM. ThreadSanitizer leaves a program few, and QEMU
// keeps a record of each page.
#include <unistd.h>

extern "C" long __real_sysconf(int name);
extern "C" long __wrap_sysconf(int name) {
  return name == _SC_PHYS_PAGES ? 1 << 18 : __real_sysconf(name);
}
