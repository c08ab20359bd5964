// What an exported library knows of its model. `pycompile.exporting.description` writes the one instance.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace pycompile::exported {

template <class T>
using List = std::initializer_list<T>;
using Function = void(int64_t* arguments, int64_t thread, int64_t count);

struct Input {
  const char* name;
  int32_t dtype;
  int32_t rank;
  int32_t element_bytes;
};

// A part of the file of weights. It starts and ends at a multiple of 64 bytes.
struct Chunk {
  int64_t offset;
  int64_t bytes;
  uint64_t checksum;
};

struct Image {
  const char* bytes;
  int64_t size;
};

struct Condition {
  enum Relation { kZero, kNonzero, kNonnegative } relation;
  const char* text;
};

// What goes into one of a plan's parameters or constants.
struct Binding {
  enum Kind { kNothing, kInput, kWeight, kNumber } kind;
  int32_t index;  // among the inputs, the chunks, or the results of the plan for sizes
  int32_t element_bytes;
};

// The model, compiled for the sizes that satisfy its conditions.
struct Variant {
  Image sizes;  // a plan from all the inputs' sizes to a number for each condition, and then those for `parameters`
  List<Condition> conditions;
  Image plan;
  List<Binding> parameters;
  List<Binding> constants;
  List<Function*> functions;
};

struct Target {
  List<const char*> features;  // of the processor
  List<Variant> variants;      // the most general first
};

struct Description {
  List<Input> inputs;
  List<int32_t> output_dtypes;
  int64_t file_bytes;
  List<Chunk> chunks;    // the file's header, and then its tensors
  List<Target> targets;  // the best first
};

extern const Description kDescription;

}  // namespace pycompile::exported
