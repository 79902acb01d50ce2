// y = 2 x, with the fault that MODE names. A slow mode only wastes time.
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum {
  fast, slow, slower, half, one_element, overrun, spoils_input, ragged,
  segfault, segfault_in_screening, hang, unbuildable, killed_once
};
_Static_assert(MODE != unbuildable, "planted build error");

void twice(float* x, float* y, long size, const char* marker) {
  if (MODE == segfault) *(volatile int*)0 = 1;
  static int calls_since_ragged;  // a finalist's last check is at a ragged size, and two warm-ups follow it
  if (size % 16 || calls_since_ragged) ++calls_since_ragged;
  if (MODE == segfault_in_screening && calls_since_ragged > 4) *(volatile int*)0 = 1;
  while (MODE == hang) pause();
  if (MODE == killed_once && unlink(marker) == 0) raise(SIGKILL);
  for (volatile long i = 0; i < (MODE == slow ? 200000 : MODE == slower ? 600000 : MODE == fast ? 20000 : 0); ++i) {}
  const long end = MODE == half ? size / 2 : MODE == ragged ? size / 16 * 16 : size;
  for (long i = 0; i < end; ++i) y[i] = 2 * x[i];
  if (MODE == one_element) y[size / 3] *= 1.001f;
  if (MODE == overrun) y[size] = 0;
  if (MODE == spoils_input) x[0] = 0;
}
