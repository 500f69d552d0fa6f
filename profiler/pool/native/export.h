#pragma once

// For what only our own Python code looks up. The public interface is `shoehorn.h`.
#define EXPORT extern "C" __attribute__((visibility("default")))
