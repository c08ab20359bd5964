// Attention for a few queries over many keys, as in decoding, where reading the keys and values sets the speed.
//
// The queries of all the heads that share a key head are the rows of one task, so each key and value is read once,
// where it lies. If that gives too few tasks, the keys are split as well (flash-decoding), and the thread that finishes
// last merges the parts.
#include "job.h"
#include "streaming.h"

TEMPLATE(attention);

namespace {

constexpr i64 kBlock = 96;        // keys
constexpr i64 kMinPartKeys = 96;  // in a part of split keys
constexpr int kTileRows = 4;
constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T* row_of(const Heads& heads, i64 batch, i64 head, i64 position) {
  return static_cast<T*>(heads.data) + batch * heads.batch_stride + head * heads.head_stride + position * heads.stride;
}

INLINE float finite_or_zero(float peak) { return peak == -kInfinity ? 0 : peak; }
INLINE float exp_of(float x) { return normal_exp(broadcast(x))[0]; }

// The online softmax of one query. The weighted sum of the values follows it in memory, in the order of their pairs.
struct alignas(64) Softmax {
  float peak, sum;
  float* values() { return reinterpret_cast<float*>(this + 1); }
};
static_assert(sizeof(Softmax) / sizeof(float) + kPairLanes <= kDecodingPadding);

// The rows of a block of keys or values.
template <class T>
struct Rows {
  const T* data;
  i64 stride, count, width;
  const T* row(i64 index) const { return data + index * stride; }
};

// Prefetches the next block while this one is multiplied, at the same pace. It stands still unless the rows are dense.
template <class T>
struct Lookahead {
  Lookahead(Rows<T> rows, bool is_wanted) : next(rows.data), pace(is_wanted && rows.stride == rows.width ? ~0 : 0) {}

  template <int Pairs>
  __attribute__((always_inline)) void advance() {
    UNROLLED for (u64 at = 0; at < Pairs * kPairLanes; at += 64 / sizeof(T)) __builtin_prefetch(next + at);
    next += Pairs * kPairLanes & pace;
  }

  const T* next;
  const i64 pace;
};

// The products of `Count` queries with some keys. It writes them four at a time.
template <int Count, class T>
__attribute__((noinline)) void multiply_keys(Block queries, Rows<T> keys, Lookahead<T> ahead, float* scores) {
  for (i64 first = 0; first < keys.count; first += 4) {
    Strip begun[2][Count];
    UNROLLED for (int half = 0; half < 2; ++half) {
      const i64 key = first + 2 * half, last = keys.count - 1;
      const T* rows[2] = {keys.row(min(key, last)), keys.row(min(key + 1, last))};
      Vector acc[Count][2];
      UNROLLED for (int row = 0; row < Count; ++row) acc[row][0] = acc[row][1] = Vector{};
      each_pair(keys.width, [&](i64 at, auto used) __attribute__((always_inline)) {
        ahead.template advance<2>();
        const Pair pairs[2] = {load_pair(rows[0] + at, used), load_pair(rows[1] + at, used)};
        UNROLLED for (int row = 0; row < Count; ++row) {
          const Pair query = load_pair(queries.from(row, at).data, Constant<kPairLanes>{});
          UNROLLED for (int s = 0; s < 2; ++s) acc[row][s] =
              accumulate(accumulate(acc[row][s], query.first, pairs[s].first), query.second, pairs[s].second);
        }
      });
      UNROLLED for (int row = 0; row < Count; ++row) begun[half][row] = begin_sums(acc[row][0], acc[row][1]);
    }
    UNROLLED for (int row = 0; row < Count; ++row)
        store(scores + row * kBlock + first, finish_sums(begun[0][row], begun[1][row]), 4);
  }
}

// Shrinks the weighted sums of `Count` queries, and adds some more values to them.
template <int Count, class T>
__attribute__((noinline)) void add_values(const float* weights, Rows<T> values, Lookahead<T> ahead,
                                          const float* shrinks, float* sums, i64 sums_stride) {
  auto add = [&]<int Pairs>(i64 at, Constant<Pairs>, auto used) __attribute__((always_inline)) {
    Vector acc[Count][2 * Pairs];
    UNROLLED for (int row = 0; row < Count; ++row) UNROLLED for (Vector& sum : acc[row]) sum = Vector{};
    for (i64 key = 0; key < values.count; ++key) {
      ahead.template advance<Pairs>();
      UNROLLED for (int s = 0; s < Pairs; ++s) {
        const Pair pair = load_pair(values.row(key) + at + s * kPairLanes, used);
        UNROLLED for (int row = 0; row < Count; ++row) {
          const Vector weight = broadcast(weights[row * kBlock + key]);
          acc[row][2 * s] = accumulate(acc[row][2 * s], weight, pair.first);
          acc[row][2 * s + 1] = accumulate(acc[row][2 * s + 1], weight, pair.second);
        }
        asm("" ::: "memory");  // the weights are loaded again, since holding them would spill the sums
      }
    }
    UNROLLED for (int row = 0; row < Count; ++row) UNROLLED for (int s = 0; s < 2 * Pairs; ++s) {
      float* to = sums + row * sums_stride + at + s * kLanes;
      put(to, get(to) * shrinks[row] + acc[row][s]);
    }
  };
  i64 done = 0;
  if constexpr (Count < 4 || kLanes == 16)  // so there are registers for two pairs
    for (; done + 2 * kPairLanes <= values.width; done += 2 * kPairLanes)
      add(done, Constant<2>{}, Constant<kPairLanes>{});
  each_pair(values.width - done, [&](i64 at, auto used) { add(done + at, Constant<1>{}, used); });
}

// Turns one query's scores into weights, and gives the factor by which its earlier weights must shrink.
float update_softmax(Softmax& softmax, float* scores, i64 count) {
  Vector peaks = broadcast(softmax.peak), sums{};
  for (i64 at = 0; at < count; at += kLanes) peaks = at_least(peaks, get(scores + at));  // the sum keeps a NaN
  const float peak = across_lanes(peaks, [](auto a, auto b) { return a < b ? b : a; })[0];
  const float shift = finite_or_zero(peak), shrink = exp_of(softmax.peak - shift);
  for (i64 at = 0; at < count; at += kLanes) {
    const Vector weights = normal_exp(get(scores + at) - shift);
    put(scores + at, weights);
    sums += weights;
  }
  softmax = {peak, softmax.sum * shrink + sum_of_lanes(sums)};
  return shrink;
}

// A job, cut into groups of rows that share their keys, and each group into parts of the keys. The cuts follow the
// shapes alone, so the result does not depend on the number of threads.
template <class T>
class Decoder {
 public:
  explicit Decoder(DecodingAttention& job)
      : job_(job),
        keys_(job.causal ? min(job.keys, job.queries) : job.keys),
        sharers_(job.heads / job.key_heads),
        chunks_(ceildiv(sharers_ * job.queries, kMaxDecodingRows)),
        groups_(job.batches * job.key_heads * chunks_),
        stride_(round_up(job.width, kPairLanes) + sizeof(Softmax) / sizeof(float)) {
    while (2 * parts_ * groups_ <= kMaxDecodingParts && 2 * parts_ * kMinPartKeys <= keys_) parts_ *= 2;
  }

  void run(i64 thread, i64 count) {
    float* workspace = workspace_of(job_, thread);
    const i64 tasks = groups_ * parts_;
    i64 done = 0;
    each_task(job_, tasks, thread, count, [&](i64 task) {
      const Group group = group_at(task / parts_);
      float* states = parts_ > 1 ? shared_states(task) : workspace;
      attend(group, piece(keys_, task % parts_, parts_, 4), states, workspace + kMaxDecodingRows * stride_);
      if (parts_ == 1) merge(group, states);
      ++done;
    });
    if (parts_ == 1 || done == 0 || __atomic_add_fetch(&job_.finished, done, __ATOMIC_ACQ_REL) < tasks) return;
    for (i64 group = 0; group < groups_; ++group) merge(group_at(group), shared_states(group * parts_));
  }

 private:
  struct Group {
    i64 batch, key_head;
    Range rows;  // among the pairs of a query and a head that shares the key head
  };

  Group group_at(i64 index) const {
    return {.batch = index / chunks_ / job_.key_heads,
            .key_head = index / chunks_ % job_.key_heads,
            .rows = piece(sharers_ * job_.queries, index % chunks_, chunks_, 1)};
  }

  i64 query_of(const Group& group, i64 row) const { return (group.rows.first + row) / sharers_; }

  template <class Element>
  Element* place(const Heads& heads, const Group& group, i64 row) const {
    const i64 head = group.key_head * sharers_ + (group.rows.first + row) % sharers_;
    return row_of<Element>(heads, group.batch, head, query_of(group, row));
  }

  float* shared_states(i64 task) const { return job_.parts + task * kMaxDecodingRows * stride_; }
  Softmax& softmax(float* states, i64 row) const { return *reinterpret_cast<Softmax*>(states + row * stride_); }

  void attend(const Group& group, Range keys, float* states, float* scores) const {
    const i64 rows = group.rows.count, width = job_.width;
    float* queries = scores + kMaxDecodingRows * kBlock;
    for (i64 row = 0; row < rows; ++row) {
      stage_pairs(place<T>(job_.query, group, row), width, queries + row * stride_);
      fill_row(states + row * stride_, stride_, 0);
      softmax(states, row).peak = -kInfinity;
    }
    for (i64 first = keys.first, end = first + keys.count; first < end; first += kBlock) {
      const i64 count = min(kBlock, end - first);
      auto block_of = [&](const Heads& heads, i64 start) {
        return Rows<T>{row_of<T>(heads, group.batch, group.key_head, start), heads.stride, count, width};
      };
      each_tile<kTileRows>(rows, [&](i64 row, auto tile) {
        const Lookahead ahead(block_of(job_.value, first), row == 0);
        multiply_keys<tile>({queries + row * stride_, stride_}, block_of(job_.key, first), ahead,
                            scores + row * kBlock);
      });
      float shrinks[kMaxDecodingRows];
      for (i64 row = 0; row < rows; ++row) {
        scale_and_mask(group, row, {first, count}, scores + row * kBlock);
        shrinks[row] = update_softmax(softmax(states, row), scores + row * kBlock, count);
      }
      each_tile<kTileRows>(rows, [&](i64 row, auto tile) {
        const Lookahead ahead(block_of(job_.key, first + count), row == 0);
        add_values<tile>(scores + row * kBlock, block_of(job_.value, first), ahead, shrinks + row,
                         softmax(states, row).values(), stride_);
      });
    }
  }

  // The lanes past the last key are masked too.
  void scale_and_mask(const Group& group, i64 row, Range keys, float* scores) const {
    float mask[kBlock];
    if (job_.mask.data)
      typed(job_.mask.data, job_.mask.type, [&]<class Element>(const Element*) {
        copy_row(place<Element>(job_.mask, group, row) + keys.first, keys.count, mask);
      });
    const i64 seen = job_.causal ? min(keys.count, query_of(group, row) + 1 - keys.first) : keys.count;
    const Vector scale = broadcast(job_.scale);
    for (i64 at = 0; at < keys.count; at += kLanes) {
      const Vector score = get(scores + at) * scale + (job_.mask.data ? get(mask + at) : Vector{});
      put(scores + at, where(first_lanes<kLanes>(seen - at), score, broadcast(-kInfinity)));
    }
  }

  // Writes a group's results, from the states of all its parts.
  void merge(const Group& group, float* states) const {
    for (i64 row = 0; row < group.rows.count; ++row) {
      auto part = [&](i64 index) -> Softmax& { return softmax(states, index * kMaxDecodingRows + row); };
      float peak = -kInfinity, sum = 0, values[kMaxHeadWidth];
      for (i64 index = 0; index < parts_; ++index) peak = peak < part(index).peak ? part(index).peak : peak;
      peak = finite_or_zero(peak);
      const i64 width = round_up(job_.width, kPairLanes);
      fill_row(values, width, 0);
      for (i64 index = 0; index < parts_; ++index) {
        const float shrink = exp_of(part(index).peak - peak);
        sum += part(index).sum * shrink;
        for (i64 at = 0; at < width; at += kLanes)
          put(values + at, get(values + at) + get(part(index).values() + at) * shrink);
      }
      if (sum == 0) sum = 1;  // a query that sees nothing gets zeros
      for (i64 at = 0; at < width; at += kLanes) put(values + at, get(values + at) / sum);
      float in_order[kMaxHeadWidth];
      for (i64 at = 0; at < job_.width; ++at) in_order[at] = values[place_in_pairs<T>(at)];
      store_row(in_order, job_.width, place<T>(job_.result, group, row));
      *place<float>(job_.log_sums, group, row) = peak + log(broadcast(sum))[0];
    }
  }

  DecodingAttention& job_;
  const i64 keys_, sharers_, chunks_, groups_;
  const i64 stride_;  // between the rows of states, and of staged queries
  i64 parts_ = 1;
};

}  // namespace

TEMPLATE(decoding_attention) {
  DecodingAttention& job = *reinterpret_cast<DecodingAttention*>(arguments);
  if (job.queries > kMaxDecodingQueries) return attention(arguments, thread, count);
  typed(job.key.data, job.key.type, [&]<class T>(const T*) { Decoder<T>(job).run(thread, count); });
}
