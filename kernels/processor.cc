// Which of the libraries this processor can run. This one is built for any processor.

// Their names, the best first.
extern "C" __attribute__((visibility("default"))) const char* fnn_instruction_sets() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "";
  return __builtin_cpu_supports("avx512f") ? "avx512 avx2" : "avx2";
#else
  return "neon";
#endif
}
