// For the systems on which a hook has never run.
#include "../os.h"

namespace shoehorn::os {

bool Rebind(const char*, const char*, void*) { return false; }
bool ReplaceAllocator(const char*, AlignedAllocator, AlignedAllocator*) { return false; }

}  // namespace shoehorn::os
