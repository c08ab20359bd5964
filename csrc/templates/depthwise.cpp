// Convolutions in which each channel keeps to itself. Channels fill the lanes, and a few pixels share each weight.
#include "output.h"

namespace {

constexpr int kPixels = 6;
constexpr int kAddresses = kLanes / 2;  // in a vector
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
    const auto apart = ramp<i64, kAddresses>() * (x.step * x.stride * i64(sizeof(T)));
    for (i64 u = 0, row = top; u < y.taps; ++u, row += y.dilation)
      for (i64 v = 0, column = left; v < x.taps; ++v, column += x.dilation, ++sources)
        UNROLLED for (int at = 0; at < kPixels; at += kAddresses) {
          const i64 first = i64(start + row * y.stride + (column + at * x.step) * x.stride);
          store((i64*)sources->of + at, holds(y, row) ? apart + first : splat<i64, kAddresses>(i64(zeros)), kAddresses);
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

// The two methods below compute a few pixels at a time. `move_to` takes at most so many from `pixel` on, and gives
// their number. `convolve` writes one or two vectors of their channels, and may write rows past the last pixel.

// For any window: each tap of each pixel is loaded.
template <class T>
class Direct {
 public:
  static constexpr int pixels = kPixels;

  Direct(const Depthwise& job, const T* data, Range channels)
      : image_(job.image), data_(data + channels.first), channels_(channels.count), taps_(tap_count(job.image)) {
    const Axis &y = job.other.y, &x = job.other.x;
    for (i64 tap = 0; tap < taps_; ++tap)
      weights_[tap] = static_cast<const T*>(job.other.data) + channels.first +
                      (tap / x.taps * y.dilation + y.origin) * y.stride +
                      (tap % x.taps * x.dilation + x.origin) * x.stride;
  }

  i64 move_to(Pixel& pixel, i64 most) {
    const i64 count = min(most, pixels);
    locate(image_, data_, pixel, count, sources_);
    return count;
  }

  void convolve(i64 channel, float* to, i64 stride) const {
    if (channel + 2 * kLanes <= channels_) return convolve_vectors<2>(channel, Constant<kLanes>{}, to, stride);
    each_vector(channels_ - channel,
                [&](i64 rest, auto used) { convolve_vectors<1>(channel + rest, used, to, stride); });
  }

 private:
  template <int Vectors, class Used>
  void convolve_vectors(i64 channel, Used used, float* to, i64 stride) const {
    Vector acc[pixels][Vectors];
    UNROLLED for (int at = 0; at < pixels; ++at) UNROLLED for (int v = 0; v < Vectors; ++v) acc[at][v] = Vector{};
    for (i64 tap = 0; tap < taps_; ++tap) {
      Vector weight[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) weight[v] = load<kLanes>(weights_[tap] + channel + v * kLanes, used);
      UNROLLED for (int at = 0; at < pixels; ++at) UNROLLED for (int v = 0; v < Vectors; ++v) {
        acc[at][v] += load<kLanes>(sources_[tap][at] + channel + v * kLanes, used) * weight[v];
      }
    }
    UNROLLED for (int at = 0; at < pixels; ++at) UNROLLED for (int v = 0; v < Vectors; ++v) {
      put(to + at * stride + channel + v * kLanes, acc[at][v]);
    }
  }

  const Operand& image_;
  const T* const data_;
  const i64 channels_, taps_;
  const T* weights_[kMaxDepthwiseTaps];
  Sources<T> sources_[kMaxDepthwiseTaps];
};

// The axis with its taps in the opposite order.
INLINE Axis reversed(Axis axis) {
  axis.origin += (axis.taps - 1) * axis.dilation;
  axis.dilation = -axis.dilation;
  return axis;
}

// For neighbours in a line, whose windows overlap: each input is loaded once, for all the pixels that use it.
template <class T, int Taps, int Step>
class Sliding {
 public:
  static constexpr int pixels = 8;
  static constexpr i64 kMaxLines = 16;

  static bool suits(const Operand& image, Range channels) {
    const Axis& x = image.x;
    return x.taps == Taps && x.step == Step && x.dilation * x.dilation == 1 && image.y.taps <= kMaxLines &&
           2 * x.pixels >= pixels && channels.count >= kLanes;
  }

  Sliding(const Depthwise& job, const T* data, Range channels)
      : image_(job.image), data_(data + channels.first), channels_(channels.count) {
    const bool is_backward = image_.x.dilation < 0;
    const Axis &y = job.other.y, x = is_backward ? reversed(job.other.x) : job.other.x;
    origin_ = is_backward ? reversed(image_.x).origin : image_.x.origin;
    weights_ = static_cast<const T*>(job.other.data) + channels.first + y.origin * y.stride + x.origin * x.stride;
    weights_down_ = y.dilation * y.stride;
    weights_across_ = x.dilation * x.stride;
  }

  i64 move_to(Pixel& pixel, i64 most) {
    const Axis y = image_.y, x = image_.x;
    const i64 top = pixel.y * y.step + y.origin, left = pixel.x * Step + origin_, apart = x.stride * sizeof(T);
    const auto zeros = splat<i64, kAddresses>(i64(kZeros));
    auto offsets = (ramp<i64, kAddresses>() + left) * apart;
    for (int at = 0; at < kSpan; at += kAddresses, offsets += kAddresses * apart) {
      const auto columns = ramp<i64, kAddresses>() + (left + at);
      const auto is_inside = (columns >= 0) & (columns < x.size);
      for (i64 u = 0, row = top; u < y.taps; ++u, row += y.dilation) {
        const i64 line = i64(data_ + pixel.image * image_.image_stride + row * y.stride);
        store((i64*)sources_[u] + at, holds(y, row) ? (is_inside ? offsets + line : zeros) : zeros, kAddresses);
      }
    }
    const i64 count = min(min(most, pixels), x.pixels - pixel.x);
    pixel.advance(count);
    return count;
  }

  // A last, partial vector overlaps the one before it.
  void convolve(i64 channel, float* to, i64 stride) const {
    for (const i64 end = min(channel + 2 * kLanes, channels_); channel < end; channel += kLanes)
      convolve_vector(min(channel, channels_ - kLanes), to, stride);
  }

 private:
  static constexpr int kSpan = (pixels - 1) * Step + Taps;

  void convolve_vector(i64 channel, float* to, i64 stride) const {
    Vector acc[pixels];
    UNROLLED for (int at = 0; at < pixels; ++at) acc[at] = Vector{};
    const T* weights = weights_ + channel;
    for (i64 u = 0; u < image_.y.taps; ++u, weights += weights_down_) {
      Vector weight[Taps];
      UNROLLED for (int v = 0; v < Taps; ++v) weight[v] = load<kLanes>(weights + v * weights_across_, kLanes);
      _Pragma("GCC unroll 32") for (int column = 0; column < kSpan; ++column) {
        const Vector input = load<kLanes>(sources_[u][column] + channel, kLanes);
        UNROLLED for (int at = 0; at < pixels; ++at) {
          if (const int v = column - at * Step; v >= 0 && v < Taps) acc[at] = accumulate(acc[at], input, weight[v]);
        }
      }
    }
    UNROLLED for (int at = 0; at < pixels; ++at) put(to + at * stride + channel, acc[at]);
  }

  const Operand& image_;
  const T* const data_;
  const i64 channels_;
  const T* weights_;
  i64 origin_, weights_down_, weights_across_;
  const T* sources_[kMaxLines][kSpan + kAddresses];
};

template <class Method, class T>
void convolve_block(const Depthwise& job, const T* data, Range rows, Range channels, float* acc, Writer& writer) {
  const Operand& image = job.image;
  Method method(job, data, channels);
  const i64 stride = padded_stride(channels.count), steps = ceildiv(channels.count, 2 * kLanes);
  const i64 bytes = Method::pixels * min(image.y.step * image.x.step, 4) * image.x.stride * sizeof(T);
  const i64 pace = min(bytes / steps, 4096);  // bytes prefetched for each two vectors
  const i64 groups = max(kTileFloats / stride / Method::pixels, 1);
  Pixel pixel(rows.first, image.y.pixels, image.x.pixels);
  for (i64 first = rows.first, end = first + rows.count; first < end;) {
    TilePrefetcher output = writer.prefetcher(0, 0, {first, groups * Method::pixels}, channels, groups * steps);
    i64 count = 0;
    for (i64 group = 0; group < groups && first + count < end; ++group) {
      float* to = acc + count * stride;
      count += method.move_to(pixel, end - first - count);
      const char* ahead = unread(image, data, pixel);
      for (i64 channel = 0; channel < channels.count; channel += 2 * kLanes) {
        for (const char* stop = ahead + pace; ahead < stop; ahead += 64) __builtin_prefetch(ahead, 0, 2);
        output.advance();
        method.convolve(channel, to, stride);
      }
    }
    writer.write({acc, stride}, 0, 0, first, count, channels.first, channels.count);
    first += count;
  }
}

// Uses the first method that suits the job, or else the last.
template <class Method, class... Others, class T>
void convolve_by_first(const Depthwise& job, const T* data, Range rows, Range channels, float* acc, Writer& writer) {
  if constexpr (sizeof...(Others) > 0)
    if (!Method::suits(job.image, channels))
      return convolve_by_first<Others...>(job, data, rows, channels, acc, writer);
  convolve_block<Method>(job, data, rows, channels, acc, writer);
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
  const i64 width = job.image.x.pixels;
  const i64 row_unit = job.rows >= width * split_k ? max(width, 1) : kPixels;  // whole lines, if there are enough
  each_task(job, split_k * blocks, thread, count, [&](i64 task) {
    typed(job.image.data, job.image.type, [&](auto* data) {
      const i64 split = task / blocks;
      body(data, split, piece(job.rows, split, split_k, row_unit), piece(job.channels, task % blocks, blocks, unit));
    });
  });
}

static_assert(2 * kMaxDepthwiseTaps * (kMaxChannels + 2 * kLine) <= kWorkspaceFloats);

}  // namespace

TEMPLATE(depthwise) {
  Depthwise& job = *reinterpret_cast<Depthwise*>(arguments);
  Writer writer(job.output);
  each_block(job, 8 * count, thread, count, [&]<class T>(const T* data, i64, Range rows, Range channels) {
    if (rows.count == 0) return;
    convolve_by_first<Sliding<T, 3, 1>, Sliding<T, 5, 1>, Sliding<T, 7, 1>, Sliding<T, 5, 2>, Direct<T>>(
        job, data, rows, channels, workspace_of(job, thread), writer);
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
