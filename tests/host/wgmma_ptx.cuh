#pragma once

template <bool A_ALONG, bool B_ALONG, int COUNT>
void wgmma(float (&acc)[COUNT], u64 a, u64 b, bool adds) {
  host::wgmma_issue({2 * COUNT, host::Input::WGMMA_INPUT, A_ALONG, B_ALONG, adds, a, b}, acc, nullptr);
}

template <bool B_ALONG, int COUNT>
void wgmma_from_registers(float (&acc)[COUNT], const u32* a, u64 b, bool adds) {
  host::wgmma_issue({2 * COUNT, host::Input::WGMMA_INPUT, true, B_ALONG, adds, 0, b}, acc, a);
}
