// The only file that asks which system it is compiled for.
#if defined(_WIN32)
#include "os/windows.cc"
#include "os/windows_hook.cc"
#elif defined(__APPLE__)
#include "os/macos.cc"
#include "os/no_hook.cc"
#include "os/posix.cc"
#elif __has_include(<gnu/libc-version.h>)
#include "os/linux.cc"
#include "os/linux_hook.cc"
#include "os/posix.cc"
#else  // Android and musl, for which there is no jaxlib
#include "os/linux.cc"
#include "os/no_hook.cc"
#include "os/posix.cc"
#endif
