// Says why an arena refused a request.
#pragma once

#include "arena.h"

namespace shoehorn {

std::string FormatSize(size_t bytes);
std::string FormatAddress(size_t address);

std::string ExplainRefusal(const Arena& arena, size_t size);

}  // namespace shoehorn
