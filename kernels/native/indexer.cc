// Choosing each token's keys for sparse attention: scoring them all, and then keeping the best.
#include <functional>

#include "instruction_set.h"
#include "threads.h"
#include "values.h"

namespace k3 {
namespace {

// A task scores a run of keys, which stays in the cache, for several tokens.
constexpr int64_t kRunKeys = 1024, kRunTokens = 8;
constexpr int64_t kMostScores = 1 << 22;  // held at once, unless a token for each thread has more

struct Token {
  int64_t number, first_key, keys;
  int64_t first_score;
};

void Score(const InstructionSet& isa, const Indexer& indexer, const Token& token, int64_t begin, float* scores) {
  const int64_t size = indexer.size, heads = indexer.heads, end = Min(token.keys, begin + kRunKeys);
  if (begin >= end) return;
  float* query = ThreadScratch((kSlab + kKeyBlock) * size + kKeyBlock * kSlab);
  float *widened = query + kSlab * size, *products = widened + kKeyBlock * size;
  std::fill(scores + begin, scores + end, 0.0f);
  for (int64_t head = 0; head < heads; head += kSlab) {
    float weights[kSlab] = {};
    std::copy_n(indexer.weights + token.number * heads + head, Min(kSlab, heads - head), weights);
    HeadsToLanes(indexer.query + token.number * heads * size, head, heads, size, query);
    for (int64_t key = begin; key < end; key += kKeyBlock) {
      const int64_t count = Min(kKeyBlock, end - key);
      const float* keys = Read(indexer.keys, (token.first_key + key) * size, count * size, widened);
      isa.rows.score_keys(query, weights, keys, count, size, scores + key, products);
    }
  }
}

// A higher score has the higher rank, and so has the lower of two places with one score. No sum from 0.0 is -0.0.
uint64_t RankOf(float score, uint32_t place) {
  const uint32_t bits = BitCast<uint32_t>(score);
  return uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~place;
}

// One walk over the scores. Whenever it holds twice as many as it needs, it drops the worse half.
void KeepBest(const float* scores, int64_t count, int64_t k, int32_t* kept) {
  std::vector<uint64_t> best;
  best.reserve(2 * k);
  uint64_t least = 0;
  const auto drop_the_worst = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end(), std::greater<>());
    best.resize(k);
    least = best.back();
  };
  for (int64_t place = 0; place < count; ++place) {
    const uint64_t rank = RankOf(scores[place], place);
    if (rank < least) continue;
    best.push_back(rank);
    if (static_cast<int64_t>(best.size()) == 2 * k) drop_the_worst();
  }
  drop_the_worst();
  for (int64_t n = 0; n < k; ++n) kept[n] = ~static_cast<uint32_t>(best[n]);
  std::sort(kept, kept + k);
}

}  // namespace

void ChooseKeys(const InstructionSet& isa, const Indexer& indexer, const int32_t* spans, int64_t tokens, int64_t k,
                int32_t* kept) {
  std::fill_n(kept, tokens * k, 0);
  int64_t longest = 0;
  for (int64_t number = 0; number < tokens; ++number) longest = std::max<int64_t>(longest, spans[2 * number + 1]);
  const int64_t room = Min(tokens * longest, std::max(kMostScores, Threads() * longest));
  const Floats scores = Allocate(room + 1);
  for (int64_t number = 0; number < tokens;) {
    std::vector<Token> batch;
    for (int64_t used = 0; number < tokens && used + spans[2 * number + 1] <= room; ++number) {
      if (spans[2 * number + 1] < k) continue;
      batch.push_back({number, spans[2 * number], spans[2 * number + 1], used});
      used += batch.back().keys;
    }
    const int64_t count = batch.size(), teams = CeilDiv(count, kRunTokens);
    ParallelFor(CeilDiv(longest, kRunKeys) * teams, [&](int64_t task) {
      for (int64_t n = task % teams * kRunTokens, stop = Min(count, n + kRunTokens); n < stop; ++n) {
        Score(isa, indexer, batch[n], task / teams * kRunKeys, scores.get() + batch[n].first_score);
      }
    });
    ParallelFor(count, [&](int64_t n) {
      KeepBest(scores.get() + batch[n].first_score, batch[n].keys, k, kept + batch[n].number * k);
    });
  }
}

}  // namespace k3
