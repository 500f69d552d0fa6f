#pragma once

// Exports a function that only our own Python code looks up. The public ones are in `shoehorn.h`.
#define EXPORT extern "C" __attribute__((visibility("default")))
