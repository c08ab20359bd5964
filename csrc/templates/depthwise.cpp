// Convolutions in which each channel keeps to itself. Channels fill the lanes, and a few pixels share each weight.
#include "output.h"

namespace {

constexpr int kPixels = 6;
constexpr i64 kMaxChannels = 640;
constexpr i64 kTileFloats = 4096;
constexpr i64 kSummedPixels = 256 * kPixels;  // a weight's gradient is summed in blocks of these, to round less
const float kZeros[kMaxChannels] = {};

// Where one tap of each of a few pixels begins.
template <class T>
struct alignas(64) Sources {
  const T* of[8];
  const T* operator[](int pixel) const { return of[pixel]; }
};

template <class T>
void locate(const Operand& image, const T* data, Pixel& pixel, i64 count, Sources<T>* sources) {
  const Axis y = image.y, x = image.x;
  const i64 top = pixel.y * y.step + y.origin, left = pixel.x * x.step + x.origin;
  const T *zeros = reinterpret_cast<const T*>(kZeros), *start = data + pixel.image * image.image_stride;
  const i64 reach = (x.taps - 1) * x.dilation;
  if (count == kPixels && pixel.x + kPixels <= x.pixels && holds(x, left + min(reach, 0)) &&
      holds(x, left + (kPixels - 1) * x.step + max(reach, 0))) {  // neighbours, away from the sides
    constexpr int lanes = kLanes / 2;
    const auto apart = ramp<i64, lanes>() * (x.step * x.stride * i64(sizeof(T)));
    for (i64 u = 0, row = top; u < y.taps; ++u, row += y.dilation)
      for (i64 v = 0, column = left; v < x.taps; ++v, column += x.dilation, ++sources)
        UNROLLED for (int at = 0; at < kPixels; at += lanes) {
          const i64 first = i64(start + row * y.stride + (column + at * x.step) * x.stride);
          store((i64*)sources->of + at, holds(y, row) ? apart + first : splat<i64, lanes>(i64(zeros)), lanes);
        }
    return pixel.advance(kPixels);
  }
  for (i64 at = 0; at < kPixels; ++at) {
    start = data + pixel.image * image.image_stride;
    for (i64 u = 0, tap = 0, row = pixel.y * y.step + y.origin; u < y.taps; ++u, row += y.dilation) {
      const u64 width = at < count && holds(y, row) ? x.size : 0;
      for (i64 v = 0, column = pixel.x * x.step + x.origin; v < x.taps; ++v, column += x.dilation)
        sources[tap++].of[at] = u64(column) < width ? start + row * y.stride + column * x.stride : zeros;
    }
    if (at < count) pixel.advance();
  }
}

// Where to prefetch: a little past all that the pixels up to this one need, since the image is read nearly in order.
template <class T>
INLINE const char* unread(const Operand& image, const T* data, const Pixel& pixel) {
  const Axis &y = image.y, &x = image.x;
  const i64 line = pixel.y * y.step + y.origin + max((y.taps - 1) * y.dilation, 0) + (y.step > 1);
  const i64 offset =
      pixel.image * image.image_stride + line * y.stride + (pixel.x * y.step * x.step + x.taps) * x.stride;
  return reinterpret_cast<const char*>(data + offset) + 1024;
}

// Two vectors of bfloat16 are loaded as one of words, and split into the even and the odd channels. That takes half the
// loads and instructions of widening each.
template <int Vectors, class T>
constexpr bool kSplits = Vectors == 2 && __is_same(T, bfloat16);

template <int Vectors, class T, class Used>
INLINE Vector load_channels(const T* from, int vector, Used used) {
  if constexpr (kSplits<Vectors, T>) {
    const auto words = load<kLanes>(reinterpret_cast<const int*>(from), kLanes);
    return (Vector)(vector ? words & -65536 : words << 16);
  } else {
    return load<kLanes>(from + vector * kLanes, used);
  }
}

// The first or the second half of the channels, in their order again.
INLINE Vector interleaved(Vector even, Vector odd, int half) {
#if defined(__clang__)
  Vector result;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) result[lane] = (lane % 2 ? odd : even)[(half * kLanes + lane) / 2];
  return result;
#else
  const auto lane = ramp<int, kLanes>();
  return __builtin_shuffle(even, odd, (half * kLanes + lane) / 2 + lane % 2 * kLanes);
#endif
}

template <int Vectors, class T, class Used>
INLINE void convolve(const Sources<T>* sources, const T* const* weights, i64 taps, i64 channel, Used used, float* to,
                     i64 stride) {
  Vector acc[kPixels][Vectors];
  UNROLLED for (int at = 0; at < kPixels; ++at) UNROLLED for (int v = 0; v < Vectors; ++v) acc[at][v] = Vector{};
  for (i64 tap = 0; tap < taps; ++tap) {
    Vector weight[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) weight[v] = load_channels<Vectors>(weights[tap] + channel, v, used);
    UNROLLED for (int at = 0; at < kPixels; ++at) UNROLLED for (int v = 0; v < Vectors; ++v) {
      acc[at][v] += load_channels<Vectors>(sources[tap][at] + channel, v, used) * weight[v];
    }
  }
  UNROLLED for (int at = 0; at < kPixels; ++at) UNROLLED for (int v = 0; v < Vectors; ++v) {
    const Vector sum = kSplits<Vectors, T> ? interleaved(acc[at][0], acc[at][Vectors - 1], v) : acc[at][v];
    put(to + at * stride + channel + v * kLanes, sum);
  }
}

template <class T>
void convolve_block(const Depthwise& job, const T* data, Range rows, Range channels, float* acc, Writer& writer) {
  const Axis &y = job.other.y, &x = job.other.x;
  const i64 taps = tap_count(job.image), stride = padded_stride(channels.count);
  const i64 chunk = max(kTileFloats / stride / kPixels, 1) * kPixels;
  const T* weights[kMaxDepthwiseTaps];
  for (i64 tap = 0; tap < taps; ++tap)
    weights[tap] = static_cast<const T*>(job.other.data) + channels.first +
                   (tap / x.taps * y.dilation + y.origin) * y.stride +
                   (tap % x.taps * x.dilation + x.origin) * x.stride;
  Sources<T> sources[kMaxDepthwiseTaps];
  const i64 bytes = kPixels * min(job.image.y.step * job.image.x.step, 4) * job.image.x.stride * sizeof(T);
  const i64 pace = min(bytes / max(channels.count / (2 * kLanes), 1), 4096);  // bytes prefetched for each two vectors
  Pixel pixel(rows.first, job.image.y.pixels, job.image.x.pixels);
  for (i64 first = 0; first < rows.count; first += chunk) {
    const i64 count = min(chunk, rows.count - first);
    for (i64 row = 0; row < count; row += kPixels) {
      locate(job.image, data + channels.first, pixel, min(count - row, kPixels), sources);
      const char* ahead = unread(job.image, data, pixel);
      i64 done = 0;
      for (; done + 2 * kLanes <= channels.count; done += 2 * kLanes) {
        for (const char* end = ahead + pace; ahead < end; ahead += 64) __builtin_prefetch(ahead, 0, 2);
        convolve<2>(sources, weights, taps, done, Constant<kLanes>{}, acc + row * stride, stride);
      }
      each_vector(channels.count - done, [&](i64 rest, auto used) {
        convolve<1>(sources, weights, taps, done + rest, used, acc + row * stride, stride);
      });
    }
    writer.write({acc, stride}, 0, 0, rows.first + first, count, channels.first, channels.count);
  }
}

// Sums, for each tap, the products of the image and the gradient over these pixels.
template <class T>
void correlate_block(const Depthwise& job, const T* data, Range rows, Range channels, float* acc, i64 stride) {
  const i64 taps = tap_count(job.image);
  Sources<T> sources[kMaxDepthwiseTaps];
  fill_row(acc, taps * stride, 0);
  Pixel pixel(rows.first, job.image.y.pixels, job.image.x.pixels);
  for (i64 row = 0; row < rows.count; row += kPixels) {
    const i64 count = min(rows.count - row, kPixels), step = job.other.image_stride;
    locate(job.image, data + channels.first, pixel, count, sources);
    const T* gradient = static_cast<const T*>(job.other.data) + (rows.first + row) * step + channels.first;
    each_vector(channels.count, [&](i64 channel, auto used) {
      Vector grads[kPixels];
      UNROLLED for (int at = 0; at < kPixels; ++at) {
        grads[at] = at < count ? load<kLanes>(gradient + at * step + channel, used) : Vector{};
      }
      for (i64 tap = 0; tap < taps; ++tap) {
        Vector sum{};
        UNROLLED for (int at = 0; at < kPixels; ++at) sum += load<kLanes>(sources[tap][at] + channel, used) * grads[at];
        put(acc + tap * stride + channel, get(acc + tap * stride + channel) + sum);
      }
    });
  }
}

// Calls `body(data, part, rows, channels)` for this thread's tasks.
template <class Body>
void each_block(Depthwise& job, i64 split_k, i64 thread, i64 count, Body body) {
  const i64 unit = round_up(2 * kLanes, job.output.unit);
  const i64 blocks = ceildiv(ceildiv(job.channels, unit), kMaxChannels / unit);
  each_task(job, split_k * blocks, thread, count, [&](i64 task) {
    typed(job.image.data, job.image.type, [&](auto* data) {
      const i64 split = task / blocks;
      body(data, split, piece(job.rows, split, split_k, kPixels), piece(job.channels, task % blocks, blocks, unit));
    });
  });
}

static_assert(2 * kMaxDepthwiseTaps * (kMaxChannels + 2 * kLine) <= kWorkspaceFloats);

}  // namespace

TEMPLATE(depthwise) {
  Depthwise& job = *reinterpret_cast<Depthwise*>(arguments);
  Writer writer(job.output);
  each_block(job, 8 * count, thread, count, [&](auto* data, i64, Range rows, Range channels) {
    if (rows.count > 0) convolve_block(job, data, rows, channels, workspace_of(job, thread), writer);
  });
}

TEMPLATE(depthwise_weight_gradient) {
  Depthwise& job = *reinterpret_cast<Depthwise*>(arguments);
  Writer writer(job.output);
  each_block(job, job.split_k, thread, count, [&](auto* data, i64 split, Range rows, Range channels) {
    const i64 stride = padded_stride(channels.count);
    const i64 floats = tap_count(job.image) * stride;
    float *totals = workspace_of(job, thread), *acc = totals + floats;
    fill_row(totals, floats, 0);
    for (i64 done = 0; done < rows.count; done += kSummedPixels) {
      correlate_block(job, data, {rows.first + done, min(kSummedPixels, rows.count - done)}, channels, acc, stride);
      for (i64 at = 0; at < floats; at += kLanes) put(totals + at, get(totals + at) + get(acc + at));
    }
    writer.write({totals, stride}, 0, split, 0, tap_count(job.image), channels.first, channels.count);
  });
}
