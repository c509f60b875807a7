"""A queue worker that keeps up with a burst by doing less for each message. Run it with `python examples/worker.py`."""

import time
from collections import Counter
from queue import Queue
from threading import Thread

from tidewise import Agent

agent = Agent("thumbnails", target_ms=500)
passes = agent.knob("passes", tiers=[1, 4, 16], gains=[0.7, 0.9, 1.0])


def work(messages, served):
    while message := messages.get():
        with (
            agent.job(message["headers"], waited_ms=1000 * (time.monotonic() - message["sent"])),
            passes.choose(value=message["worth"]) as n,
        ):
            end = time.thread_time() + n / 1000
            while time.thread_time() < end:  # stands in for a millisecond of work a pass
                pass
        served[message["worth"], n] += 1


def main():
    messages, served = Queue(), Counter()
    worker = Thread(target=work, args=(messages, served))
    worker.start()
    for number in range(500):  # 200 a second: three times what the top tier can serve
        messages.put({"headers": {}, "sent": time.monotonic(), "worth": 1 if number % 5 else 20})
        time.sleep(0.005)
    messages.put(None)
    worker.join()
    return served


if __name__ == "__main__":
    for (worth, tier), count in sorted(main().items()):
        print(f"{count:4} messages worth {worth:2} got {tier:2} passes")
