// Winograd's F(4x4, 3x3): a 3x3 convolution as 36 matrix products, with a quarter of the multiplications.
//
// A task takes some tiles of the image and some of the weights to the domain of those products, and the sums back,
// all within the caches. A pixel's rounding error grows with its whole tile, so uneven tiles are done directly.
// So is the whole convolution if its weights are such that direct sums would be exact.
#include "gemm.h"
#include "output.h"
#include "small_gemm.h"
#include "transpose.h"

namespace {

constexpr int kPoints = 6, kSide = 4, kTaps = 3;
constexpr float kMaxUnevenness = 64;  // the largest pixel of a tile over its smallest

template <int Rows, int Columns>
struct Table {
  float at[Rows][Columns] = {};
};

// Polynomials are evaluated here and at infinity. Points near the unit circle round least.
constexpr double kRoot = 1.4142135623730951, kFinitePoints[] = {0, kRoot / 2, -kRoot / 2, kRoot, -kRoot};

// Row j has the coefficients of the polynomial whose roots are the other points.
constexpr auto kImageTable = [] {
  Table<kPoints, kPoints> table;
  for (int j = 0; j < kPoints; ++j) {
    double terms[kPoints] = {1};
    for (int other = 0; other < kPoints - 1; ++other)
      for (int power = kPoints - 1; other != j && power >= 0; --power)
        terms[power] = (power ? terms[power - 1] : 0) - terms[power] * kFinitePoints[other];
    for (int power = 0; power < kPoints; ++power)
      table.at[j][power] = terms[power] * terms[power] < 1e-9 ? 0 : terms[power];
  }
  return table;
}();

constexpr double raised(int point, int power, int highest) {
  if (point == kPoints - 1) return power == highest;
  return power ? kFinitePoints[point] * raised(point, power - 1, highest) : 1;
}

constexpr auto kWeightTable = [] {
  Table<kPoints, kTaps> table;
  for (int j = 0; j < kPoints; ++j) {
    double scale = 1;
    for (int other = 0; j < kPoints - 1 && other < kPoints - 1; ++other)
      scale *= other == j ? 1 : kFinitePoints[j] - kFinitePoints[other];
    for (int tap = 0; tap < kTaps; ++tap) table.at[j][tap] = raised(j, tap, kTaps - 1) / scale;
  }
  return table;
}();

constexpr auto kResultTable = [] {
  Table<kSide, kPoints> table;
  for (int pixel = 0; pixel < kSide; ++pixel)
    for (int j = 0; j < kPoints; ++j) table.at[pixel][j] = raised(j, pixel, kSide - 1);
  return table;
}();

template <int Columns>
INLINE Vector combination(const float (&factors)[Columns], const Vector* values) {
  Vector sum = -Vector{};  // adding this changes nothing, so the compiler leaves it out
  UNROLLED for (int at = 0; at < Columns; ++at) if (factors[at] != 0) sum += factors[at] * values[at];
  return sum;
}

// Applies the table along both axes, from `read(y, x)` to `write(y, x, value)`.
template <int Rows, int Columns, class Read, class Write>
INLINE void transform(const Table<Rows, Columns>& table, Read read, Write write) {
  Vector line[Columns], half[Rows][Columns];
  for (int x = 0; x < Columns; ++x) {
    UNROLLED for (int y = 0; y < Columns; ++y) line[y] = read(y, x);
    UNROLLED for (int y = 0; y < Rows; ++y) half[y][x] = combination(table.at[y], line);
  }
  for (int y = 0; y < Rows; ++y) UNROLLED for (int x = 0; x < Rows; ++x) write(y, x, combination(table.at[x], half[y]));
}

constexpr i64 kPlanes = kPoints * kPoints;
constexpr i64 kDirectKc = 576, kPixels = kSide * kSide;

// One thread's tasks. `job` is the direct convolution: A is the image through im2col, and B the weights.
class Worker {
 public:
  Worker(const Gemm& job, i64 max_tiles, i64 max_outputs, float* workspace)
      : job_(job),
        inputs_(job.k / (kTaps * kTaps)),
        down_(ceildiv(job.a.y.pixels, kSide)),
        across_(ceildiv(job.a.x.pixels, kSide)),
        image_stride_(padded_stride(inputs_)),
        acc_stride_(padded_stride(max_outputs)),
        image_plane_(padded_stride(max_tiles * image_stride_)),
        weights_plane_(padded_stride(inputs_ * max_outputs)),
        acc_plane_(padded_stride(max_tiles * acc_stride_)),
        images_(workspace),
        weights_(images_ + kPlanes * image_plane_),
        acc_(weights_ + kPlanes * weights_plane_),
        pixels_(acc_ + kPlanes * acc_plane_),
        writer_(job.output) {}

  void run(Range tiles, Range outputs) {
    if (outputs.first != outputs_.first) {
      outputs_ = outputs;
      typed(job_.b, [&](auto* data) { transform_weights(data); });
    }
    if (tiles.first != tiles_.first) {
      tiles_ = tiles;
      typed(job_.a.data, job_.a.type, [&](auto* data) { transform_images(data); });
    }
    for (i64 plane = 0; plane < kPlanes; ++plane) multiply_plane(plane);
    Pixel tile(tiles.first, down_, across_);
    for (i64 row = 0; row < tiles.count; ++row, tile.advance()) finish(tile, acc_ + row * acc_stride_);
  }

 private:
  // A transposed convolution goes through its taps backwards.
  bool flips() const { return job_.a.y.dilation < 0; }

  // One input's weights for some outputs, with a row for each tap.
  template <class T>
  void read_weights(const T* first, i64 outputs, float (*taps)[kNr]) const {
    const Operand& from = job_.b;
    const i64 step = from.image_stride;
    // There are more streams here than the hardware follows.
    for (i64 at = 0; at < outputs; at += flips() ? 2 : 1)
      __builtin_prefetch(first + at * step + 6 * from.channel_stride);
    if (from.x.stride == 1 && from.y.stride == kTaps) return transpose(first, step, outputs, kTaps * kTaps, *taps, kNr);
    for (int tap = 0; tap < kTaps * kTaps; ++tap)
      each_vector(outputs,
                  [&, start = first + tap / kTaps * from.y.stride + tap % kTaps * from.x.stride](i64 lane, auto used) {
                    put(taps[tap] + lane, gather<kLanes>(start + lane * step, used, [&](int at) { return at * step; }));
                  });
  }

  template <class T>
  void transform_weights(const T* data) {
    const Operand& from = job_.b;
    const i64 first_tap = flips() ? kTaps * kTaps - 1 : 0, tap_step = flips() ? -1 : 1;
    for (i64 panel = 0; panel < outputs_.count; panel += kNr) {
      const T* first = data + (outputs_.first + panel) * from.image_stride;
      const i64 outputs = min(kNr, outputs_.count - panel);
      alignas(64) float taps[kTaps * kTaps][kNr] = {};
      for (i64 input = 0; input < inputs_; ++input) {
        read_weights(first + input * from.channel_stride, outputs, taps);
        for (i64 lane = 0; lane < outputs; lane += kLanes) {
          float* to = weights_ + panel * inputs_ + input * kNr + lane;
          for (i64 plane = 0; lane % kLine == 0 && plane < kPlanes; ++plane)
            __builtin_prefetch(to + plane * weights_plane_ + 3 * kNr, 1);
          transform(
              kWeightTable, [&](int u, int v) { return get(taps[first_tap + (u * kTaps + v) * tap_step] + lane); },
              [&](int u, int v, Vector value) { put(to + (u * kPoints + v) * weights_plane_, value); });
        }
      }
    }
  }

  template <class T>
  void transform_images(const T* data) {
    static const T zeros[kMaxWinogradInputs] = {};
    const Axis &y = job_.a.y, &x = job_.a.x;
    Pixel tile(tiles_.first, down_, across_);
    for (i64 row = 0; row < tiles_.count; ++row, tile.advance()) {
      const T *image = data + tile.image * job_.a.image_stride, *from[kPoints][kPoints];
      const i64 top = tile.y * kSide + y.origin - 2 * flips(), left = tile.x * kSide + x.origin - 2 * flips();
      for (int u = 0; u < kPoints; ++u)
        for (int v = 0; v < kPoints; ++v)
          from[u][v] =
              holds(y, top + u) && holds(x, left + v) ? image + (top + u) * y.stride + (left + v) * x.stride : zeros;
      each_vector(inputs_, [&, to = images_ + row * image_stride_, plane = image_plane_](i64 at, auto used) {
        transform(
            kImageTable, [&](int u, int v) { return load<kLanes>(from[u][v] + at, used); },
            [&](int u, int v, Vector value) { put(to + (u * kPoints + v) * plane + at, value); });
      });
    }
  }

  void multiply_plane(i64 plane) {
    const float *images = images_ + plane * image_plane_, *weights = weights_ + plane * weights_plane_;
    const i64 calls = ceildiv(tiles_.count, kMr) * ceildiv(outputs_.count, kNr);
    const i64 more = plane + 1 < kPlanes;
    Prefetcher next_images(images + image_plane_, more, tiles_.count * image_stride_ * 4, 0, calls);
    Prefetcher next_weights(weights + weights_plane_, more, inputs_ * round_up(outputs_.count, kNr) * 4, 0, calls);
    PrefetchList prefetches;
    for (i64 row = 0; row < tiles_.count; row += kMr)
      for (i64 panel = 0; panel < outputs_.count; panel += kNr) {
        prefetches.count = 0;
        if (inputs_ > 64) {
          next_images.advance(prefetches);
          next_weights.advance(prefetches);
        }
        kFloat32Microkernel.kernel_for(tiles_.count - row, outputs_.count - panel)(
            images + row * image_stride_, image_stride_, weights + panel * inputs_, inputs_,
            acc_ + plane * acc_plane_ + row * acc_stride_ + panel, acc_stride_, kAssign, prefetches, {});
      }
  }

  void finish(const Pixel& tile, const float* acc) {
    const i64 height = job_.a.y.pixels, width = job_.a.x.pixels;
    const i64 lines = min(kSide, height - tile.y * kSide), columns = min(kSide, width - tile.x * kSide);
    const i64 first = (tile.image * height + tile.y * kSide) * width + tile.x * kSide;
    Vector sizes[kSide][kSide] = {};
    for (i64 at = 0, plane = acc_plane_, stride = acc_stride_; at < outputs_.count; at += kLanes)
      transform(
          kResultTable, [&](int u, int v) { return get(acc + (u * kPoints + v) * plane + at); },
          [&, to = pixels_ + at](int y, int x, Vector value) {
            put(to + (y * kSide + x) * stride, value);
            sizes[y][x] += abs(value);
          });
    if (!is_even(sizes, lines, columns)) convolve_directly(first, lines, columns);
    for (i64 y = 0; y < lines; ++y)
      writer_.write({pixels_ + y * kSide * acc_stride_, acc_stride_}, 0, 0, first + y * width, columns, outputs_.first,
                    outputs_.count);
  }

  // Whether the pixels of a tile are all finite, and of similar size.
  static bool is_even(const Vector (&sizes)[kSide][kSide], i64 lines, i64 columns) {
    float largest = 0, smallest = __builtin_inff(), total = 0;
    for (int y = 0; y < kSide; ++y)
      for (int x = 0; x < kSide; ++x) {
        const float size = sum_of_lanes(sizes[y][x]);
        total += size;
        largest = size > largest ? size : largest;
        if (y < lines && x < columns) smallest = size < smallest ? size : smallest;
      }
    return total < __builtin_inff() && smallest * kMaxUnevenness >= largest;
  }

  void convolve_directly(i64 first_pixel, i64 lines, i64 columns) {
    float *panel = pixels_ + kPixels * acc_stride_, *acc = panel + kDirectKc * kPixels;
    float* stage = acc + kMaxWinogradOutputs * kPixels;
    Reader patches(job_.a, 0), weights(job_.b, 0);
    fill_row(panel, kDirectKc * kPixels, 0);
    for (i64 first = 0; first < job_.k; first += kDirectKc) {
      const i64 k = min(kDirectKc, job_.k - first);
      patches.select(first, k);
      weights.select(first, k);
      for (i64 y = 0; y < lines; ++y)
        transpose(patches.rows(first_pixel + y * job_.a.x.pixels, columns, stage), columns, k, panel + y * kSide,
                  kPixels);
      for (i64 at = 0; at < outputs_.count; at += kMr) {
        const i64 rows = min(kMr, outputs_.count - at);
        small_gemm(weights.rows(outputs_.first + at, rows, stage), {panel, kPixels}, rows, kPixels, k,
                   acc + at * kPixels, kPixels, first ? kAccumulate : kAssign);
      }
    }
    transpose({acc, kPixels}, outputs_.count, kPixels, pixels_, acc_stride_);
  }

  const Gemm& job_;
  const i64 inputs_, down_, across_, image_stride_, acc_stride_, image_plane_, weights_plane_, acc_plane_;
  float *const images_, *const weights_, *const acc_, *const pixels_;
  Range tiles_{-1, 0}, outputs_{-1, 0};  // that are in the domain now
  Writer writer_;
};

static_assert(kPlanes * (kMaxWinogradInputs * 64 + 24 * (kMaxWinogradInputs + kMaxWinogradOutputs + 4 * kLine)) +
                  65536 <
              kWorkspaceFloats);

INLINE bool is_whole(float x) { return __builtin_truncf(x) == x; }

// Whether some output's weights are sparse, whole numbers or short binary fractions, as those of masks, stencils and
// identities are. Direct sums of those give exact zeros and integers, which the transforms would blur.
//
// Learnt weights are hardly ever like that, so a sample of each output's tells them apart. Weights are data: every
// thread reads the same sample on every call, and comes to the same answer.
template <class T>
bool has_exact_weights(const Gemm& job, const T* data) {
  constexpr int kSampledInputs = 2, kMaxWholeWeights = 1;
  constexpr float kFinestFraction = 256;
  const Operand& weights = job.b;
  const u64 inputs = job.k / (kTaps * kTaps);
  u64 random = 0;
  for (i64 output = 0; output < job.n; ++output) {
    int whole = 0, fractions = 0;
    for (int sample = 0; sample < kSampledInputs; ++sample) {
      random = random * 6364136223846793005 + 1442695040888963407;  // Knuth's generator: no pattern of zeros fits it
      const i64 input = (random >> 32) * inputs >> 32;
      const T* taps = data + output * weights.image_stride + input * weights.channel_stride;
      UNROLLED for (int tap = 0; tap < kTaps * kTaps; ++tap) {
        const float weight = load<1>(taps + tap / kTaps * weights.y.stride + tap % kTaps * weights.x.stride, 1)[0];
        whole += is_whole(weight);
        fractions += is_whole(weight * kFinestFraction);
      }
    }
    if (whole > kMaxWholeWeights || fractions == kSampledInputs * kTaps * kTaps) return true;
  }
  return false;
}

}  // namespace

TEMPLATE(winograd) {
  Gemm& job = *reinterpret_cast<Gemm*>(arguments);
  bool is_exact;
  typed(job.b, [&](auto* data) { is_exact = has_exact_weights(job, data); });
  if (is_exact) return run_gemm(job, thread, count);
  const i64 height = job.a.y.pixels, width = job.a.x.pixels, inputs = job.k / (kTaps * kTaps);
  const i64 tiles = job.m / (height * width) * ceildiv(height, kSide) * ceildiv(width, kSide);
  const i64 max_tiles = inputs <= 64 ? 12 : 24;
  const i64 tile_blocks = ceildiv(tiles, max_tiles);
  const i64 panels = ceildiv(job.n, kNr);
  const i64 max_panels = max(min(kWinogradWeights / inputs, kMaxWinogradOutputs) / kNr, 1);
  const i64 output_blocks = min(max(ceildiv(panels, max_panels), ceildiv(2 * count, max(tile_blocks, 1))), panels);
  Worker worker(job, max_tiles, max_panels * kNr, workspace_of(job, thread));
  each_task(job, output_blocks * tile_blocks, thread, count, [&](i64 task) {
    worker.run(piece(tiles, task % tile_blocks, tile_blocks, kMr),
               piece(job.n, task / tile_blocks, output_blocks, kNr));
  });
}
