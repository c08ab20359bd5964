// Stages quantized operands for the GEMM driver, and holds the template that multiplies them.
#include "quantized.h"

#include "gemm.h"
#include "microkernels/table.h"
#include "quantized_gemv.h"

namespace {

using Bytes = V<u8, 16>;
using Shorts = V<short, 16>;
constexpr u8 kZeroNibbles = 0x88;

template <bool IsSigned>
INLINE Shorts to_shorts(Bytes x) {
  Shorts wide;
  if constexpr (!in_register<Shorts>)
    wide = IsSigned ? cast<short>((V<i8, 16>)x) : cast<short>(x);
  else if constexpr (IsSigned)
    asm("vpmovsxbw %1, %0" : "=v"(wide) : "vm"(x));
  else
    asm("vpmovzxbw %1, %0" : "=v"(wide) : "vm"(x));
  return wide;
}

// 32 elements of int4 as bytes, each plus 8.
INLINE Shorts unpack_nibbles(Bytes x) {
  const Shorts wide = to_shorts<false>(x);
  return (wide | wide << 4) & 0x0f0f;
}

// Each format turns 16 bytes of an operand into words.
struct BytesAsShorts {
  static constexpr int bits = 8;
  static constexpr u8 zero = 0;
  INLINE Shorts words(Bytes x, u8) { return to_shorts<true>(x); }
};

struct BytesAsBytes {
  static constexpr int bits = 8;
  static constexpr u8 zero = 0;
  INLINE Bytes words(Bytes x, u8 offset) { return x + offset; }
};

struct NibblesAsBytes {  // whose offset is the one that they are stored with
  static constexpr int bits = 4;
  static constexpr u8 zero = kZeroNibbles;
  INLINE Shorts words(Bytes x, u8) { return unpack_nibbles(x); }
};

// Some groups of one row at one tap. `bytes` is what is left of that tap's channels.
template <class Format, class Scale>
INLINE float* stage_groups(const Staging& staging, const u8* from, i64 bytes, i64 groups, Scale scale, float* to) {
  const i64 group_bytes = staging.group * Format::bits / 8;
  const u8 offset = staging.offset;
  for (i64 group = 0, at = 0; group < groups; ++group) {
    to[kScaleWord] = finite_or_nan(scale(group));
    to[kCorrectionWord] = 0;
    to += kHeaderWords;
    for (const i64 end = at + group_bytes; at < end; at += sizeof(Bytes)) {
      const auto words = Format::words(load_bytes<Bytes>(from + at, max(bytes - at, 0), Format::zero), offset);
      __builtin_memcpy(to, &words, sizeof words);
      to += sizeof words / sizeof(float);
    }
  }
  return to;
}

template <class Format, class T>
void stage_words(const Staging& staging, const Operand& operand, const T* scales, i64 batch, Range rows, Range columns,
                 float* stage, i64 stride) {
  const Axis y = operand.y, x = operand.x;
  const PerGroup layout = staging.quantization.scales;
  const i64 group_bits = staging.quantization.group_bits, group = staging.group;
  const i64 group_words = kHeaderWords + group / staging.kr, per_tap = ceildiv(operand.segment, group);
  const i64 first = columns.first / group_words;
  const Pixel first_pixel(rows.first, y.pixels, x.pixels);
  Pixel tap(first / per_tap, y.taps, x.taps);
  for (i64 left = columns.count / group_words, skipped = first % per_tap; left > 0; tap.advance(), skipped = 0) {
    const i64 groups = min(per_tap - skipped, left), channel = skipped * group;
    const i64 bytes = (operand.segment - channel) * Format::bits / 8;
    Pixel pixel = first_pixel;
    for (i64 row = 0; row < rows.count; ++row, pixel.advance()) {
      const i64 down = pixel.y * y.step + tap.y * y.dilation + y.origin;
      const i64 across = pixel.x * x.step + tap.x * x.dilation + x.origin;
      float* to = stage + row * stride;
      if (!holds(y, down) || !holds(x, across)) {
        fill_row(to, groups * group_words, 0);
        continue;
      }
      const i64 place = batch * operand.batch_stride + pixel.image * operand.image_stride + down * y.stride +
                        across * x.stride + channel;
      const T* own = scales + batch * layout.batch_stride + pixel.image * layout.image_stride + down * layout.y_stride +
                     across * layout.x_stride;
      auto scale = [&](i64 at) { return scales ? load<4>(own + ((channel + at * group) >> group_bits), 1)[0] : 1.f; };
      stage_groups<Format>(staging, static_cast<const u8*>(operand.data) + place * Format::bits / 8, bytes, groups,
                           scale, to);
    }
    stage += groups * group_words;
    left -= groups;
  }
}

// Rows of a plain matrix, as float32. `columns` begins at a multiple of 16.
void dequantize(const Quantization& quantization, const Operand& operand, i64 batch, Range rows, Range columns,
                float* stage, i64 stride) {
  const i64 end = columns.first + columns.count, bits = quantization.group_bits;
  for (i64 row = rows.first; row < rows.first + rows.count; ++row, stage += stride) {
    auto number = [&](const PerGroup& numbers, i64 group, float absent) {
      return broadcast(number_at(numbers, batch * numbers.batch_stride + row * numbers.image_stride + group, absent));
    };
    const u8* data = element_at(operand.data, operand.type, batch * operand.batch_stride + row * operand.image_stride);
    for (i64 at = columns.first; at < end;) {
      const Vector scale = number(quantization.scales, at >> bits, 1);
      const Vector zero_point = number(quantization.zero_points, at >> bits, 0);
      for (const i64 group_end = min(end, ((at >> bits) + 1) << bits); at < group_end; at += kLanes) {
        IntVector values;
        if (operand.type == kInt8) {
          values = widen(load_bytes<V<i8, kLanes>>(data + at, end - at));
        } else {
          const auto bytes = (V<u8, 32>)unpack_nibbles(load_bytes<Bytes>(data + at / 2, (operand.segment - at) / 2));
          values = widen(load_bytes<V<u8, kLanes>>((const u8*)&bytes, kLanes)) - 8;
        }
        put(stage + at - columns.first, (cast<float>(values) - zero_point) * scale);
      }
    }
  }
}

// The most elements that lie within one group of each operand, in parts of a row that are about equal.
i64 common_group(const QuantizedGemm& job, const Microkernel& microkernel) {
  const i64 channels = job.a.segment, bits = min(job.a_quantization.group_bits, job.b_quantization.group_bits);
  if (channels > 1ll << bits) return min(1ll << bits, microkernel.max_group);
  const i64 unit = 8 * sizeof(Bytes) / kElementBits[job.a.type];
  return round_up(ceildiv(channels, ceildiv(channels, microkernel.max_group)), unit);
}

}  // namespace

GroupReader::GroupReader(const PerGroup& numbers, i64 batch, i64 rows, i64 groups, ElementType type)
    : numbers_(numbers),
      type_(type),
      start_(element_at(numbers.data, numbers.type, batch * numbers.batch_stride)),
      stride_(numbers.image_stride * kElementBits[numbers.type] / 8),
      groups_(groups) {
  if (numbers.data && numbers.type == type && stride_) in_place_ = rows - ceildiv(16, stride_);
}

const u8* GroupReader::copy(i64 at, Room& room) const {
  if (!numbers_.data) {
    fill_row(room, groups_, 1);
  } else if (type_ == kBfloat16) {
    __builtin_memcpy(room, start_ + at * stride_, groups_ * sizeof(bfloat16));
  } else {
    typed_numbers(numbers_, [&](auto* data) {
      data = reinterpret_cast<decltype(data)>(start_ + at * stride_);
      each_vector(groups_,
                  [&](i64 group, auto used) { put(room + group, cast<float>(load<kLanes>(data + group, used))); });
    });
  }
  return reinterpret_cast<const u8*>(room);
}

void Staging::stage(const Operand& operand, i64 batch, Range rows, Range columns, float* to, i64 stride) const {
  if (kr == 1) return dequantize(quantization, operand, batch, rows, columns, to, stride);
  typed(quantization.scales.data, quantization.scales.type, [&](auto* scales) {
    if (operand.type == kInt4)
      stage_words<NibblesAsBytes>(*this, operand, scales, batch, rows, columns, to, stride);
    else if (kr == 2)
      stage_words<BytesAsShorts>(*this, operand, scales, batch, rows, columns, to, stride);
    else
      stage_words<BytesAsBytes>(*this, operand, scales, batch, rows, columns, to, stride);
  });
}

Prefetcher Staging::prefetcher(const Operand& operand, i64 batch, Range rows, Range columns, i64 calls) const {
  auto elements = [&](i64 words) { return kr == 1 ? words : words / (kHeaderWords + group / kr) * group; };
  auto bytes = [&](i64 count) { return count * kElementBits[operand.type] / 8; };
  const i64 first = batch * operand.batch_stride + rows.first * operand.image_stride + elements(columns.first);
  return {element_at(operand.data, operand.type, first), rows.count, bytes(elements(columns.count)),
          bytes(operand.image_stride), calls};
}

// The number of rows may be symbolic, so GEMV is chosen here.
TEMPLATE(quantized_gemm) {
  QuantizedGemm& job = *reinterpret_cast<QuantizedGemm*>(arguments);
  const Microkernel& microkernel = kMicrokernels[job.microkernel];
  const i64 kr = microkernel.descriptor.kr;
  if (const GemvOperands operands(job); operands.suit_gemv()) {
    if (kr > 1) return microkernel.gemv(job, thread, count);
    if (operands.weights.type == kInt4) return quantized_gemv<WidenedWeights<4>>(job, thread, count);
    return quantized_gemv<WidenedWeights<8>>(job, thread, count);
  }
  const i64 group = kr > 1 ? common_group(job, microkernel) : 0;
  const Staging a{job.a_quantization, kr, group, microkernel.a_offset}, b{job.b_quantization, kr, group, 0};
  StagedOperands staged{.a = is_integer(job.a.type) ? &a : nullptr, .b = is_integer(job.b.type) ? &b : nullptr};
  if (kr > 1) {
    staged.grouping = {.words = group / kr, .is_exact = bool(job.is_exact)};
    staged.k = tap_count(job.a) * ceildiv(job.a.segment, group) * (kHeaderWords + group / kr);
  }
  run_gemm(job, job.output, staged, thread, count);
}
