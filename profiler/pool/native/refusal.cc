#include "refusal.h"

#include <cstdio>

namespace shoehorn {

// As `format_size` in `_sizes.py`.
std::string FormatSize(size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  double value = bytes / 1024.0;
  const char* prefix = "KMGTPE";
  for (; value >= 1024; ++prefix) value /= 1024;
  char text[32];
  snprintf(text, sizeof text, "%.*f %ciB", value < 10 ? 2 : 1, value, *prefix);
  return text;
}

std::string FormatAddress(size_t address) {
  char text[32];
  snprintf(text, sizeof text, "0x%zx", address);
  return text;
}

std::string ExplainRefusal(const Arena& arena, size_t size) {
  Stats stats = arena.GetStats();
  size_t most = std::min(stats.limit, arena.Obtainable());
  size_t hole = std::min(stats.largest_free, most - std::min(most, stats.held));
  bool at_limit = size > stats.largest_free && most == stats.limit && most < arena.available();

  std::string bound = at_limit ? "the limit of " + FormatSize(most)
                               : "the " + FormatSize(most) + " that the system can give";
  if (const char* ulimit = at_limit ? nullptr : arena.Ulimit()) {
    bound += std::string(" under `") + ulimit + "`";
  }
  std::string text = "There is no room for " + FormatSize(size) + " (" + std::to_string(size) +
                     " bytes) in " + arena.name() + ". Of " + bound + ", " +
                     FormatSize(stats.live) + " is live and " +
                     FormatSize(most - std::min(most, stats.live)) +
                     " is free. The largest hole takes " + FormatSize(hole) + ".\n";
  std::string largest;
  for (const Block& block : arena.LargestBlocks(5)) {
    largest += (largest.empty() ? "" : ", ") + FormatSize(block.size) + " at " +
               FormatAddress(block.address);
  }
  if (stats.blocks) {
    text += "The largest live blocks, of " + std::to_string(stats.blocks) + ": " + largest + ".\n";
  }
  return text + (at_limit ? "Free some blocks, ask for less, or raise the limit."
                          : "Free some blocks, ask for less, or make room outside the pool.");
}

}  // namespace shoehorn
