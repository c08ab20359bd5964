// GEMV on quantized weights, which are read once, where they lie, and unpacked in registers.
//
// A *step* takes a piece of a row of weights, and sums it in lanes. All that goes into one lane lies within one group.
// The activations are staged beforehand in the order in which a step unpacks its weights, in some `parts`.
#pragma once

#include <type_traits>
#include <utility>

#include "gemv.h"
#include "microkernels/integer_dot.h"
#include "output.h"
#include "quantized.h"
#include "streaming.h"

// So many rows of weights are read side by side, far apart, since the hardware prefetches each such stream on its own.
// An operation is done for all of them before the next, or the scheduler would fill up with instructions that wait.
constexpr int kStreams = 4;
#define EACH_STREAM UNROLLED for (int s = 0; s < kStreams; ++s)

INLINE bool suits_quantized_gemv(const GemvOperands& operands) {
  const Operand &activations = operands.activations, &weights = operands.weights;
  return operands.rows > 0 && operands.rows <= kMaxGemvRows && is_plain(activations) && is_plain(weights) &&
         is_integer(weights.type) && activations.type != kInt4;
}

// For weights that a step loads as one vector, and unpacks in registers.
template <int Bits>
struct PackedWeights {
  static constexpr int bits = Bits, per_lane = 32 / Bits;
  using Loaded = IntVector;
  INLINE Loaded load(const u8* from) { return load_bytes<IntVector>(from, sizeof(IntVector)); }
};

// Weights of so many bits times activations of int8, by an instruction of integer_dot.h.
template <class Dot, int Bits>
struct IntegerWeights : PackedWeights<Bits> {
  static constexpr int parts = 32 / Bits / Dot::kr;
  static constexpr bool is_integer = true;

  INLINE IntVector part(IntVector weights, int at) {
    if constexpr (Bits == 4) return (at ? weights >> 4 : weights) & 0x0f0f0f0f;
    if constexpr (Dot::kr == 4) return Dot::is_unsigned ? weights ^ int(0x80808080) : weights;
    return (IntVector)((at ? (ShortVector)weights : (ShortVector)weights << 8) >> 8);
  }

  struct Step {
    IntVector parts[IntegerWeights::parts];
    IntVector correction;
    Vector scales;
  };

  // `count` elements are left in the row.
  static void stage(const Operand& activations, i64 position, i64 count, Step& step) {
    const u8* from = element_at(activations.data, kInt8, position);
    if constexpr (Bits == 4) {
      const auto pairs = load_bytes<V<short, 4 * kLanes>>(from, count);
      step.parts[0] = (IntVector)cast<i8>(pairs);
      step.parts[1] = (IntVector)cast<i8>(pairs >> 8);
    } else {
      const IntVector bytes = load_bytes<IntVector>(from, count);
      for (int at = 0; at < parts; ++at) step.parts[at] = Dot::kr == 4 ? bytes : part(bytes, at);
    }
    const IntVector zeros = splat<int, kLanes>(Bits == 4 ? 0x88888888 : 0);
    IntVector total{};
    for (int at = 0; at < parts; ++at) total = Dot::multiply_add(total, part(zeros, at), step.parts[at]);
    step.correction = -Dot::finish(total, IntVector{});
  }

  using Sums = IntVector;
  INLINE void multiply(const IntVector (&weights)[kStreams], const Step& step, const Vector*, Sums (&sums)[kStreams]) {
    EACH_STREAM sums[s] = Dot::start(step.correction);
    UNROLLED for (int at = 0; at < parts; ++at) {
      IntVector unpacked[kStreams];
      EACH_STREAM unpacked[s] = pinned(part(weights[s], at));
      EACH_STREAM sums[s] = Dot::multiply_add(sums[s], unpacked[s], step.parts[at]);
    }
    EACH_STREAM sums[s] = pinned(Dot::finish(sums[s], step.correction));
  }
};

// Weights of int4, widened to float32 by shifts.
struct Nibbles : PackedWeights<4> {
  static int element(int part, int lane) { return lane * per_lane + part; }
  INLINE IntVector part(IntVector weights, int at) { return signed_element<4>(weights ^ int(0x88888888), at); }
};

// Weights of int8, widened as they are loaded. That leaves them in order, so a step takes no more than one group.
struct SignedBytes {
  static constexpr int bits = 8, per_lane = kMinGroup / kLanes;
  using Loaded = const u8*;
  INLINE Loaded load(const u8* from) {
    asm("" : "+r"(from));  // or each part's address gets a register of its own, and they spill
    return from;
  }
  static int element(int part, int lane) { return part * kLanes + lane; }

  INLINE IntVector part(const u8* weights, int at) {
    const auto& bytes = *reinterpret_cast<const u8(*)[kLanes]>(weights + at * kLanes);
    IntVector wide;
    if constexpr (in_register<IntVector>)
      asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(bytes));  // from a register, it takes twice the operations
    else
      wide = widen(load_bytes<V<i8, kLanes>>(bytes, kLanes));
    return wide;
  }
};

// `Nibbles` or `SignedBytes` times activations of floats.
template <class Format>
struct WidenedWeights : Format {
  static constexpr int parts = Format::per_lane;
  static constexpr bool is_integer = false;

  struct Step {
    Vector parts[WidenedWeights::parts];
  };

  static void stage(const Operand& activations, i64 position, i64 count, Step& step) {
    float in_order[parts * kLanes] = {};
    typed(activations.data, activations.type,
          [&](auto* data) { copy_row(data + position, min(count, parts * kLanes), in_order); });
    for (int at = 0; at < parts; ++at)
      step.parts[at] = gather<kLanes>(in_order, kLanes, [at](int lane) { return Format::element(at, lane); });
  }

  using Sums = Vector;
  INLINE void multiply(const typename Format::Loaded (&weights)[kStreams], const Step& step, const Vector* zero_points,
                       Sums (&sums)[kStreams]) {
    UNROLLED for (int at = 0; at < parts; ++at) EACH_STREAM {
      const Vector part = cast<float>(Format::part(weights[s], at)) - zero_points[s];
      sums[s] = at ? accumulate(sums[s], part, step.parts[at]) : part * step.parts[at];
    }
  }
};

// Where the lanes of a step find their scales or zero points, among those of a row.
struct GroupsOfStep {
  IntVector picks;  // for each byte of a float32, one of the 16 bytes from `offset` on, or -1 for a zero
  i64 offset;

  // For numbers of float32 or bfloat16, which have so many bytes.
  template <int PerLane>
  static GroupsOfStep at(i64 element, i64 k, i64 group_bits, int bytes) {
    const IntVector elements = at_most(ramp<int, kLanes>() * PerLane + int(element), splat<int, kLanes>(k - 1));
    const IntVector groups = elements >> int(min(group_bits, 31));
    const int first = groups[0] & ~3;
    const IntVector apart = groups - first;
    return {bytes == 4 ? apart * 0x04040404 + 0x03020100 : apart * 0x02020000 + 0x0100ffff, first * bytes};
  }

  Vector of(const u8* numbers) const {
    const auto& near = *reinterpret_cast<const u8(*)[16]>(numbers + offset);
    Vector lanes;
#if defined(__aarch64__)
    asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(lanes) : "w"(load_bits<IntVector>(near, kLanes)), "w"(picks));
    return lanes;
#endif
    if constexpr (!in_register<Vector>) {
      V<u8, 4 * kLanes> bytes = (V<u8, 4 * kLanes>)picks;
      EACH_LANE(4 * kLanes) bytes[lane] = bytes[lane] < 16 ? near[bytes[lane]] : 0;
      lanes = (Vector)bytes;
    } else if constexpr (kLanes == 16) {
      asm("vbroadcasti32x4 %1, %0; vpshufb %2, %0, %0" : "=&v"(lanes) : "m"(near), "v"(picks));
    } else {
      asm("vbroadcasti128 %1, %0; vpshufb %2, %0, %0" : "=&x"(lanes) : "m"(near), "x"(picks));
    }
    return lanes;
  }
};
static_assert(kLanes * 8 <= 4 * kMinGroup, "a step of int4 has at most four groups");

// The scales or the zero points of an operand, one row at a time, as `GroupsOfStep` reads them.
class GroupReader {
 public:
  using Room = float[kMaxQuantizedK / kMinGroup + 3 * kLine];

  GroupReader(const PerGroup& numbers, i64 batch, i64 rows, i64 groups, ElementType type);

  // In place, unless they need widening or the tensor ends within 16 bytes of them.
  const u8* row(i64 at, Room& room) const { return at < in_place_ ? start_ + at * stride_ : copy(at, room); }

 private:
  const u8* copy(i64 at, Room& room) const;

  const PerGroup& numbers_;
  const ElementType type_;  // float32 or bfloat16
  const u8* start_;
  const i64 stride_, groups_;
  i64 in_place_ = 0;  // rows
};

// Whether the zero points of some rows are absent or all zeros, as a symmetric scheme may still store them.
bool are_zeros(const PerGroup& zero_points, i64 batch, Range rows, i64 groups);

// One thread's part of a GEMV. `Weights` is `IntegerWeights` or `WidenedWeights`.
template <class Weights>
class QuantizedGemv {
  using Step = typename Weights::Step;
  static constexpr i64 kPerLane = Weights::per_lane, kPerStep = kPerLane * kLanes;
  static constexpr i64 kStepBytes = kPerStep * Weights::bits / 8;
  static constexpr bool kHasOneGroup = !Weights::is_integer && kPerStep <= kMinGroup;  // in a step
  static constexpr i64 kMaxSteps = kMaxQuantizedK / kPerStep;
  static constexpr i64 kAccStride = GemvOperands::kAccStride;
  static constexpr i64 kPrefetchDistance = 512;  // bytes

  struct Workspace {
    float acc[kMaxGemvRows][kAccStride];
    GroupReader::Room scales[kStreams], zero_points[kStreams];
    GroupsOfStep groups[kMaxSteps];
    Step steps[kMaxGemvRows * kMaxSteps];
    u8 last_rows[kStreams][kMaxSteps * kStepBytes];
  };
  static_assert(sizeof(Workspace) + 64 <= kWorkspaceFloats * sizeof(float));

  // What changes from step to step, beside the integers. Each takes in those before it.
  enum Varying { kNothing, kActivations, kScales, kZeroPoints };

 public:
  QuantizedGemv(QuantizedGemm& job, i64 thread)
      : job_(job),
        operands_(job),
        of_activations_(job.transposed ? job.b_quantization : job.a_quantization),
        of_weights_(job.transposed ? job.a_quantization : job.b_quantization),
        work_(*reinterpret_cast<Workspace*>(round_up(i64(workspace_of(job, thread)), 64))),
        steps_(ceildiv(job.k, kPerStep)),
        groups_(group_count(of_weights_)) {}

  void run(i64 thread, i64 count) {
    const i64 n = operands_.columns, unit = round_up(kLine, job_.output.unit);
    const i64 blocks = operands_.blocks(job_, unit, count);
    Writer writer(job_.output);
    each_task(job_, blocks * job_.batches, thread, count, [&](i64 task) {
      const Range columns = piece(n, task % blocks, blocks, unit);
      if (columns.count == 0) return;
      if (batch_ != task / blocks) stage(task / blocks);
      multiply(columns);
      writer.write({work_.acc[0], kAccStride}, batch_, 0, 0, operands_.rows, columns.first, columns.count);
    });
  }

 private:
  i64 group_count(const Quantization& quantization) const { return ((job_.k - 1) >> quantization.group_bits) + 1; }

  void stage(i64 batch) {
    batch_ = batch;
    const Operand& activations = operands_.activations;
    const Quantization& own = of_activations_;
    const i64 rows = operands_.rows, k = job_.k;
    const GroupReader reader(own.scales, batch, rows, group_count(own), kFloat32);
    for (i64 row = 0; row < rows; ++row) {
      const i64 start = batch * activations.batch_stride + row * activations.image_stride;
      const u8* scales = Weights::is_integer ? reader.row(row, work_.scales[0]) : nullptr;
      for (i64 at = 0; at < steps_; ++at) {
        Step& step = work_.steps[row * steps_ + at];
        Weights::stage(activations, start + at * kPerStep, k - at * kPerStep, step);
        if constexpr (Weights::is_integer)
          step.scales = finite_or_nan(GroupsOfStep::at<kPerLane>(at * kPerStep, k, own.group_bits, 4).of(scales));
      }
    }
  }

  // Prepares the steps to read the weights' scales and zero points in this type.
  void read_numbers_as(ElementType type) {
    if (std::exchange(numbers_type_, type) == type) return;
    for (i64 at = 0; at < steps_; ++at)
      work_.groups[at] =
          GroupsOfStep::at<kPerLane>(at * kPerStep, job_.k, of_weights_.group_bits, kElementBits[type] / 8);
  }

  // Weights of int4 nearly always have groups, so they get no code for going without.
  void multiply(Range columns) {
    const bool is_shifted = !are_zeros(of_weights_.zero_points, batch_, columns, groups_);
    const bool stays_narrow = of_weights_.scales.type == kBfloat16 && !kHasOneGroup && !is_shifted && groups_ > 1;
    read_numbers_as(stays_narrow ? kBfloat16 : kFloat32);
    if constexpr (!Weights::is_integer)
      if (is_shifted) return multiply<kZeroPoints>(columns);
    if constexpr (Weights::bits == 8 && Weights::is_integer)
      if (groups_ == 1 && group_count(of_activations_) == 1) return multiply<kNothing>(columns);
    if constexpr (Weights::bits == 8)
      if (groups_ == 1) return multiply<kActivations>(columns);
    multiply<kScales>(columns);
  }

  // Some rows of weights, with their scales and zero points.
  struct Streams {
    const u8 *weights[kStreams], *scales[kStreams], *zero_points[kStreams];
  };

  template <Varying What>
  void multiply(Range columns) {
    const Operand& weights = operands_.weights;
    const i64 n = operands_.columns, stride = weights.image_stride * Weights::bits / 8;
    const u8* data = element_at(weights.data, weights.type, batch_ * weights.batch_stride);
    const GroupReader scales(of_weights_.scales, batch_, n, groups_, numbers_type_);
    const GroupReader zero_points(of_weights_.zero_points, batch_, n, groups_, numbers_type_);
    // A last step runs into the next row, and multiplies that by zeros. Where the tensor ends, it gets a copy.
    const i64 in_place = job_.k % kPerStep == 0 ? n : stride ? n - ceildiv(kStepBytes, stride) : 0;
    const i64 apart = ceildiv(columns.count, kStreams);
    for (i64 done = 0; done < apart; ++done) {
      Streams streams;
      EACH_STREAM {
        const i64 column = min(columns.first + done + s * apart, n - 1);
        streams.weights[s] = data + column * stride;
        if (column >= in_place) streams.weights[s] = copy_row(streams.weights[s], work_.last_rows[s]);
        streams.scales[s] = scales.row(column, work_.scales[s]);
        if (What == kZeroPoints) streams.zero_points[s] = zero_points.row(column, work_.zero_points[s]);
      }
      i64 row = 0;
      for (; row + 2 <= operands_.rows; row += 2) dot_rows<2, What>(row, streams, done, apart);
      if (row < operands_.rows) dot_rows<1, What>(row, streams, done, apart);
    }
  }

  __attribute__((noinline)) const u8* copy_row(const u8* weights, u8* to) const {
    return static_cast<u8*>(__builtin_memcpy(to, weights, job_.k * Weights::bits / 8));
  }

  // Some rows of activations, from `first_row` on, times the streams' rows. Their sums go `apart` columns apart.
  template <int Rows, Varying What>
  inline __attribute__((always_inline)) void dot_rows(i64 first_row, const Streams& streams, i64 column, i64 apart) {
    using Total = std::conditional_t<What == kNothing, IntVector, Vector>;
    Workspace& work = work_;
    const i64 steps = steps_, group_bits = of_weights_.group_bits;
    const Step* activations = work.steps + first_row * steps;
    Total totals[Rows][kStreams];
    UNROLLED for (int row = 0; row < Rows; ++row) EACH_STREAM totals[row][s] = Total{};
    if (What >= kScales) EACH_STREAM __builtin_prefetch(streams.scales[s] + kPrefetchDistance / 4);
    for (i64 at = 0; at < steps; ++at) {
      auto of_step = [&](const u8* numbers) __attribute__((always_inline)) {
        if constexpr (kHasOneGroup)
          return broadcast(reinterpret_cast<const float*>(numbers)[at * kPerStep >> group_bits]);
        return work.groups[at].of(numbers);
      };
      EACH_STREAM __builtin_prefetch(streams.weights[s] + at * kStepBytes + kPrefetchDistance);
      typename Weights::Loaded weights[kStreams];
      Vector zero_points[kStreams];
      EACH_STREAM weights[s] = Weights::load(streams.weights[s] + at * kStepBytes);
      EACH_STREAM zero_points[s] = What == kZeroPoints ? of_step(streams.zero_points[s]) : Vector{};
      UNROLLED for (int row = 0; row < Rows; ++row) {
        const Step& step = activations[row * steps + at];
        typename Weights::Sums sums[kStreams];
        Weights::multiply(weights, step, zero_points, sums);
        Vector scales[kStreams];
        if constexpr (What >= kScales) EACH_STREAM scales[s] = of_step(streams.scales[s]);
        EACH_STREAM {
          Total& total = totals[row][s];
          if constexpr (Weights::is_integer && What >= kActivations)
            total = accumulate(total, cast<float>(sums[s]), What == kScales ? step.scales * scales[s] : step.scales);
          else if constexpr (What >= kScales)
            total = accumulate(total, sums[s], scales[s]);
          else
            total += sums[s];
        }
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const auto sums = sums_of_four(totals[row]);
      V<float, kStreams> results = cast<float>(sums);
      if constexpr (What == kNothing) results *= activations[row * steps].scales[0];
      if constexpr (What < kScales)
        results *= by_lane<float, kStreams>(kStreams, [&](int s) { return *(const float*)streams.scales[s]; });
      if (What == kNothing && job_.is_exact) results = (V<float, kStreams>)sums;
      EACH_STREAM work.acc[first_row + row][column + s * apart] = results[s];
    }
  }

  // The sum of the lanes of each vector.
  template <class X>
  INLINE V<Lane<X>, 4> sums_of_four(const X (&vectors)[4]) {
    using Four = V<Lane<X>, 4>;
    auto pairs = [](Four a, Four b) { return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]}; };
    return pairs(pairs(folded<4>(vectors[0]), folded<4>(vectors[1])),
                 pairs(folded<4>(vectors[2]), folded<4>(vectors[3])));
  }

  QuantizedGemm& job_;
  const GemvOperands operands_;
  const Quantization &of_activations_, &of_weights_;
  Workspace& work_;
  const i64 steps_, groups_;
  ElementType numbers_type_ = kInt8;  // in which steps read the weights' scales and zero points: none yet
  i64 batch_ = -1;                    // whose activations are staged
};

template <class Weights>
void quantized_gemv(QuantizedGemm& job, i64 thread, i64 count) {
  QuantizedGemv<Weights>(job, thread).run(thread, count);
}
