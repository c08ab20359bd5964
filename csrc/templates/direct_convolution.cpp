// Convolutions of planar images in up to three dimensions, with pixels in lanes, and the gradients of their weights.
//
// The image is padded in memory, and split into the phases of its strides, so each tap is a constant offset. A plane's
// rows are walked as one run, and what falls on the padding between them is dropped.
#include "plain_tile.h"

namespace {

constexpr int kRows = kLanes == 16 ? 8 : 4;  // output channels in a tile
constexpr i64 kChunk = 1536;                 // positions of a run in a task
constexpr i64 kChunkStride = kChunk + 9 * kLine;
constexpr i64 kMaxKc = 432;  // terms that are summed in registers
constexpr int kTaps = 3;     // in a tile of a gradient

// As many as give the multipliers enough independent sums.
constexpr int vectors_for(int rows) { return rows > 2 ? 3 : 8 / rows; }

// A part of a plane's run.
struct Chunk {
  i64 image, z;
  Range positions;
};

template <class T>
class Convolution {
 public:
  Convolution(DirectConvolution& job, i64 thread)
      : job_(job),
        k_(job.inputs * job.z.taps * job.y.taps * job.x.taps),
        run_((job.y.pixels - 1) * job.y.stride + job.x.pixels),
        chunks_per_plane_(ceildiv(run_, kChunk)),
        chunks_(job.y.pixels > 0 && job.x.pixels > 0 ? job.images * job.z.pixels * chunks_per_plane_ : 0),
        offsets_(reinterpret_cast<i64*>(workspace_of(job, thread))),
        stage_(reinterpret_cast<T*>(offsets_ + kMaxDirectK)) {
    auto offset = [](const DirectAxis& axis, i64 tap) {
      const i64 position = tap * axis.dilation;
      return position % axis.step * axis.phase_stride + position / axis.step * axis.stride;
    };
    i64* next = offsets_;
    for (i64 z = 0; z < job.z.taps; ++z)
      for (i64 y = 0; y < job.y.taps; ++y)
        for (i64 x = 0; x < job.x.taps; ++x) *next++ = offset(job.z, z) + offset(job.y, y) + offset(job.x, x);
    for (const i64 taps = next - offsets_; next < offsets_ + k_; ++next) *next = next[-taps] + job.channel_stride;
  }

  void forward(i64 thread, i64 count) {
    const i64 units = job_.groups * chunks_;
    const i64 blocks = min(ceildiv(4 * count, max(units, 1)), ceildiv(job_.outputs, kRows));
    each_task(job_, units * blocks, thread, count, [&](i64 task) {
      const Chunk chunk = chunk_at(task / blocks / job_.groups);
      const i64 group = task / blocks % job_.groups;
      const Range outputs = piece(job_.outputs, task % blocks, blocks, kRows);
      for (i64 done = 0; done < outputs.count; done += kRows)
        with_constant<kRows>(outputs.count - done, [&](auto rows) {
          convolve<rows>(chunk, group, group * job_.outputs + outputs.first + done);
        });
    });
  }

  void weight_gradient(i64 thread, i64 count) {
    const i64 row_blocks = ceildiv(job_.outputs, kRows), k_blocks = ceildiv(k_, kMaxKc);
    const i64 per_split = job_.groups * row_blocks * k_blocks;
    each_task(job_, job_.split_k * per_split, thread, count, [&](i64 task) {
      const i64 split = task / per_split, group = task % per_split / k_blocks / row_blocks;
      const i64 first = task / k_blocks % row_blocks * kRows;
      with_constant<kRows>(job_.outputs - first, [&](auto rows) {
        correlate<rows>(split, group, group * job_.outputs + first, piece(k_, task % k_blocks, k_blocks, kTaps));
      });
    });
  }

 private:
  static constexpr int n = kLanesOf<T>;
  using Bits = Integers<VectorIn<T>>;

  Chunk chunk_at(i64 index) const {
    const i64 plane = index / chunks_per_plane_;
    return {plane / job_.z.pixels, plane % job_.z.pixels,
            piece(run_, index % chunks_per_plane_, chunks_per_plane_, 3 * kLine)};
  }

  const T* pixels_of(const Chunk& chunk, i64 group) const {
    return static_cast<const T*>(job_.image) + chunk.image * job_.image_stride +
           group * job_.inputs * job_.channel_stride + chunk.z * job_.z.stride + chunk.positions.first;
  }

  // Calls `body(pixels, at, length)` for each part of a row of the result that lies in the chunk, `at` positions in.
  template <class Body>
  void each_row(const Chunk& chunk, i64 channel, Body body) const {
    const auto [first, count] = chunk.positions;
    T* plane = static_cast<T*>(job_.result) + chunk.image * job_.result_image_stride +
               channel * job_.result_channel_stride + chunk.z * job_.z.result_stride;
    for (i64 y = first / job_.y.stride, start = y * job_.y.stride - first; start < count; ++y, start += job_.y.stride) {
      const i64 x = max(-start, 0), length = min(job_.x.pixels, count - start) - x;
      if (length > 0) body(plane + y * job_.y.result_stride + x * job_.x.result_stride, start + x, length);
    }
  }

  template <int Rows>
  void convolve(const Chunk& chunk, i64 group, i64 channel) {
    constexpr int vectors = vectors_for(Rows);
    const T* pixels = pixels_of(chunk, group);
    const i64 length = chunk.positions.count, blocks = max(ceildiv(k_, kMaxKc), 1);
    // The last tile steps back over its neighbour, unless that would add its terms twice.
    const bool overlaps = blocks == 1 && length >= vectors * n;
    for (i64 block = 0; block < blocks; ++block) {
      const Range k = piece(k_, block, blocks, 1);
      const Scalars<T> weights{static_cast<const T*>(job_.weights) + channel * k_ + k.first, k_, 1};
      auto tile = [&](auto width, i64 at, auto used) {
        auto taps = [from = pixels + at, offsets = offsets_ + k.first](i64 tap) { return from + offsets[tap]; };
        plain_tile<Rows, width>(weights, taps, used, k.count, stage_ + at, kChunkStride, block > 0);
      };
      i64 at = 0;
      for (; at + vectors * n <= length || (overlaps && at + n < length); at += vectors * n)
        tile(Constant<vectors>{}, min(at, length - vectors * n), Constant<n>{});
      for (; at < length; at += n) tile(Constant<1>{}, at, int(min(length - at, n)));
    }
    const i64 step = job_.x.result_stride;
    each_row(chunk, channel, [&](T* to, i64 at, i64 count) {
      for (int row = 0; row < Rows; ++row, to += job_.result_channel_stride, at += kChunkStride)
        if (step == 1)
          copy_exactly(stage_ + at, count, to);
        else
          for (i64 x = 0; x < count; ++x) to[x * step] = stage_[at + x];
    });
  }

  // The stage holds the result's gradient as a run, then a mask of the positions that are pixels, and then the sums.
  template <int Rows>
  void correlate(i64 split, i64 group, i64 channel, Range k) {
    T *const mask = stage_ + Rows * kChunkStride, *const sums = mask + kChunkStride;
    __builtin_memset(sums, 0, round_up(k.count, kTaps) * Rows * n * sizeof(T));
    const Range chunks = piece(chunks_, split, job_.split_k, 1);
    for (i64 index = chunks.first; index < chunks.first + chunks.count; ++index) {
      const Chunk chunk = chunk_at(index);
      for (int row = 0; row <= Rows; ++row)
        __builtin_memset(stage_ + row * kChunkStride, 0, round_up(chunk.positions.count, n) * sizeof(T));
      each_row(chunk, channel, [&](const T* from, i64 at, i64 count) {
        __builtin_memset(mask + at, -1, count * sizeof(T));
        for (int row = 0; row < Rows; ++row)
          copy_exactly(from + row * job_.result_channel_stride, count, stage_ + row * kChunkStride + at);
      });
      for (i64 done = 0; done < k.count; done += kTaps) {
        const T* taps[kTaps];
        for (int tap = 0; tap < kTaps; ++tap)
          taps[tap] = pixels_of(chunk, group) + offsets_[k.first + min(done + tap, k.count - 1)];
        add_dot_products<Rows>(taps, chunk.positions.count, sums + done * Rows * n);
      }
    }
    T* to = static_cast<T*>(job_.weights) + (split * job_.groups * job_.outputs + channel) * k_ + k.first;
    for (i64 tap = 0; tap < k.count; ++tap)
      for (int row = 0; row < Rows; ++row)
        to[row * k_ + tap] =
            across_lanes(load<n>(sums + (tap * Rows + row) * n, n), [](auto a, auto b) { return a + b; })[0];
  }

  // Of each staged row with the image at each tap. The image is masked too, since zero times an infinity is NaN.
  template <int Rows>
  void add_dot_products(const T* const (&taps)[kTaps], i64 length, T* sums) const {
    VectorIn<T> acc[kTaps][Rows] = {};
    const T* stage = stage_;
    auto step = [&](i64 at, auto used) ALWAYS {
      const Bits mask = (Bits)load<n>(stage + Rows * kChunkStride + at, n);
      VectorIn<T> x[kTaps];
      UNROLLED for (int tap = 0; tap < kTaps; ++tap) x[tap] = (VectorIn<T>)((Bits)load<n>(taps[tap] + at, used) & mask);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        const VectorIn<T> gradient = load<n>(stage + row * kChunkStride + at, n);
        UNROLLED for (int tap = 0; tap < kTaps; ++tap) acc[tap][row] = accumulate(acc[tap][row], x[tap], gradient);
      }
    };
    i64 at = 0;
    for (; at + n <= length; at += n) step(at, Constant<n>{});
    if (at < length) step(at, int(length - at));
    UNROLLED for (int tap = 0; tap < kTaps; ++tap) UNROLLED for (int row = 0; row < Rows; ++row) {
      T* place = sums + (tap * Rows + row) * n;
      store(place, load<n>(place, n) + acc[tap][row], n);
    }
  }

  DirectConvolution& job_;
  const i64 k_, run_, chunks_per_plane_, chunks_;
  i64* const offsets_;  // in the image, of each channel and tap
  T* const stage_;
};

static_assert(2 * (kMaxDirectK + (kRows + 1) * kChunkStride) + (kMaxKc + 2 * kTaps) * kRows * kLanes <=
              kWorkspaceFloats);

template <class Body>
void in_precision(i64* arguments, i64 thread, Body body) {
  DirectConvolution& job = *reinterpret_cast<DirectConvolution*>(arguments);
  job.is_double ? body(Convolution<double>(job, thread)) : body(Convolution<float>(job, thread));
}

}  // namespace

TEMPLATE(direct_convolution) {
  in_precision(arguments, thread, [&](auto convolution) { convolution.forward(thread, count); });
}

TEMPLATE(direct_weight_gradient) {
  in_precision(arguments, thread, [&](auto convolution) { convolution.weight_gradient(thread, count); });
}
