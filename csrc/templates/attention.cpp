// Scaled dot-product attention with an online softmax, and its gradients.
//
// Scores are held transposed, a row for each key and a lane for each query. The softmax then needs no sums across
// lanes, and keys and values need no packing. The softmax and all sums are in float32.
#include "job.h"
#include "pairs.h"
#include "small_gemm.h"
#include "transpose.h"

namespace {

constexpr i64 kKeys = 96, kQueries = 128;
constexpr float kInfinity = __builtin_inff();

INLINE i64 offset_in(const Heads& heads, i64 batch, i64 head, i64 position) {
  return batch * heads.batch_stride + head * heads.head_stride + position * heads.stride;
}

INLINE float* floats_at(const Heads& heads, i64 batch, i64 head, i64 position) {
  return static_cast<float*>(heads.data) + offset_in(heads, batch, head, position);
}

// Whether the block mask leaves any of these scores unmasked.
inline bool sees(const FlexAttention& job, i64 batch, i64 head, Range queries, Range keys) {
  for (i64 row = queries.first / kFlexBlock; row * kFlexBlock < queries.first + queries.count; ++row)
    for (i64 column = keys.first / kFlexBlock; column * kFlexBlock < keys.first + keys.count; ++column)
      if (static_cast<const char*>(job.visible.data)[offset_in(job.visible, batch, head, row) + column]) return true;
  return false;
}

// Hands out a thread's workspace.
class Space {
 public:
  explicit Space(float* start) : next_(start) {}
  float* take(i64 floats) {
    float* start = next_;
    next_ += padded_stride(floats);
    return start;
  }

 private:
  float* next_;
};

// Products of blocks of float32, on the job's micro-kernel.
//
// The bfloat16 dot product needs its operands in pairs along k. Those go to `room`, which may be the block's own, and
// which keeps its strides. The float32 micro-kernel takes a block as it is.
class Products {
 public:
  explicit Products(i64 microkernel) : kernel_(small_gemm_of(microkernel)), kr_(microkernel == kFloat32Row ? 1 : 2) {}

  // `T` is `rounded_float` for what attention has computed itself. ATen's bfloat16 attention rounds that too.
  template <class T = float>
  Block as_a(Block a, i64 rows, i64 k, float* room) const {
    if (kr_ == 1) return a;
    const T* data = reinterpret_cast<const T*>(a.data);
    if (a.step == 1)
      pair_columns(data, a.stride, rows, k, room, a.stride);
    else
      pair_rows(data, a.step, k, rows, room, a.step);
    return {room, a.stride, a.step};
  }

  template <class T = float>
  Block as_b(Block b, i64 k, i64 columns, float* room) const {
    return as_a<T>(b.transposed(), columns, k, room).transposed();
  }

  // Like `small_gemm`. It may leave out the first `zeros` terms of each sum.
  void multiply(Block a, Block b, i64 rows, i64 columns, i64 k, float* to, i64 to_stride, Update update,
                i64 zeros = 0) const {
    const i64 first = kr_ == 1 ? zeros : zeros / 2, end = kr_ == 1 ? k : ceildiv(k, 2);
    kernel_(a.from(0, first), b.from(first, 0), rows, columns, end - first, to, to_stride, update);
  }

 private:
  const SmallGemm kernel_;
  const i64 kr_;
};

// What the forward and the backward both do, for a block of queries and a block of keys.
struct Scores {
  Scores(const Attention& job, Space& space)
      : job(job),
        products(job.microkernel),
        stride(padded_stride(job.width)),
        stage(space.take(max(kQueries * stride, kNr * padded_stride(kKeys)))),
        query_panels(space.take(kQueries * job.width)),
        key_rows(space.take(kKeys * stride)),
        key_pairs(space.take(kKeys * stride)),
        value_rows(space.take(kKeys * stride)),
        mask_panel(space.take(kKeys * kNr)) {}

  Block read(const Heads& from, i64 head, Range positions, float* to) const {
    typed(from.data, from.type, [&](auto* data) {
      for (i64 at = 0; at < positions.count; ++at)
        copy_row(data + offset_in(from, batch, head, positions.first + at), job.width, to + at * stride);
    });
    return {to, stride};
  }

  // To [queries / kNr][feature][kNr], each panel as the B of a product.
  void pack(Block rows, float* panels) const {
    for (i64 at = 0; at < queries.count; at += kNr) {
      float* panel = panels + at * job.width;
      if (queries.count - at < kNr) fill_row(panel, kNr * job.width, 0);
      transpose(rows.from(at, 0), min(kNr, queries.count - at), job.width, panel, kNr);
      products.as_b({panel, kNr}, job.width, kNr, panel);
    }
  }

  void unpack(const float* panels, const Heads& to) const {
    for (i64 at = 0; at < queries.count; at += kNr) {
      const i64 count = min(kNr, queries.count - at);
      transpose({panels + at * job.width, kNr}, job.width, round_up(count, 4), stage, stride);
      typed(to.data, to.type, [&]<class T>(const T*) {
        for (i64 row = 0; row < count; ++row)
          store_row(stage + row * stride, job.width,
                    static_cast<T*>(to.data) + offset_in(to, batch, head, queries.first + at + row));
      });
    }
  }

  // Calls `body` with each block of keys that some query sees.
  template <class Body>
  void each_key_block(Body body) {
    const i64 end = job.causal ? min(job.keys, queries.first + queries.count) : job.keys;
    const i64 blocks = ceildiv(end, kKeys), key_head = head / (job.heads / job.key_heads);
    for (i64 block = 0; block < blocks; ++block) {
      keys = piece(end, block, blocks, kMr);
      if (flex && !sees(*flex, batch, head, queries, keys)) continue;
      key_operand = products.as_a(read(job.key, key_head, keys, key_rows), keys.count, job.width, key_pairs);
      read(job.value, key_head, keys, value_rows);
      body();
    }
  }

  // The scaled and masked scores of the panel of queries that starts at `at`. Gives the number of keys that matter.
  i64 compute(i64 at, float* scores, i64 scores_stride) const {
    const i64 first = queries.first + at, count = min(kNr, queries.count - at);
    const i64 seen = job.causal ? min(keys.count, first + count - keys.first) : keys.count;
    if (seen <= 0 || (flex && !sees(*flex, batch, head, {first, count}, keys))) return 0;
    products.multiply(key_operand, {query_panels + at * job.width, kNr}, seen, count, job.width, scores, scores_stride,
                      kAssign);
    if (flex) {
      // A tile of scores has no row step, so that field names the batch and the head.
      (*to_scores)(scores, scores_stride, keys, batch* job.heads + head, {first, count});
      return seen;
    }
    if (job.mask.data) read_mask(first, count, seen);
    const Vector scale = broadcast(job.scale);
    for (i64 lane = 0; lane < count; lane += kLanes)
      for (i64 key = 0; key < seen; ++key) {
        Vector score = get(scores + key * scores_stride + lane) * scale;
        if (job.mask.data) score += job.mask.stride ? get(mask_panel + key * kNr + lane) : broadcast(stage[key]);
        if (const i64 hidden = keys.first + key - first - lane; job.causal && hidden > 0)
          score = where(first_lanes<kLanes>(hidden), broadcast(-kInfinity), score);
        put(scores + key * scores_stride + lane, score);
      }
    return seen;
  }

  void read_mask(i64 first, i64 count, i64 seen) const {
    const i64 row_stride = padded_stride(kKeys);
    typed(job.mask.data, job.mask.type, [&](auto* data) {
      for (i64 row = 0; row < (job.mask.stride ? count : 1); ++row)
        copy_row(data + offset_in(job.mask, batch, head, first + row) + keys.first, seen, stage + row * row_stride);
    });
    if (!job.mask.stride) return;
    if (count % kLanes) fill_row(mask_panel, seen * kNr, 0);
    transpose({stage, row_stride}, count, seen, mask_panel, kNr);
  }

  const Attention& job;
  const Products products;
  const i64 stride;
  float *const stage, *const query_panels, *const key_rows, *const key_pairs, *const value_rows, *const mask_panel;
  i64 batch, head;
  Range queries, keys;
  Block key_operand;
  const FlexAttention* flex = nullptr;
  Caller* to_scores = nullptr;
};

INLINE Vector finite_or_zero(Vector peak) { return peak == -kInfinity ? Vector{} : peak; }

// Turns one vector of queries' scores into weights, and gives the factor by which earlier weights must shrink.
INLINE Vector update_softmax(float* scores, i64 seen, float* peaks, float* sums) {
  Vector peak = get(peaks), other = peak, sum{};
  for (i64 key = 0; key < seen; key += 2) {  // a NaN may be lost here, but not from the sum
    peak = at_least(peak, get(scores + key * kNr));
    other = at_least(other, get(scores + min(key + 1, seen - 1) * kNr));
  }
  peak = at_least(peak, other);
  const Vector shift = finite_or_zero(peak), shrink = normal_exp(get(peaks) - shift);
  for (i64 key = 0; key < seen; ++key) {
    const Vector weight = normal_exp(get(scores + key * kNr) - shift);
    put(scores + key * kNr, weight);
    sum += weight;
  }
  put(peaks, peak);
  put(sums, get(sums) * shrink + sum);
  return shrink;
}

void attend(Scores& block, Space space) {
  const Attention& job = block.job;
  const Products& products = block.products;
  const i64 width = job.width, count = block.queries.count;
  float *scores = space.take(kKeys * kNr), *results = space.take(kQueries * width);
  float *peaks = space.take(kQueries), *sums = space.take(kQueries);
  auto scale_results = [&](i64 at, Vector factor) {
    float* column = results + at / kNr * kNr * width + at % kNr;
    for (i64 feature = 0; feature < width; ++feature) put(column + feature * kNr, get(column + feature * kNr) * factor);
  };
  block.pack(block.read(job.query, block.head, block.queries, block.stage), block.query_panels);
  fill_row(peaks, kQueries, -kInfinity);
  fill_row(sums, kQueries, 0);
  if (block.flex) fill_row(results, round_up(count, kNr) * width, 0);  // the first keys may be left out
  block.each_key_block([&] {
    const Block values =
        products.as_a(Block{block.value_rows, block.stride}.transposed(), width, block.keys.count, block.value_rows);
    for (i64 at = 0; at < count; at += kNr) {
      const i64 seen = block.compute(at, scores, kNr), used = min(kNr, count - at);
      if (seen == 0) continue;
      for (i64 lane = 0; lane < used; lane += kLanes) {
        const Vector shrink = update_softmax(scores + lane, seen, peaks + at + lane, sums + at + lane);
        if (block.keys.first) scale_results(at + lane, shrink);
      }
      products.multiply(values, products.as_b<rounded_float>({scores, kNr}, seen, used, scores), width, used, seen,
                        results + at * width, kNr, block.keys.first ? kAccumulate : kAssign);
    }
  });
  for (i64 at = 0; at < count; at += kLanes) {
    const Vector sum = get(sums + at) == 0 ? broadcast(1) : get(sums + at);  // a query that sees nothing gets zeros
    scale_results(at, 1.f / sum);
    put(sums + at, finite_or_zero(get(peaks + at)) + log(sum));
  }
  block.unpack(results, job.result);
  for (i64 at = 0; at < count; ++at)
    *floats_at(job.log_sums, block.batch, block.head, block.queries.first + at) = sums[at];
}

// Gives the gradient of a block of queries, and adds their part to the gradients of the keys and values.
void differentiate(Scores& block, Space space) {
  const Attention& job = block.job;
  const i64 width = job.width, count = block.queries.count, stride = block.stride, wide = padded_stride(kQueries);
  const i64 batch = block.batch, head = block.head;
  const Products& products = block.products;
  float *weights = space.take(kKeys * wide), *grads = space.take(kKeys * wide), *part = space.take(kKeys * stride);
  float *gradient_panels = space.take(kQueries * width), *query_gradients = space.take(kQueries * width);
  float *log_sums = space.take(kQueries), *offsets = space.take(kQueries);
  float *query_rows = space.take(kQueries * stride), *gradient_rows = space.take(kQueries * stride);
  float* grad_pairs = space.take(kKeys * wide);
  Block queries = block.read(job.query, head, block.queries, query_rows);
  Block gradients = block.read(job.result_gradient, head, block.queries, gradient_rows);
  const Block results = block.read(job.result, head, block.queries, block.stage);
  block.pack(queries, block.query_panels);
  block.pack(gradients, gradient_panels);
  fill_row(log_sums, kQueries, 0);
  fill_row(offsets, kQueries, 0);
  for (i64 at = 0; at < count; ++at) {
    Vector sum{};
    for (i64 feature = 0; feature < width; feature += kLanes)
      sum += get(gradients.from(at, feature).data) * get(results.from(at, feature).data);
    offsets[at] = sum_of_lanes(sum);
    log_sums[at] = *floats_at(job.log_sums, batch, head, block.queries.first + at);
  }
  queries = products.as_b(queries, count, width, query_rows);
  gradients = products.as_b(gradients, count, width, gradient_rows);
  auto add_to = [&](const Heads& total, float* factors, Block b) {
    const Block a = products.as_a<rounded_float>({factors, wide}, block.keys.count, count, factors);
    for (i64 key = 0; key < block.keys.count; key += kMr) {
      const i64 rows = min(kMr, block.keys.count - key);
      const i64 unseen = job.causal ? max(block.keys.first + key - block.queries.first, 0) : 0;
      products.multiply(a.from(key, 0), b, rows, width, count, part, stride, kAssign, unseen);
      for (i64 row = 0; row < rows; ++row) {
        float* to = floats_at(total, batch, head / (job.heads / job.key_heads), block.keys.first + key + row);
        each_vector(width, [&](i64 at, auto used) {
          store(to + at, load<kLanes>(to + at, used) + get(part + row * stride + at), used);
        });
      }
    }
  };
  block.each_key_block([&] {
    const Block keys =
        products.as_a(Block{block.key_rows, stride}.transposed(), width, block.keys.count, block.key_rows);
    const Block values = products.as_a({block.value_rows, stride}, block.keys.count, width, block.value_rows);
    for (i64 at = 0; at < count; at += kNr) {
      const i64 seen = block.compute(at, weights + at, wide), used = min(kNr, count - at);
      for (i64 key = seen; key < min(seen + kMr, block.keys.count); ++key) {  // as far as `add_to` looks
        fill_row(weights + key * wide + at, kNr, 0);
        fill_row(grads + key * wide + at, kNr, 0);
      }
      if (seen == 0) continue;
      products.multiply(values, {gradient_panels + at * width, kNr}, seen, used, width, grads + at, wide, kAssign);
      for (i64 lane = at; lane < at + used; lane += kLanes)
        for (i64 place = lane; place < seen * wide; place += wide) {
          const Vector weight = normal_exp(get(weights + place) - get(log_sums + lane));
          put(weights + place, weight);
          put(grads + place, weight * (get(grads + place) - get(offsets + lane)) * float(job.scale));
        }
      products.multiply(keys, products.as_b<rounded_float>({grads + at, wide}, seen, used, grad_pairs), width, used,
                        seen, query_gradients + at * width, kNr, block.keys.first ? kAccumulate : kAssign);
    }
    add_to(job.value_gradient, weights, gradients);
    add_to(job.key_gradient, grads, queries);
  });
  block.unpack(query_gradients, job.query_gradient);
}

static_assert(kKeys % kMr == 0 && (6 * kQueries + 5 * kKeys + 100) * (kMaxHeadWidth + 2 * kLine) < kWorkspaceFloats);

void attend_all(Attention& job, i64 thread, i64 count, const FlexAttention* flex, Caller* to_scores) {
  Space space(workspace_of(job, thread));
  Scores block(job, space);
  block.flex = flex;
  block.to_scores = to_scores;
  const i64 blocks = ceildiv(job.queries, kQueries);
  each_task(job, job.batches * job.heads * blocks, thread, count, [&](i64 task) {
    block.batch = task / blocks / job.heads;
    block.head = task / blocks % job.heads;
    block.queries = piece(job.queries, blocks - 1 - task % blocks, blocks, kNr);  // the longest first
    attend(block, space);
  });
}

}  // namespace

TEMPLATE(attention) { attend_all(*reinterpret_cast<Attention*>(arguments), thread, count, nullptr, nullptr); }

TEMPLATE(flex_attention) {
  FlexAttention& job = *reinterpret_cast<FlexAttention*>(arguments);
  Caller to_scores(job.to_scores);
  attend_all(job, thread, count, &job, &to_scores);
}

// A task is all that one head of keys is used by, so no two add to the same gradient.
TEMPLATE(attention_backward) {
  Attention& job = *reinterpret_cast<Attention*>(arguments);
  Space space(workspace_of(job, thread));
  Scores block(job, space);
  const i64 blocks = ceildiv(job.queries, kQueries), group = job.heads / job.key_heads;
  each_task(job, job.batches * job.key_heads, thread, count, [&](i64 task) {
    const i64 key_head = task % job.key_heads;
    block.batch = task / job.key_heads;
    for (i64 key = 0; key < job.keys; ++key) {
      __builtin_memset(floats_at(job.key_gradient, block.batch, key_head, key), 0, job.width * sizeof(float));
      __builtin_memset(floats_at(job.value_gradient, block.batch, key_head, key), 0, job.width * sizeof(float));
    }
    for (i64 at = 0; at < group * blocks; ++at) {
      block.head = key_head * group + at / blocks;
      block.queries = piece(job.queries, at % blocks, blocks, kNr);
      differentiate(block, space);
    }
  });
}
