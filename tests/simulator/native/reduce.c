// The arithmetic of a reduction, for NCCL's data types and operations.
#include <math.h>

#include "simulator.h"

// Both in the order of nccl.h.
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, TYPES };
enum { SUM, PRODUCT, MAX, MIN, AVERAGE, OPERATIONS };

size_t width_of(int type) {
  static const size_t WIDTHS[TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return type < TYPES ? WIDTHS[type] : 0;
}

bool is_known_operation(int operation) { return operation < OPERATIONS; }

// Written out, because gcc before version 12 has no 16-bit floats on x86.
static float from_float16(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                              : ldexpf(fraction, -24);
  return bits >> 15 ? -size : size;
}

static uint16_t to_float16(float value) {
  uint16_t sign = signbit(value) ? 0x8000 : 0;
  float size = fabsf(value);
  if (isnan(size)) return 0x7e00;
  if (size >= 65520) return sign | 0x7c00;
  int exponent = -13;  // that of the subnormal numbers
  if (size >= 0x1p-14f) frexpf(size, &exponent);
  return sign | (((exponent + 13) << 10) + (int)rintf(ldexpf(size, 11 - exponent)));
}

typedef union {
  float value;
  uint32_t bits;
} Float32;

static float from_bfloat16(uint16_t bits) { return (Float32){.bits = (uint32_t)bits << 16}.value; }

static uint16_t to_bfloat16(float value) {
  uint32_t bits = (Float32){.value = value}.bits;
  return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties go to even
}

// Calls ACTION(stored type, type to compute in, load, store) for the type in `type`.
#define FOR_TYPE(ACTION)                                                     \
  switch (type) {                                                            \
    case INT8: ACTION(int8_t, int, , ) break;                                \
    case UINT8: ACTION(uint8_t, int, , ) break;                              \
    case INT32: ACTION(int32_t, int64_t, , ) break;                          \
    case UINT32: ACTION(uint32_t, uint64_t, , ) break;                       \
    case INT64: ACTION(int64_t, int64_t, , ) break;                          \
    case UINT64: ACTION(uint64_t, uint64_t, , ) break;                       \
    case FLOAT16: ACTION(uint16_t, float, from_float16, to_float16) break;   \
    case FLOAT32: ACTION(float, float, , ) break;                            \
    case FLOAT64: ACTION(double, double, , ) break;                          \
    case BFLOAT16: ACTION(uint16_t, float, from_bfloat16, to_bfloat16) break; \
  }

// MAX and MIN ignore a NaN, as CUDA's fmax and fmin do.
#define COMBINE(Stored, Wide, load, store)                                   \
  for (size_t i = 0; i < bytes / sizeof(Stored); i++) {                      \
    Wide a = load(((Stored*)into)[i]), b = load(((const Stored*)other)[i]);  \
    ((Stored*)into)[i] = store(operation == PRODUCT ? a * b                  \
                               : operation == MAX   ? (a < b || a != a ? b : a) \
                               : operation == MIN   ? (a > b || a != a ? b : a) \
                                                    : a + b);                \
  }

void combine(void* into, const void* other, size_t bytes, int type, int operation) {
  FOR_TYPE(COMBINE)
}

#define DIVIDE(Stored, Wide, load, store)             \
  for (size_t i = 0; i < bytes / sizeof(Stored); i++) \
    ((Stored*)values)[i] = store((Wide)load(((Stored*)values)[i]) / ranks);

void finish_reduction(void* values, size_t bytes, int type, int operation, int ranks) {
  if (operation == AVERAGE) FOR_TYPE(DIVIDE)
}
