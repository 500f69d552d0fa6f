#pragma once

namespace shoehorn {

// Points one library's imports of `symbol` at `target`, and no other library's. The library is
// loaded if need be, and stays loaded. Returns whether it imports the symbol.
bool Rebind(const char* library, const char* symbol, void* target);

}  // namespace shoehorn
