"""Reads the peer benchmark's JSON lines from standard input, and prints a table of ratios."""

import json
import sys
from collections import defaultdict

FLOORS = ("floor", "floor-batched")
NOT_DURABLE = ("celery", "taskiq")  # Redis without persistence: a crash loses a start.


def main() -> int:
    medians, units, failed, own = defaultdict(dict), {}, False, []
    for line in map(json.loads, sys.stdin):
        if line["kind"] == "machine":
            print(f"{line['cores']} {line['arch']} cores, fdatasync {line['fdatasync_us']} µs", file=sys.stderr)
        elif line["kind"] == "measurement":
            failed |= not line["verified"]
            print(f"{line['workload']:8} {line['peer']:14} {line.get('error') or line['value']}", file=sys.stderr)
        else:
            medians[line["workload"]][line["peer"]], units[line["workload"]] = line["value"], line["unit"]
            own += [line] * (line["peer"] == "ours")

    print("| Workload | Ours | Best peer | Ratio | No framework |\n|---|---|---|---|---|")
    for workload, values in medians.items():
        is_latency = workload == "latency"
        left_out = ("ours", *FLOORS, *(NOT_DURABLE if is_latency else ()))
        peers = {peer: value for peer, value in values.items() if peer not in left_out}
        best = (min if is_latency else max)(peers, key=peers.get, default=None)
        ours, floor = values.get("ours"), values.get("floor")
        shown = "{:.2f}".format if is_latency else "{:,.0f}".format
        cells = [
            f"{workload}, {units[workload]}",
            ours and shown(ours),
            best and f"{shown(peers[best])} ({best})",
            ours and best and f"{ours / peers[best]:.2f}x" + " the time" * is_latency,
            floor and shown(floor),
        ]
        print("| " + " | ".join(cell or "-" for cell in cells) + " |")
    for line in own:
        slowest = f", 99th percentile {line['p99_ms']:.2f} ms" if "p99_ms" in line else ""
        print(f"Ours in {line['workload']}: worker {line['worker_rss_mb']:.0f} MB{slowest}")
    return failed or not medians


if __name__ == "__main__":
    sys.exit(main())
