// Runs the kernels without JAX, under an emulator or the sanitizers, on three threads.
//
// The argument names an instruction set. Each request on standard input is seven int64 (format, rows, columns, tokens,
// misalignment, rounded, transposed), then x, the codes and the scales; y goes to standard output. With a second
// argument there are no requests: the other kernels run on made-up values of odd sizes, and their results go there.
#include <cstdio>
#include <cstring>
#include <vector>

#include "instruction_set.h"

using Floats = std::vector<float>;

template <class T>
std::vector<T> Read(int64_t count, int64_t lead = 0) {
  std::vector<T> values(lead + count);  // and no longer, so that a read past the end is caught
  if (count) values.resize(lead + fread(values.data() + lead, sizeof(T), count, stdin));
  return values;
}

void Write(const Floats& values) { fwrite(values.data(), sizeof(float), values.size(), stdout); }

void MultiplyRequests(const k3::InstructionSet& isa) {
  for (std::vector<int64_t> sizes; (sizes = Read<int64_t>(7)).size() == 7;) {
    k3::Matrix w = {static_cast<k3::Format>(sizes[0]), nullptr, nullptr, sizes[1], sizes[2]};
    const bool transposed = sizes[6];
    const auto x = Read<float>(sizes[3] * (transposed ? w.rows : w.columns));
    const auto codes = Read<uint8_t>(k3::CodeBytes(w), sizes[4]), scales = Read<uint8_t>(k3::ScaleBytes(w), sizes[4]);
    w.codes = codes.data() + sizes[4], w.scales = scales.data() + sizes[4];
    Floats y(sizes[3] * (transposed ? w.columns : w.rows));
    float* result = y.data();
    if (transposed) k3::MultiplyTransposed(isa, x.data(), sizes[3], sizes[5], w, result);
    else k3::Multiply(isa, x.data(), sizes[3], sizes[5], &w, &result, 1);
    Write(y);
  }
}

// From `low` to `low + 1`.
Floats MadeUp(int64_t count, float low = -0.5f) {
  static uint32_t state = 1;
  Floats values(count);
  for (float& value : values) value = low + ((state = state * 1664525 + 1013904223) >> 8) / 16777216.0f;
  return values;
}

k3::Matrix Over(const Floats& values, int64_t columns) {
  return {k3::kF32, reinterpret_cast<const uint8_t*>(values.data()), nullptr, int64_t(values.size()) / columns,
          columns};
}

void RunOthers(const k3::InstructionSet& isa, int64_t tokens, int64_t heads, int64_t size) {
  const int64_t rows = tokens * heads, value_size = size - 2;
  const Floats x = MadeUp(rows * size), other = MadeUp(2 * rows * size), vector = MadeUp(size);
  Floats y(rows * size), values(rows * value_size), memory = MadeUp(heads * size * value_size);
  k3::RmsNorm(isa, x.data(), rows, size, vector.data(), 1e-5f, y.data());
  Write(y);
  k3::Blend(isa, {other.data(), false}, 2, {x.data(), false}, rows, size, vector.data(), 1e-5f, y.data());
  Write(y);
  const Floats taps = MadeUp(4 * heads * size), history = MadeUp(3 * heads * size);
  k3::Convolve(isa, {taps.data(), history.data(), heads * size, 4}, x.data(), tokens, y.data());
  Write(y);

  const Floats value = MadeUp(values.size()), decay = MadeUp(x.size(), -1), strength = MadeUp(rows, 0);
  const k3::DeltaTerms terms = {x.data(), other.data(), value.data(), decay.data(), strength.data(),
                                tokens,   heads,        size,         value_size};
  Floats of_memory(memory.size()), of_query(x.size()), of_key(x.size()), of_decay(x.size()), of_strength(rows);
  k3::DeltaRuleGradient(isa, terms, memory.data(),
                        {memory.data(), value.data(), of_memory.data(), of_query.data(), of_key.data(), values.data(),
                         of_decay.data(), of_strength.data()});
  Write(of_memory), Write(of_query), Write(of_key), Write(values), Write(of_decay), Write(of_strength);
  k3::DeltaRule(isa, terms, memory.data(), memory.data(), values.data());
  Write(memory), Write(values);

  const Floats keys = MadeUp((300 + tokens) * size);
  std::vector<int32_t> spans;
  for (int32_t token = 0; token < tokens; ++token) spans.insert(spans.end(), {0, 301 + token});
  k3::Attend(isa, {x.data(), {keys.data(), false}, heads, size, value_size}, spans.data(), tokens, values.data());
  Write(values);
  std::vector<int32_t> kept(tokens * 70);
  k3::ChooseKeys(isa, {x.data(), other.data(), {keys.data(), false}, heads, size}, spans.data(), tokens, 70, kept.data());
  for (int32_t token = 0; token < tokens; ++token) spans[2 * token + 1] = 70;
  k3::Attend(isa, {x.data(), {keys.data(), false}, heads, size, value_size, kept.data(), 70}, spans.data(), tokens,
             values.data());
  Write(values);

  const Floats by_head = MadeUp(heads * (value_size + 1) * size);
  k3::MultiplyByHead(isa, x.data(), tokens, Over(by_head, size), {heads, 1, value_size}, false, values.data());
  k3::MultiplyByHead(isa, values.data(), tokens, Over(by_head, size), {heads, 1, value_size}, true, y.data());
  Write(y);
  k3::MultiplyTransposed(isa, values.data(), tokens, false, Over(MadeUp(heads * value_size * size), size), y.data());
  Write(y);

  const Floats gate = MadeUp(19 * size), up = MadeUp(19 * size), down = MadeUp(19 * size), weights = MadeUp(2 * rows);
  std::vector<int32_t> chosen(2 * rows);
  for (int64_t i = 0; i < 2 * rows; ++i) chosen[i] = i % rows;
  const k3::Expert experts[] = {{Over(gate, size), Over(up, size), Over(down, 19), 0, rows},
                                {Over(up, size), Over(gate, size), Over(down, 19), rows, rows}};
  Floats norms(2 * rows);
  k3::ApplyExperts(isa, x.data(), false, experts, 2, {4, 25}, {chosen.data(), chosen.data(), weights.data()}, y.data(),
                   norms.data());
  Write(y), Write(norms);

  const k3::Grid grids[] = {{k3::Grid::kIntegers, 3, 32}, {k3::Grid::kE4M3, 448, 0}, {k3::Grid::kE2M1, 6, 32}};
  for (const k3::Grid& grid : grids) {
    k3::Simulate(isa, Over(x, size), grid, y.data());
    Write(y);
    k3::Expert expert = experts[0];
    expert.gate.grid = expert.up.grid = expert.down.grid = grid;
    k3::ApplyExperts(isa, x.data(), false, &expert, 1, {4, 25}, {chosen.data(), chosen.data(), weights.data()},
                     y.data(), nullptr);
    Write(y);
  }
  for (const k3::Format format : {k3::kInt8, k3::kMXFP4}) {
    const k3::Matrix packed = {format, nullptr, nullptr, rows, format == k3::kInt8 ? size : 64};
    std::vector<uint8_t> codes(k3::CodeBytes(packed)), scales(k3::ScaleBytes(packed));
    k3::Quantize(isa, Over(MadeUp(rows * packed.columns), packed.columns), format, codes.data(), scales.data());
    Write(Floats(codes.begin(), codes.end())), Write(Floats(scales.begin(), scales.end()));
  }
}

int main(int argc, char** argv) {
  k3::SetThreads(3);
  const k3::InstructionSet* isa = nullptr;
  for (int n = 0; k3::Supported(n); ++n) isa = strcmp(k3::Supported(n)->name, argv[1]) ? isa : k3::Supported(n);
#ifdef EMULATED_TILES
  const k3::InstructionSet emulated = strcmp(argv[1], "amx") ? *isa : k3::Amx();
  isa = &emulated;
#endif
  if (argc == 2) return MultiplyRequests(*isa), 0;
  RunOthers(*isa, 1, 1, 3);
  RunOthers(*isa, 3, 5, 34);
  RunOthers(*isa, 17, 35, 71);
}
