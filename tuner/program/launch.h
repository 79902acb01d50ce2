// Launches one step on a GPU. This code counts in the hash of every GPU template.
#ifndef TUNER_LAUNCH_H
#define TUNER_LAUNCH_H
#include "driver.h"

static inline int tuner_encode_map(const TunerDriver* driver, const TunerRecipe* r, void* address,
                                   TunerTensorMap* map) {
  enum { NOT_INTERLEAVED = 0, FILL_WITH_ZEROS = 0 };
  int result;
  if (r->im2col) {
    result = driver->cuTensorMapEncodeIm2col(map, r->type, r->rank, address, r->sizes, r->strides, r->lower, r->upper,
                                             r->box[0], r->box[1], r->steps, NOT_INTERLEAVED, r->swizzle, r->promotion,
                                             FILL_WITH_ZEROS);
  } else {
    result = driver->cuTensorMapEncodeTiled(map, r->type, r->rank, address, r->sizes, r->strides, r->box, r->steps,
                                            NOT_INTERLEAVED, r->swizzle, r->promotion, FILL_WITH_ZEROS);
  }
  // Drivers up to 13.1 set a bit that is wrong for a tensor of under 128 KiB. Triton and CUTLASS clear it too.
  if (!result && r->small && driver->version <= 13010) map->words[1] &= ~(1ull << 21);
  return result;
}

// Returns the driver's result. A map takes the place in the cache of any other with the same hash.
static inline int tuner_tensor_map(TunerDriver* driver, const TunerRecipe* recipe, void* address, TunerTensorMap* map) {
  const uint64_t golden = 0x9e3779b97f4a7c15;
  uint64_t hash = (uint64_t)address * golden, word;
  for (size_t at = 0; at < sizeof *recipe; at += sizeof word) {
    memcpy(&word, (const char*)recipe + at, sizeof word);
    hash = (hash ^ hash >> 32 ^ word) * golden;
  }
  TunerCachedMap* cached = &driver->maps[hash >> (64 - TUNER_MAP_CACHE_BITS)];
  int result = 0;
  pthread_mutex_lock(&driver->maps_lock);
  if (cached->address == address && !memcmp(&cached->recipe, recipe, sizeof *recipe)) {
    memcpy(map->words, cached->words, sizeof map->words);
  } else if (!(result = tuner_encode_map(driver, recipe, address, map))) {
    cached->address = address;
    cached->recipe = *recipe;
    memcpy(cached->words, map->words, sizeof map->words);
  }
  pthread_mutex_unlock(&driver->maps_lock);
  return result;
}

// Bit i of the result is the bit of `settled` for the slot's tensor number i.
static inline uint32_t tuner_settled_bits(const TunerImage* image, const TunerSlot* slot, uint64_t settled) {
  const int32_t* tensors = TUNER_AT(int32_t, image, slot->data);
  uint32_t bits = 0;
  for (size_t i = 0; i < slot->data_bytes / sizeof *tensors; i++)
    if (tensors[i] >= 0 && tensors[i] < 64) bits |= (uint32_t)(settled >> tensors[i] & 1) << i;
  return bits;
}

// The driver copies the parameters, even into a graph, so they can lie on the stack.
static inline int tuner_launch(TunerDriver* driver, const TunerImage* image, int index, void* kernel,
                               void* const* tensors, void* scratch, void* stream, uint64_t settled, int may_overlap) {
  const TunerStep* step = &tuner_steps(image)[index];
  const char* name = TUNER_AT(char, image, step->entry);
  TunerTensorMap maps[step->map_count + 1], *map = maps;
  union { void* address; uint32_t bits; } values[step->slot_count + 1];
  void* parameters[step->slot_count + 1];
  for (int s = 0; s < step->slot_count; s++) {
    const TunerSlot* slot = TUNER_AT(TunerSlot, image, step->slots) + s;
    values[s].address = tuner_address(slot, tensors, scratch);
    parameters[s] = &values[s];
    if (slot->kind == TUNER_CONSTANT) {
      parameters[s] = (void*)TUNER_AT(void, image, slot->data);
    } else if (slot->kind == TUNER_SETTLED) {
      values[s].bits = tuner_settled_bits(image, slot, settled);
    } else if (slot->kind == TUNER_TENSOR_MAP) {
      const int result = tuner_tensor_map(driver, TUNER_AT(TunerRecipe, image, slot->data), values[s].address, map);
      if (result) return tuner_checked(driver, result, "encode a tensor map for", name);
      parameters[s] = map++;
    }
  }

  TunerLaunchAttribute attributes[2];
  TunerLaunchConfig config;
  memset(attributes, 0, sizeof attributes);
  memcpy(config.grid, step->grid, sizeof config.grid);
  memcpy(config.threads, step->threads, sizeof config.threads);
  config.shared_bytes = step->shared_bytes;
  config.stream = stream;
  config.attributes = attributes;
  config.attribute_count = 0;
  if (step->cluster[0] * step->cluster[1] * step->cluster[2] > 1) {
    attributes[config.attribute_count].id = TUNER_CU_CLUSTER;
    memcpy(attributes[config.attribute_count++].value, step->cluster, sizeof step->cluster);
  }
  if (step->dependent && may_overlap) {
    attributes[config.attribute_count].id = TUNER_CU_DEPENDENT;
    attributes[config.attribute_count++].value[0] = 1;
  }
  return tuner_checked(driver, driver->cuLaunchKernelEx(&config, kernel, parameters, NULL), "launch", name);
}
#endif
