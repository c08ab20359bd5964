// GEMV on quantized weights, which are read once, where they lie, and unpacked in registers.
//
// A *step* takes one vector of a row of weights. Each lane of it holds neighbours along k, so it lies within one group.
// The activations are staged beforehand in the order in which a step unpacks its weights, in some `parts`.
#pragma once

#include <type_traits>

#include "microkernels/integer_dot.h"
#include "output.h"
#include "quantized.h"

// A product's operands by their roles. The result has a row for each row of the activations.
struct GemvOperands {
  explicit GemvOperands(const QuantizedGemm& job)
      : activations(job.transposed ? job.b : job.a),
        weights(job.transposed ? job.a : job.b),
        of_activations(job.transposed ? job.b_quantization : job.a_quantization),
        of_weights(job.transposed ? job.a_quantization : job.b_quantization),
        rows(job.transposed ? job.n : job.m),
        columns(job.transposed ? job.m : job.n) {}

  bool suit_gemv() const {
    return rows > 0 && rows <= kMaxGemvRows && is_plain(activations) && is_plain(weights) && is_integer(weights.type) &&
           activations.type != kInt4;
  }

  const Operand &activations, &weights;
  const Quantization &of_activations, &of_weights;
  const i64 rows, columns;
};

// Weights of so many bits times activations of int8, by an instruction of integer_dot.h.
template <class Dot, int Bits>
struct IntegerWeights {
  static constexpr int bits = Bits, parts = 32 / Bits / Dot::kr;
  static constexpr bool is_integer = true;

  INLINE IntVector part(IntVector weights, int at) {
    if constexpr (Bits == 4) return (at ? weights >> 4 : weights) & 0x0f0f0f0f;
    if constexpr (Dot::kr == 4) return weights ^ int(0x80808080);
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
    step.correction = IntVector{};
    step.correction = -sums(splat<int, kLanes>(Bits == 4 ? 0x88888888 : 0), step, Vector{});
  }

  INLINE IntVector sums(IntVector weights, const Step& step, Vector) {
    IntVector total = Dot::start(step.correction);
    UNROLLED for (int at = 0; at < parts; ++at) total = Dot::multiply_add(total, part(weights, at), step.parts[at]);
    return Dot::finish(total, step.correction);
  }
};

// Weights of so many bits, widened to float32, times activations of floats.
template <int Bits>
struct WidenedWeights {
  static constexpr int bits = Bits, parts = 32 / Bits;
  static constexpr bool is_integer = false;

  struct Step {
    Vector parts[WidenedWeights::parts];
  };

  static void stage(const Operand& activations, i64 position, i64 count, Step& step) {
    float in_order[parts * kLanes] = {};
    typed(activations.data, activations.type,
          [&](auto* data) { copy_row(data + position, min(count, parts * kLanes), in_order); });
    for (int at = 0; at < parts; ++at)
      step.parts[at] = gather<kLanes>(in_order + at, kLanes, [](int lane) { return lane * parts; });
  }

  INLINE Vector sums(IntVector weights, const Step& step, Vector zero_points) {
    if constexpr (Bits == 4) weights ^= int(0x88888888);
    auto part = [&](int at) { return cast<float>(signed_element<Bits>(weights, at)) - zero_points; };
    Vector total = part(0) * step.parts[0];
    UNROLLED for (int at = 1; at < parts; ++at) total = accumulate(total, part(at), step.parts[at]);
    return total;
  }
};

// Which of a row's scales or zero points the lanes of a step need: `picks` among the four from `first` on.
struct GroupsOfStep {
  IntVector picks;
  i64 first;

  template <int PerLane>
  static GroupsOfStep at(i64 element, i64 k, i64 group_bits) {
    const IntVector elements = at_most(ramp<int, kLanes>() * PerLane + int(element), splat<int, kLanes>(k - 1));
    const IntVector groups = elements >> int(min(group_bits, 31));
    return {groups & 3, groups[0] & ~3};
  }

  Vector of(const float* numbers) const {
    Vector lanes;
    const auto& four = *reinterpret_cast<const float (*)[4]>(numbers + first);
    if constexpr (!in_register<Vector>)
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = four[picks[lane]];
    else if constexpr (kLanes == 16)
      asm("vbroadcastf32x4 %1, %0; vpermilps %2, %0, %0" : "=&v"(lanes) : "m"(four), "v"(picks));
    else
      asm("vbroadcastf128 %1, %0; vpermilps %2, %0, %0" : "=&x"(lanes) : "m"(four), "x"(picks));
    return lanes;
  }
};
static_assert(kLanes * 8 <= 4 * kMinGroup, "a step of int4 has at most four groups");

constexpr int kStreams = 4;  // runs of rows of weights that are read side by side, which memory serves faster than one
constexpr i64 kGroupsStride = kMaxQuantizedK / kMinGroup + 3 * kLine;

// Widens to float32 the numbers of all `groups` of some `rows`, among the `row_count` that the operand has.
void widen_groups(const PerGroup& numbers, i64 batch, const i64* rows, i64 count, i64 row_count, i64 groups,
                  float absent, float (*to)[kGroupsStride]);

// One thread's part of a GEMV. `Weights` is `IntegerWeights` or `WidenedWeights`.
template <class Weights>
class QuantizedGemv {
  using Step = typename Weights::Step;
  static constexpr i64 kPerLane = 32 / Weights::bits, kPerStep = kPerLane * kLanes;
  static constexpr i64 kMaxSteps = kMaxQuantizedK / kPerStep;
  static constexpr i64 kMaxTaskColumns = 4096, kAccStride = kMaxTaskColumns + kLine;
  static constexpr i64 kPrefetchDistance = 1024;  // bytes

  struct Workspace {
    float acc[kMaxGemvRows][kAccStride];
    float scales[kStreams][kGroupsStride], zero_points[kStreams][kGroupsStride];
    GroupsOfStep groups[kMaxSteps];
    Step steps[kMaxGemvRows * kMaxSteps];
    Vector last_rows[kStreams][kMaxSteps];
  };
  static_assert(sizeof(Workspace) + 64 <= kWorkspaceFloats * sizeof(float));

  // What changes from step to step, beside the integers. Each takes in those before it.
  enum Varying { kNothing, kActivations, kScales, kZeroPoints };

 public:
  QuantizedGemv(QuantizedGemm& job, i64 thread)
      : job_(job),
        operands_(job),
        work_(*reinterpret_cast<Workspace*>(round_up(i64(workspace_of(job, thread)), 64))),
        steps_(ceildiv(job.k, kPerStep)),
        groups_(group_count(operands_.of_weights)) {}

  void run(i64 thread, i64 count) {
    const i64 n = operands_.columns, unit = round_up(kLine, job_.output.unit);
    const i64 least = ceildiv(ceildiv(n, unit), kMaxTaskColumns / unit);
    const i64 wanted = min(n * job_.k / (count << 17), 16);  // tasks are small enough to even out
    const i64 blocks = ceildiv(round_up(max(least * job_.batches, wanted * count), count), max(job_.batches, 1));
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
    const Quantization& own = operands_.of_activations;
    const i64 rows = operands_.rows, k = job_.k;
    for (i64 at = 0; at < steps_; ++at)
      work_.groups[at] = GroupsOfStep::at<kPerLane>(at * kPerStep, k, operands_.of_weights.group_bits);
    for (i64 row = 0; row < rows; ++row) {
      const i64 start = batch * activations.batch_stride + row * activations.image_stride;
      if (Weights::is_integer) widen_groups(own.scales, batch, &row, 1, rows, group_count(own), 1, work_.scales);
      for (i64 at = 0; at < steps_; ++at) {
        Step& step = work_.steps[row * steps_ + at];
        Weights::stage(activations, start + at * kPerStep, k - at * kPerStep, step);
        if constexpr (Weights::is_integer)
          step.scales = finite_or_nan(GroupsOfStep::at<kPerLane>(at * kPerStep, k, own.group_bits).of(work_.scales[0]));
      }
    }
  }

  // Weights of int4 nearly always have groups, so they get no code for going without.
  void multiply(Range columns) {
    if constexpr (!Weights::is_integer)
      if (operands_.of_weights.zero_points.data) return multiply<kZeroPoints>(columns);
    if constexpr (Weights::bits == 8 && Weights::is_integer)
      if (groups_ == 1 && group_count(operands_.of_activations) == 1) return multiply<kNothing>(columns);
    if constexpr (Weights::bits == 8)
      if (groups_ == 1) return multiply<kActivations>(columns);
    multiply<kScales>(columns);
  }

  template <Varying What>
  void multiply(Range columns) {
    const Operand& weights = operands_.weights;
    const Quantization& quantization = operands_.of_weights;
    const i64 n = operands_.columns, apart = ceildiv(columns.count, kStreams), last = columns.first + columns.count - 1;
    const i64 stride = weights.image_stride * Weights::bits / 8;
    const u8* data = element_at(weights.data, weights.type, batch_ * weights.batch_stride);
    for (i64 first = columns.first; first < columns.first + apart; ++first) {
      i64 own[kStreams];
      const u8* rows[kStreams];
      UNROLLED for (int s = 0; s < kStreams; ++s) {
        own[s] = min(first + s * apart, last);
        rows[s] = data + own[s] * stride;
      }
      // A last step runs into the next row, and multiplies that by zeros. Where the tensor ends, it gets a copy.
      if (job_.k % kPerStep && (n - 1 - own[kStreams - 1]) * stride < i64(sizeof(Vector)))
        for (int s = 0; s < kStreams; ++s)
          rows[s] = static_cast<u8*>(__builtin_memcpy(work_.last_rows[s], rows[s], job_.k * Weights::bits / 8));
      widen_groups(quantization.scales, batch_, own, kStreams, n, groups_, 1, work_.scales);
      if (What == kZeroPoints)
        widen_groups(quantization.zero_points, batch_, own, kStreams, n, groups_, 0, work_.zero_points);
      i64 row = 0;
      for (; row + 2 <= operands_.rows; row += 2) dot_rows<2, What>(row, rows, own, columns.first);
      if (row < operands_.rows) dot_rows<1, What>(row, rows, own, columns.first);
    }
  }

  // Some rows of activations, from `first_row` on, times a row of weights for each of `columns`.
  template <int Rows, Varying What>
  inline __attribute__((always_inline)) void dot_rows(i64 first_row, const u8* const (&weights)[kStreams],
                                                      const i64 (&columns)[kStreams], i64 first_column) {
    using Total = std::conditional_t<What == kNothing, IntVector, Vector>;
    Workspace& work = work_;
    const i64 steps = steps_;
    const Step* activations = work.steps + first_row * steps;
    Total totals[Rows][kStreams];
    UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int s = 0; s < kStreams; ++s) totals[row][s] = Total{};
    for (i64 at = 0; at < steps; ++at) {
      const GroupsOfStep& groups = work.groups[at];
      UNROLLED for (int s = 0; s < kStreams; ++s) {
        const u8* from = weights[s] + at * sizeof(Vector);
        __builtin_prefetch(from + kPrefetchDistance);
        const IntVector loaded = pinned(load_bytes<IntVector>(from, sizeof(Vector)));
        const Vector scales = What >= kScales ? groups.of(work.scales[s]) : Vector{};
        const Vector zero_points = What == kZeroPoints ? groups.of(work.zero_points[s]) : Vector{};
        UNROLLED for (int row = 0; row < Rows; ++row) {
          const Step& step = activations[row * steps + at];
          const auto sums = Weights::sums(loaded, step, zero_points);
          Total& total = totals[row][s];
          if constexpr (Weights::is_integer && What >= kActivations)
            total = accumulate(total, cast<float>(sums), What == kScales ? step.scales * scales : step.scales);
          else if constexpr (What >= kScales)
            total = accumulate(total, sums, scales);
          else
            total += sums;
        }
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const auto sums = sums_of_four(totals[row]);
      V<float, kStreams> results = cast<float>(sums);
      if constexpr (What == kNothing) results *= activations[row * steps].scales[0];
      if constexpr (What < kScales)
        results *= by_lane<float, kStreams>(kStreams, [&](int s) { return *work.scales[s]; });
      if (What == kNothing && job_.is_exact) results = (V<float, kStreams>)sums;
      UNROLLED for (int s = 0; s < kStreams; ++s) work.acc[first_row + row][columns[s] - first_column] = results[s];
    }
  }

  // The sum of the lanes of each vector.
  template <class X>
  INLINE V<Lane<X>, 4> sums_of_four(const X (&vectors)[4]) {
    using Four = V<Lane<X>, 4>;
    auto pairs = [](Four a, Four b) { return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]}; };
    return pairs(pairs(folded(vectors[0]), folded(vectors[1])), pairs(folded(vectors[2]), folded(vectors[3])));
  }

  template <class X>
  INLINE V<Lane<X>, 4> folded(X x) {
    if constexpr (lanes<X> == 4) {
      return x;
    } else {
      V<Lane<X>, lanes<X> / 2> halves[2];
      __builtin_memcpy(halves, &x, sizeof x);
      return folded(halves[0] + halves[1]);
    }
  }

  QuantizedGemm& job_;
  const GemvOperands operands_;
  Workspace& work_;
  const i64 steps_, groups_;
  i64 batch_ = -1;  // whose activations are staged
};

template <class Weights>
void quantized_gemv(QuantizedGemm& job, i64 thread, i64 count) {
  QuantizedGemv<Weights>(job, thread).run(thread, count);
}
