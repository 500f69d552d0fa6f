// The parts of XLA's foreign function interface that we use, so that building needs no jaxlib.
// The interface only ever adds fields. A test compares these layouts with jaxlib's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoehorn::ffi {

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

// With this extension, XLA asks a handler about itself, and doesn't run it.
struct MetadataRequest {
  static constexpr int kType = 1;
  Extension extension;
  Metadata* metadata;
};

struct Error;

struct NewError {
  static constexpr int kResourceExhausted = 8, kInternal = 13;
  Header header;
  const char* message;
  int code;
};

// XLA fills in the answer.
template <class Answer>
struct Question {
  Header header;
  void* context;
  Answer answer;
};

struct Api {
  Header header;
  Version version;
  void* internal;
  Error* (*new_error)(NewError*);
  void* before_stream[3];
  Error* (*stream)(Question<void*>*);
  void* before_run[11];
  Error* (*run)(Question<int64_t>*);
  Error* (*device)(Question<int32_t>*);
};

struct Buffer {
  Header header;
  int type;
  void* data;
};

struct Buffers {
  Header header;
  int64_t count;
  int* kinds;
  Buffer** buffers;
};

struct Scalar {
  int type;
  void* value;
};

// The attributes come in the order of their names.
struct Attributes {
  Header header;
  int64_t count;
  int* kinds;
  void* names;
  Scalar** values;
};

struct Call {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

}  // namespace shoehorn::ffi
