// Runs products without JAX, under an emulator or the sanitizers. Each request on standard input is five int64
// (format, rows, columns, tokens, misalignment), then x, the codes and the scales; y goes to standard output.
// The argument, if any, is the instruction set's place in this CPU's list.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "product.h"

struct Serial : k3::Executor {
  void Run(int64_t count, void (*task)(const void*, int64_t), const void* context) const override {
    for (int64_t i = 0; i < count; ++i) task(context, i);
  }
};

template <class T>
std::vector<T> Read(int64_t count, int64_t lead = 0) {
  std::vector<T> values(lead + count);  // and no longer, so that a read past the end is caught
  if (count) values.resize(lead + fread(values.data() + lead, sizeof(T), count, stdin));
  return values;
}

int main(int argc, char** argv) {
  const k3::InstructionSet& isa = *k3::Supported(argc > 1 ? atoi(argv[1]) : 0);
  fputs(isa.name, stderr);
  for (std::vector<int64_t> sizes; (sizes = Read<int64_t>(5)).size() == 5;) {
    k3::Matrix w = {static_cast<k3::Format>(sizes[0]), nullptr, nullptr, sizes[1], sizes[2]};
    const auto x = Read<float>(sizes[3] * w.columns);
    const auto codes = Read<uint8_t>(k3::CodeBytes(w), sizes[4]), scales = Read<uint8_t>(k3::ScaleBytes(w), sizes[4]);
    w.codes = codes.data() + sizes[4], w.scales = scales.data() + sizes[4];
    std::vector<float> y(sizes[3] * w.rows);
    k3::Multiply(isa, Serial(), w, x.data(), sizes[3], y.data());
    fwrite(y.data(), sizeof(float), y.size(), stdout);
  }
}
