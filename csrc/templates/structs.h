// The structs and limits that the templates share with Python.
//
// Generated from pycompile/inductor/cpp/templates/structs.py: edit that, and run `python tests/structs_header.py`.
// clang-format off
#pragma once

using i64 = long long;

constexpr i64 kWorkspaceFloats = 2097152;  // of scratch memory for each thread
constexpr i64 kQueues = 8;  // of tasks
constexpr i64 kMaxCallbackArguments = 128;
constexpr i64 kMaxColumns = 640;  // of an operand, that are read at once
constexpr i64 kFloat32Row = 0;  // of the table of micro-kernels
constexpr i64 kMaxGemvRows = 4;
constexpr i64 kMaxStreamedRows = 12;  // of a GEMM that runs as a GEMV. Beyond them, its packing pays.
constexpr i64 kMaxGemvK = 262144;
constexpr i64 kMinGroup = 32;  // quantized elements that share a scale
constexpr i64 kMaxQuantizedK = 65536;  // so that no sum of products of int8 overflows
constexpr i64 kMaxDepthwiseTaps = 1024;
constexpr i64 kMaxDirectK = 131072;  // channels times taps
constexpr i64 kMaxWinogradInputs = 512;  // channels
constexpr i64 kMaxWinogradOutputs = 128;  // channels in a task
constexpr i64 kWinogradWeights = 16384;  // in a plane of a task, if there is a choice
constexpr i64 kMaxHeadWidth = 512;
constexpr i64 kMaxDecodingQueries = 8;  // beyond them, `decoding_attention` calls `attention`
constexpr i64 kMaxDecodingRows = 16;  // queries in a task, of all its heads
constexpr i64 kMaxDecodingParts = 32;  // tasks, if keys are split
constexpr i64 kDecodingPadding = 48;  // floats, that the state of a query takes beyond the width of a head
constexpr i64 kFlexBlock = 32;  // queries and keys to a side of a block of the block mask

// The type of an operand's elements or of an accumulator.
enum ElementType : i64 {
  kFloat32 = 0,
  kBfloat16 = 1,
  kFloat16 = 2,
  kInt8 = 3,
  kInt32 = 4,
  kComputed = 5,  // float32 that a prologue computes
  kInt4 = 6,  // two to a byte, the first in the low half, each stored plus 8
  kRounded = 7,  // float32 in memory, which is rounded to bfloat16 as it is read
};

// The tile and the types of a micro-kernel, which multiplies mr rows of A by a packed panel of nr columns of B.
struct MicrokernelDescriptor {
  const char* name;  // for people to read
  i64 mr;
  i64 nr;
  i64 kr;  // elements along k that share a 32-bit word, which one instruction multiplies and sums
  ElementType a_type;
  ElementType b_type;
  ElementType accumulator_type;
  const char* cpu_feature;  // one that it needs beyond its instruction set's, or ""
};

// What the arguments of every template begin with.
struct Job {
  i64 taken[kQueues];  // tasks taken from each queue
  float* workspaces;
};

// A generated kernel that a template calls on one tile at a time.
//
// Its arguments follow it in memory: the address of the fault flag, room for a `TilePlace`, and then its own.
struct Callback {
  void (*kernel)(const i64* arguments, i64 thread, i64 count);
  i64 argument_count;
};

// What a template tells a callback about a tile. Columns are counted in units.
struct TilePlace {
  float* tile;
  i64 stride;
  i64 first_row;
  i64 row_step;
  i64 rows;
  i64 first_unit;
  i64 units;
};

// One axis of an image under a convolution's window.
//
// Tap t of pixel p lies at p * step + t * dilation + origin. Outside `size` it reads zero.
struct Axis {
  i64 pixels;
  i64 taps;
  i64 step;
  i64 dilation;
  i64 origin;
  i64 size;
  i64 stride;  // in memory
};

// An operand of a GEMM, as the matrix that im2col would make of it.
//
// It has a row for each pixel, and a column for each (segment of channels, y tap, x tap, channel within the segment).
// A plain matrix has one pixel to an image, and one tap. Strides count elements.
struct Operand {
  void* data;
  ElementType type;
  i64 k_in_rows;  // whether the product sums over its rows, and not its columns
  i64 batch_stride;
  i64 image_stride;
  i64 channel_stride;
  i64 segment;
  Axis y;
  Axis x;
};

// Memory that an epilogue goes through in the order of the accumulators, so that a template can prefetch it.
struct Stream {
  void* data;  // null if there is none
  i64 row_bytes;
  i64 element_bytes;
};

// Where accumulators go: into a matrix, through an epilogue, or both.
//
// Pixel (image, y, x) is row `first_row + image * image_rows + y * y_rows + x * x_rows` of the matrix. This stands
// last among a template's arguments, because the epilogue's own follow it, and then the prologue's `Callback`.
struct Output {
  i64 first_row;
  i64 height;
  i64 width;
  i64 image_rows;
  i64 y_rows;
  i64 x_rows;
  i64 batch_rows;
  i64 batch_columns;
  i64 split_rows;  // between the results of split-k
  i64 columns;
  float* matrix;  // null if only the epilogue needs the accumulators
  i64 unit;  // tiles begin and end at multiples of so many columns
  Stream stored;  // by the epilogue, or else the matrix
  Stream loaded;  // such as a residual
  Callback epilogue;
};

// A [m x k] times B [k x n], for each of `batches`.
struct Product : Job {
  i64 m;
  i64 n;
  i64 k;
  i64 batches;
  i64 split_k;  // k is cut into so many parts, each with a result of its own
  i64 transposed;  // whether the output is the transpose of this product
  i64 microkernel;  // its row in the table
  i64 prepacked;  // whether B already lies in panels: [n / nr][k / kr][nr][kr]
  Operand a;
  Operand b;
};

// The arguments of `gemm`, `gemv` and `winograd`.
struct Gemm : Product {
  Output output;
};

// A number for each group of an operand's elements. Those of one row, or of one pixel, are contiguous.
struct PerGroup {
  void* data;
  ElementType type;
  i64 batch_stride;
  i64 image_stride;
  i64 y_stride;
  i64 x_stride;
};

// What an operand's integers mean: (integer - zero point) * scale. Either of the two may be null.
struct Quantization {
  i64 group_bits;  // a group has 2 ** group_bits neighbours along k, or what is left of a row
  PerGroup scales;
  PerGroup zero_points;
};

// The arguments of `quantized_gemm`. An operand of integers has a contiguous k, and all channels in one segment.
struct QuantizedGemm : Product {
  Quantization a_quantization;
  Quantization b_quantization;
  i64 is_exact;  // whether the result is int32, for integers with no scales
  Output output;
};

// The arguments of `depthwise` and `depthwise_weight_gradient`.
struct Depthwise : Job {
  i64 rows;
  i64 channels;
  i64 split_k;
  Operand image;
  Operand other;  // the weights with channels last, or else the result's gradient as a plain matrix
  Output output;
};

// An operand of `double_gemm`, with a row for each of m or n. Strides count elements.
struct StridedMatrix {
  void* data;
  i64 batch_stride;
  i64 stride;
  i64 step;  // along k
};

// The arguments of `double_gemm`. Its results follow each other in the output, by split and then by batch.
struct DoubleGemm : Job {
  i64 m;
  i64 n;
  i64 k;
  i64 batches;
  i64 split_k;
  StridedMatrix a;
  StridedMatrix b;
  Output output;
};

// One axis of a direct convolution.
//
// Tap t of pixel p reads position p * step + t * dilation of the image. Those that are `step` apart lie `stride`
// apart in memory, and make up a phase. Along x that stride is 1.
struct DirectAxis {
  i64 pixels;
  i64 taps;
  i64 step;
  i64 dilation;
  i64 stride;
  i64 phase_stride;
  i64 result_stride;
};

// The arguments of `direct_convolution`, and of `direct_weight_gradient`, which writes the weights.
struct DirectConvolution : Job {
  i64 is_double;  // or else all is float32
  i64 images;
  i64 groups;
  i64 inputs;  // channels of a group
  i64 outputs;
  i64 split_k;  // a gradient is summed in so many parts, each with a result of its own
  void* image;  // it is padded
  i64 image_stride;
  i64 channel_stride;
  void* weights;  // contiguous
  void* result;  // or its gradient
  i64 result_image_stride;
  i64 result_channel_stride;
  DirectAxis z;
  DirectAxis y;
  DirectAxis x;
};

// A tensor of attention: [batch, head, position, feature], with contiguous features. Null if it is absent.
struct Heads {
  void* data;
  ElementType type;
  i64 batch_stride;
  i64 head_stride;
  i64 stride;
};

// The arguments of `attention` and `attention_backward`.
struct Attention : Job {
  i64 batches;
  i64 heads;
  i64 key_heads;
  i64 queries;
  i64 keys;
  i64 width;
  i64 microkernel;  // its row in the table: this one, or that of the bfloat16 dot product
  i64 causal;
  double scale;
  Heads query;
  Heads key;
  Heads value;
  Heads mask;  // its features are the keys
  Heads result;
  Heads log_sums;
  Heads result_gradient;
  Heads query_gradient;
  Heads key_gradient;
  Heads value_gradient;
};

// The arguments of `decoding_attention`.
struct DecodingAttention : Attention {
  float* parts;  // the states of the queries, for each task with a part of the keys
  i64 finished;  // tasks
};

// The arguments of `flex_attention`.
struct FlexAttention : Attention {
  Heads visible;  // the block mask: a byte for each block, which says whether any of its scores is unmasked
  Callback to_scores;  // turns products into scores, masked ones too
};

constexpr i64 kElementBits[] = {32, 16, 16, 8, 32, 32, 4, 32};  // by ElementType
