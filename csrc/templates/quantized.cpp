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

// Turns `count` bytes into words, of which only the first `available` may be read, and gives the end of the words.
template <class Format>
INLINE float* stage_bytes(const u8* from, i64 count, i64 available, u8 offset, float* to) {
  auto put_words = [&](Bytes bytes) {
    const auto words = Format::words(bytes, offset);
    __builtin_memcpy(to, &words, sizeof words);
    to += sizeof words / sizeof(float);
  };
  constexpr i64 step = sizeof(Bytes);
  i64 at = 0;
  for (const i64 whole = min(count, available); at + 2 * step <= whole; at += 2 * step) {
    put_words(load_bytes<Bytes>(from + at, step));
    put_words(load_bytes<Bytes>(from + at + step, step));
  }
  for (; at < count; at += step) put_words(load_bytes<Bytes>(from + at, max(available - at, 0), Format::zero));
  return to;
}

// The operand and the staging are copies, since the compiler must assume that a store changes what references show.
template <class Format, class T>
__attribute__((noinline)) void stage_words(const Staging staging, const Operand operand, const T* scales, i64 batch,
                                           Range rows, Range columns, float* stage, i64 stride) {
  const Axis &y = operand.y, &x = operand.x;
  const PerGroup layout = staging.quantization.scales;
  const i64 group_bits = staging.quantization.group_bits, group = staging.group, group_bytes = group * Format::bits / 8;
  const unsigned group_words = kHeaderWords + unsigned(group) / unsigned(staging.kr);
  const unsigned per_tap = unsigned(operand.segment + group - 1) / unsigned(group),
                 first = unsigned(columns.first) / group_words;
  const i64 count = unsigned(columns.count) / group_words, skipped = first % per_tap;
  const Pixel first_tap(first / per_tap, y.taps, x.taps);
  const u8* data = element_at(operand.data, operand.type, batch * operand.batch_stride);
  Pixel pixel(rows.first, y.pixels, x.pixels);
  for (i64 row = 0; row < rows.count; ++row, pixel.advance()) {
    const i64 top = pixel.y * y.step + y.origin, left = pixel.x * x.step + x.origin;
    const i64 image = pixel.image * operand.image_stride;
    const i64 image_scales = batch * layout.batch_stride + pixel.image * layout.image_stride;
    float* to = stage + row * stride;
    Pixel tap = first_tap;
    for (i64 done = 0, at = skipped; done < count; tap.advance(), at = 0) {
      const i64 end = min(per_tap, at + count - done), down = top + tap.y * y.dilation,
                across = left + tap.x * x.dilation;
      done += end - at;
      if (!holds(y, down) || !holds(x, across)) {
        fill_row(to, (end - at) * group_words, 0);
        to += (end - at) * group_words;
        continue;
      }
      const u8* from = data + ((image + down * y.stride + across * x.stride) * Format::bits >> 3);
      const i64 own_scales = image_scales + down * layout.y_stride + across * layout.x_stride;
      for (; at < end; ++at) {
        to[kScaleWord] = scales ? finite_or_nan(load<4>(scales + own_scales + (at * group >> group_bits), 1)[0]) : 1;
        to[kCorrectionWord] = 0;
        const i64 start = at * group_bytes, available = (operand.segment * Format::bits >> 3) - start;
        to = stage_bytes<Format>(from + start, group_bytes, available, staging.offset, to + kHeaderWords);
      }
    }
  }
}

// Rows of a plain matrix, as float32. `columns` begins at a multiple of 16. It takes copies, as `stage_words` does.
void dequantize(const Quantization quantization, const Operand operand, i64 batch, Range rows, Range columns,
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
      const i64 group_end = min(end, ((at >> bits) + 1) << bits);
      for (; operand.type == kInt8 && at + kMinGroup <= group_end; at += kMinGroup)
        UNROLLED for (int part = 0; part < SignedBytes::per_lane; ++part) {
          const Vector values = cast<float>(SignedBytes::part(data + at, part));
          put(stage + at + part * kLanes - columns.first, (values - zero_point) * scale);
        }
      for (; at < group_end; at += kLanes) {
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

bool are_zeros(const PerGroup& zero_points, i64 batch, Range rows, i64 groups) {
  if (!zero_points.data) return true;
  const i64 first = batch * zero_points.batch_stride + rows.first * zero_points.image_stride;
  const u8* from = element_at(zero_points.data, zero_points.type, first);
  const u8* end = element_at(from, zero_points.type, (rows.count - 1) * zero_points.image_stride + groups);
  IntVector bits{};
  for (; from < end; from += sizeof bits) bits |= load_bytes<IntVector>(from, end - from);
  return across_lanes(bits, [](auto a, auto b) { return a | b; })[0] == 0;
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
  if (const GemvOperands operands(job); suits_quantized_gemv(operands)) {
    if (kr > 1) return microkernel.gemv(job, thread, count);
    if (operands.weights.type == kInt4) return quantized_gemv<WidenedWeights<Nibbles>>(job, thread, count);
    return quantized_gemv<WidenedWeights<SignedBytes>>(job, thread, count);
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
