"""Finds the best split of decoding between two engines, as DALI's `hw_decoder_load` sets it.

The engines are modelled: each is a thread that sleeps for its share of a batch. The hardware one
takes 0.2 ms an image and the CUDA one 0.6 ms, so the best ratio is 0.75.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torchpace as tp

BATCH = 64


def decode(engine: str, images: int, ms_each: float) -> None:
    with tp.gpu_timer(engine):
        time.sleep(images * ms_each / 1e3)


def run(hw_decoder_load: float) -> None:
    in_hardware = round(BATCH * hw_decoder_load)
    with ThreadPoolExecutor(2) as engines:
        for _ in range(8):
            with tp.gpu_timer("data"):
                hardware = engines.submit(decode, "hardware decoder", in_hardware, 0.2)
                cuda = engines.submit(decode, "CUDA decoder", BATCH - in_hardware, 0.6)
                hardware.result(), cuda.result()
            tp.step(samples=BATCH)


if __name__ == "__main__":
    result = tp.sweep(run, hw_decoder_load=[0, 0.25, 0.5, 0.65, 0.75, 0.9, 1], repeats=3)
    print(result)
    result.save(sys.argv[1] if sys.argv[1:] else "runs/decoders.html")
