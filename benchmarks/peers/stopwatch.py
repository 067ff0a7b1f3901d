"""stopwatch.py REPORT COMMAND...: runs a command, and writes down what it cost.

A process starts with its parent's peak memory on record, so this parent stays small.
"""

import os
import sys
import time

if __name__ == "__main__":
    report, *command = sys.argv[1:]
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    with open(report, "w", encoding="utf-8") as stream:
        stream.write(f"{wall} {cpu} {usage.ru_maxrss / 1024}")
    sys.exit(os.waitstatus_to_exitcode(status))
